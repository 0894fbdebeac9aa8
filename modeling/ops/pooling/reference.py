"""Max pooling, one row at a time."""

import torch
from torch import Tensor


def max_pool_states(states: Tensor, lengths: Tensor) -> Tensor:
    return torch.stack([states[:length, row].max(0).values for row, length in enumerate(lengths.tolist())])
