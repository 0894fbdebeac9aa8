"""Weight initialization."""

import torch
from torch import nn


def create_weight(output_size: int, input_size: int) -> nn.Parameter:
    """[output_size, input_size], uniform in ±1/sqrt(input_size)."""
    return nn.Parameter(torch.empty(output_size, input_size).uniform_(-1, 1) * input_size**-0.5)
