"""Token IDs and packed IDs.

A packed ID is `token_id * FORM_COUNT + surface_form`. The surface form is the letter case, plus `NO_SPACE_OFFSET` if
the token starts a word that has no space before it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from winsum.modeling.runtime.shapes import round_up
from winsum.modeling.text.casing import CASE_COUNT, CASE_MARKERS

NO_SPACE_OFFSET = CASE_COUNT
FORM_COUNT = 2 * CASE_COUNT
PAD_ID, UNKNOWN_ID, START_ID, END_ID = range(4)
FIRST_CASE_MARKER_ID = 4
FIRST_TEXT_TOKEN_ID = FIRST_CASE_MARKER_ID + len(CASE_MARKERS)
# Terminates a truncated training summary, so that the loss has no end-token target at the truncation point.
UNFINISHED_PACKED_ID = PAD_ID * FORM_COUNT


@dataclass(frozen=True)
class RaggedIds:
    """A ragged array of packed IDs: row `i` is `packed_ids[offsets[i]:offsets[i + 1]]`."""

    packed_ids: np.ndarray  # [token_count]
    offsets: np.ndarray  # [row_count + 1]
    truncated: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))  # [row_count], set by `Tokenizer.encode`

    @classmethod
    def from_rows(cls, rows: Sequence[np.ndarray]) -> "RaggedIds":
        return cls(np.concatenate(rows), np.cumsum([0, *map(len, rows)]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    @property
    def row_indices(self) -> np.ndarray:
        """[token_count] the row index of each packed ID."""
        return np.repeat(np.arange(len(self)), self.lengths)

    def get_rows(self, indices: Iterable[int] | None = None) -> list[np.ndarray]:
        """Returns views of the rows at `indices`, or of all rows."""
        indices = range(len(self)) if indices is None else indices
        return [self.packed_ids[self.offsets[index] : self.offsets[index + 1]] for index in indices]

    def repeat_tokens(self, counts: np.ndarray) -> "RaggedIds":
        """Repeats each packed ID by its entry in `counts` [token_count]. A count of 0 deletes it."""
        return RaggedIds(np.repeat(self.packed_ids, counts), np.append(0, np.cumsum(counts))[self.offsets])

    def mark_unfinished_rows(self) -> "RaggedIds":
        """Returns a copy with `UNFINISHED_PACKED_ID` appended to each truncated row."""
        packed_ids = np.insert(self.packed_ids, self.offsets[1:][self.truncated], UNFINISHED_PACKED_ID)
        return RaggedIds(packed_ids, self.offsets + np.cumsum([0, *self.truncated]))


def pad_rows(rows: Sequence[np.ndarray | list[int]], width: int) -> np.ndarray:
    """Returns the packed IDs [len(rows), width], padded on the right."""
    padded = np.full((len(rows), width), PAD_ID * FORM_COUNT, np.int64)
    for index, row in enumerate(rows):
        padded[index, : len(row)] = row
    return padded


def pad_sources(sources: Sequence[np.ndarray], static_shapes: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Returns packed IDs [B, S] and lengths [B].

    `static_shapes` rounds S up to coarser buckets, since each distinct shape needs a separate CUDA graph.
    """
    lengths = [len(source) for source in sources]
    width = round_up(max(lengths), 2, 32) if static_shapes else round_up(max(lengths))
    return pad_rows(sources, width), np.array(lengths, np.int64)
