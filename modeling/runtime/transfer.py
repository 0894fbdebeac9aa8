"""Copies between the host and a device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ALIGNMENT_BYTES = 16


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies through pinned memory, so that the transfer to a GPU does not block the host."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class PackedArrays(NamedTuple):
    """Several arrays in one buffer, which is pickled as one array and reaches a GPU in one copy."""

    buffer: np.ndarray  # uint8
    layout: tuple[tuple[int, int, str, tuple[int, ...]], ...]  # each array's offset, byte count, dtype name and shape

    @classmethod
    def from_arrays(cls, arrays: Sequence[np.ndarray]) -> "PackedArrays":
        sizes = [-(-array.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for array in arrays]
        offsets = np.cumsum([0, *sizes]).tolist()
        buffer = np.zeros(offsets[-1], np.uint8)
        layout = []
        for offset, array in zip(offsets, arrays, strict=False):
            buffer[offset : offset + array.nbytes].view(array.dtype)[:] = array.ravel()
            layout.append((offset, array.nbytes, array.dtype.name, array.shape))
        return cls(buffer, tuple(layout))

    def copy_buffer(self, device: torch.device) -> Tensor:
        return to_device(torch.from_numpy(self.buffer), device)

    def create_views(self, buffer: Tensor) -> list[Tensor]:
        """The arrays as views of `buffer`, a copy from `copy_buffer`."""
        return [
            buffer[offset : offset + byte_count].view(getattr(torch, dtype_name)).view(shape)
            for offset, byte_count, dtype_name, shape in self.layout
        ]
