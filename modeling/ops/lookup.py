"""Row lookup with a deterministic gradient."""

from torch import Tensor
from torch.nn import functional

# CUDA's embedding gradient switches to atomics for a table with fewer rows than four times the GPU's multiprocessors.
MIN_DETERMINISTIC_ROW_COUNT = 1024


def lookup_rows(table: Tensor, indices: Tensor) -> Tensor:
    """`table[indices]`. On a GPU the gradient of `index_select` uses atomics, whereas that of `embedding` sorts."""
    if not table.is_cuda:
        return table.index_select(0, indices)
    matrix = table.view(len(table), -1)
    if len(matrix) < MIN_DETERMINISTIC_ROW_COUNT:
        matrix = functional.pad(matrix, (0, 0, 0, MIN_DETERMINISTIC_ROW_COUNT - len(matrix)))
    return functional.embedding(indices, matrix).view(len(indices), *table.shape[1:])
