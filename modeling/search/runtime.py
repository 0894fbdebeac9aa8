"""The interface between beam search and the runtime that executes its steps: torch or ONNX. Imports no torch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.search.state import (
    BeamStepInput,
    BeamStepOutput,
    EncodeInput,
    EncodeOutput,
    ScoreInput,
    ScoreOutput,
)


class SearchSteps(Protocol):
    """The device side of beam search. `TorchSteps` defines it, and `GraphSteps` runs graphs captured from that."""

    def encode_sources(self, inputs: EncodeInput) -> EncodeOutput: ...

    def run_beam_step(self, inputs: BeamStepInput) -> BeamStepOutput: ...

    def score_targets(self, inputs: ScoreInput) -> ScoreOutput: ...


class SearchRuntime(Protocol):
    model: Any  # the value of `ModelBundle.model`
    tables: ConstraintTables  # as NumPy arrays
    on_gpu: bool  # use large batches and few host synchronizations
    static_shapes: bool  # pad to a few distinct shapes, as CUDA graphs require
    batch_overhead: int  # the fixed cost of one more batch on a CPU, in source positions
    # Held for all steps of a batch: interleaved batches would recopy their memory into the CUDA graphs' input buffers.
    lock: AbstractContextManager

    @property
    def steps(self) -> SearchSteps: ...

    def to_device(self, array: np.ndarray) -> Any: ...

    def select_rows(self, array: Any, rows: Any) -> Any: ...

    def concatenate_on_host(self, arrays: Sequence[Any]) -> np.ndarray:
        """Concatenates along axis 1. This is the only point where the host synchronizes with the device."""

    def map_tasks[Output](self, function: Callable[[Any], Output], tasks: Sequence[Any]) -> list[Output]:
        """Calls `function` on the tasks concurrently. `steps` and the array methods may be used only inside it."""

    def compute_fingerprint(self) -> str:
        """Returns a string that identifies the weights and the numeric precision. It is stored in batch job keys."""
