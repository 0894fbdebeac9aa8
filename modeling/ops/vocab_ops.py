"""Top-k and scatter on [rows, V] tensors.

On a CPU, torch upcasts a whole bf16 tensor to scatter into it, and each element to compare it. Integer views do not.
"""

import numpy as np
import torch
from torch import Tensor

_STRIPE_COUNT = 128  # the width at which torch vectorizes a reduction


def view_as_integers(values: Tensor) -> Tensor:
    """A view for copying, and for comparing non-negative floats, which sort like their bit patterns."""
    return values.view(torch.int16) if values.dtype == torch.bfloat16 else values


def scatter_add_columns_(table: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """`table.scatter_add_(1, columns, values)`, for `columns` narrower than 32,768."""
    if not (table.is_cpu and table.dtype == torch.bfloat16):
        return table.scatter_add_(1, columns, values.to(table.dtype))
    initial_values = table.gather(1, columns)
    indices = torch.arange(columns.shape[1], dtype=torch.int16).expand_as(columns)
    # Duplicate columns agree on one representative index, where their values accumulate in fp32.
    representatives = view_as_integers(table).scatter_(1, columns, indices).gather(1, columns).long()
    sums = initial_values.float().scatter_add_(1, representatives, values.float()).gather(1, representatives)
    view_as_integers(table).scatter_(1, columns, view_as_integers(sums.to(table.dtype)))
    return table


def topk_indices(probabilities: Tensor, count: int) -> Tensor:
    """`probabilities.topk(count).indices`. On a CPU, only the `count` stripes with the largest maxima are searched."""
    row_count, width = probabilities.shape
    stripe_length = width // _STRIPE_COUNT
    if torch.compiler.is_exporting():
        return probabilities.topk(count).indices
    if probabilities.is_cuda or stripe_length < 4 or 4 * count > _STRIPE_COUNT:
        return probabilities.topk(min(count, width)).indices
    bits = view_as_integers(probabilities)
    striped_width = stripe_length * _STRIPE_COUNT
    stripe_maxima = bits[:, :striped_width].unflatten(1, (stripe_length, _STRIPE_COUNT)).amax(1)
    best_stripes = _sort_top_indices(stripe_maxima, count)
    stripe_columns = (best_stripes[:, :, None] + _STRIPE_COUNT * torch.arange(stripe_length)).flatten(1)
    columns = torch.cat([stripe_columns, torch.arange(striped_width, width).expand(row_count, -1)], 1)
    return columns.gather(1, _sort_top_indices(bits.gather(1, columns), count))


def _sort_top_indices(values: Tensor, count: int) -> Tensor:
    """NumPy's vectorized sort is four times as fast as `topk`. The low 32 bits of each key hold its column."""
    keys = values.float().numpy().view(np.int32).astype(np.int64) << 32 | np.arange(values.shape[1])
    keys.sort()
    return torch.from_numpy(keys[:, : -count - 1 : -1] & 0xFFFFFFFF)
