"""Array sizes and length bucketing. Imports no torch."""

from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any


def round_up(size: int, steps_per_doubling: int = 8, min_step: int = 4) -> int:
    """Rounds `size` up to a bucket size, because every new shape costs a oneDNN kernel or a CUDA graph."""
    step = max(min_step, (1 << size.bit_length()) // (2 * steps_per_doubling))
    return -(-size // step) * step


def take_first_rows[Array: Any](array: Array, row_count: int) -> Array:
    """`array[:row_count]`, without a slice node in the autograd or ONNX graph if that selects every row."""
    return array if array.shape[0] == row_count else array[:row_count]


def batch_by_descending_length(
    sequences: Sequence[Sized], rows: Iterable[int], get_batch_size: Callable[[int], int]
) -> list[list[int]]:
    """Groups the indices `rows` into batches. `get_batch_size` receives the length of a batch's longest sequence."""
    remaining = sorted(rows, key=lambda row: -len(sequences[row]))
    batches = []
    while remaining:
        batch_size = max(1, get_batch_size(len(sequences[remaining[0]])))
        batches.append(remaining[:batch_size])
        del remaining[:batch_size]
    return batches


def split_padded_batch(sequences: Sequence[Sized], rows: list[int], min_saved_positions: int) -> list[list[int]]:
    """Splits `rows`, sorted by descending length, wherever that saves more than `min_saved_positions` of padding."""
    max_length = len(sequences[rows[0]])
    saved_positions = [(max_length - len(sequences[row])) * (len(rows) - index) for index, row in enumerate(rows)]
    if max(saved_positions) <= min_saved_positions:
        return [rows]
    split_index = saved_positions.index(max(saved_positions))
    return [
        *split_padded_batch(sequences, rows[:split_index], min_saved_positions),
        *split_padded_batch(sequences, rows[split_index:], min_saved_positions),
    ]
