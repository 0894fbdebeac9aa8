"""The stored names of a checkpoint: its files, the keys of `progress.json`, and its tensor keys.

Changing a stored name requires a new `FORMAT_VERSION` and a migration in `modeling/serialization/migrations.py`.
"""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from torch import Tensor

from winsum.modeling.serialization.migrations import RESCORE_BEST_KEY
from winsum.trainer.schedule import Schedule, StageSteps

FORMAT_VERSION = 4
TENSORS_FILE = "state.safetensors"
METADATA_FILE = "progress.json"
# The header of METADATA_FILE. The checksum covers all other keys.
VERSION_KEY = "format_version"
CHECKSUM_KEY = "sha256"

TOKENIZER_KEY = "tokenizer"  # the serialized tokenizer, as a uint8 tensor


class TensorGroup(enum.StrEnum):
    """The prefixes of tensor keys, which have the form `group/name`."""

    WEIGHTS = "weights"
    EMA_WEIGHTS = "average"
    BEST_WEIGHTS = "best"
    FIRST_MOMENTS = "exp_avg"
    SECOND_MOMENTS = "exp_avg_sq"
    COUNTERS = "counters"

    def add_prefix(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {f"{self}/{name}": tensor for name, tensor in tensors.items()}

    def select_tensors(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns this group's tensors, keyed without the prefix."""
        prefix = f"{self}/"
        return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


class StepCounters(NamedTuple):
    """The engine's scalar state, as fp32 tensors on its device. A step with non-finite gradients is skipped."""

    update_count: Tensor
    skipped_count: Tensor
    consecutive_skip_count: Tensor
    steps_since_rescale: Tensor
    loss_scale: Tensor

    def to_tensors(self) -> dict[str, Tensor]:
        return TensorGroup.COUNTERS.add_prefix(
            {stored_name: getattr(self, field) for field, stored_name in _STORED_COUNTER_NAMES.items()}
        )

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor]) -> "StepCounters":
        counters = TensorGroup.COUNTERS.select_tensors(tensors)
        return cls(**{field: counters[stored_name] for field, stored_name in _STORED_COUNTER_NAMES.items()})


_STORED_COUNTER_NAMES = {
    "update_count": "updates",
    "skipped_count": "skipped",
    "consecutive_skip_count": "skipped_in_a_row",
    "steps_since_rescale": "steps_at_scale",
    "loss_scale": "loss_scale",
}


class TrainerState(msgspec.Struct, forbid_unknown_fields=True):
    """The trainer's position in the schedule, and its model selection and early stopping state."""

    step: int = msgspec.field(default=0, name="step")
    elapsed_seconds: float = msgspec.field(default=0.0, name="seconds")
    best_step: int = msgspec.field(default=0, name="best_step")
    best_selection_score: float | None = msgspec.field(default=None, name="best_merit")
    best_loss: float | None = msgspec.field(default=None, name="best_loss")
    validations_without_improvement: int = msgspec.field(default=0, name="stale_validations")
    early_stopping_step: int | None = msgspec.field(default=None, name="main_ended_at")
    budgeted_steps: StageSteps | None = msgspec.field(default=None, name="fitted_steps")  # under --max-minutes
    # Sequence-stage steps that ran before the main stage was extended. They count toward the main stage's length.
    main_step_offset: int = msgspec.field(default=0, name="detour")

    def resolve_schedule(self, planned: Schedule) -> Schedule:
        """Returns `planned` after the time budget and early stopping are applied."""
        schedule = Schedule(self.budgeted_steps) if self.budgeted_steps else planned
        return schedule if self.early_stopping_step is None else schedule.truncate_main_stage(self.early_stopping_step)


class CheckpointMetadata(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The content of `METADATA_FILE`, without its header."""

    state: TrainerState = msgspec.field(name="progress")
    planned_steps: StageSteps = msgspec.field(name="planned_steps")
    corpus_key: str = msgspec.field(name="data")
    settings: dict[str, Any] = msgspec.field(name="settings")  # keyed by public setting name
    explicit_names: list[str] = msgspec.field(name="given")
    # Written only if true: a stop request interrupted the validation of this step, so resuming starts with it.
    is_validation_pending: bool = msgspec.field(default=False, name="validation_pending")
    # Set by a migration, and never written: best_selection_score was computed with an earlier formula.
    needs_best_rescoring: bool = msgspec.field(default=False, name=RESCORE_BEST_KEY)


class Checkpoint(NamedTuple):
    metadata: CheckpointMetadata
    tensors: dict[str, Tensor]  # keyed by `TensorGroup` and parameter attribute name; the store converts the names


# The resume check compares `CheckpointMetadata.settings` with the current settings by these names.
# A change to one of these extends or shortens the run.
DURATION_SETTINGS = ("epochs", "max_steps", "denoise_steps", "sequence_steps", "max_minutes")
# These, like all of `ModelSettings`, determine the tensors or the batch order, and can never change.
IMMUTABLE_SETTINGS = ("seed", "batch_size", "batch_tokens", "freeze_embeddings")
