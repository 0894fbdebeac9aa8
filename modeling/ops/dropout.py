"""Dropout that uses the calling thread's generator on a CPU."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from winsum.modeling.runtime.rng import get_thread_generator


def apply_dropout(inputs: Tensor, probability: float, training: bool) -> Tensor:
    if not training or not probability:
        return inputs
    if not inputs.is_cpu:
        return functional.dropout(inputs, probability)
    # torch's CPU generator is slow, so it only seeds SFC64, whose 64-bit outputs mask four elements each.
    seed = int(torch.randint(1 << 62, (), generator=get_thread_generator()))
    random_bits = np.random.SFC64(seed).random_raw(-(-inputs.numel() // 4)).view(np.uint16)[: inputs.numel()]
    keep_mask = torch.from_numpy(random_bits >= round(probability * 65535)).view(torch.uint8)
    return inputs * keep_mask.view(inputs.shape).to(inputs.dtype).mul_(1 / (1 - probability))
