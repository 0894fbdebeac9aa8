"""Max pooling on torch operators."""

import torch
from torch import Tensor
from torch.nn import functional


def max_pool_states(states: Tensor, lengths: Tensor) -> Tensor:
    padding_mask = torch.arange(states.shape[0], device=lengths.device)[:, None, None] >= lengths[:, None]
    states = states - 2 * padding_mask.to(states.dtype)  # moves padding below the range of valid states
    if not states.requires_grad:
        return states.amax(0)
    if not states.is_cpu:
        return states.max(0).values
    # The gradient needs the argmax, which `max_pool2d` finds twenty times as fast as `max` on a CPU.
    return functional.max_pool2d(states[None].permute(0, 3, 1, 2), (len(states), 1)).permute(0, 2, 3, 1).flatten(0, 2)
