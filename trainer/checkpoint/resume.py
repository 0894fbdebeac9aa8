"""The resume check: whether the current settings and data may continue a checkpoint, and with which schedule."""

from pathlib import Path
from typing import Any

from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.corpus.prepared import Corpus
from winsum.errors import InputError
from winsum.modeling.serialization.migrations import deserialize_tokenizer
from winsum.modeling.settings import ModelSettings
from winsum.settings import format_flag, get_setting_names
from winsum.trainer.checkpoint.schema import DURATION_SETTINGS, IMMUTABLE_SETTINGS, TOKENIZER_KEY, TrainerState
from winsum.trainer.checkpoint.store import load_checkpoint
from winsum.trainer.schedule import Schedule
from winsum.trainer.settings import InitializationSettings, OptimizerSettings, RunSettings, ScheduleSettings
from winsum.trainer.stage_id import StageId

# A finished run may only change its duration and the other groups, which do not affect its result. Changes to
# DataSettings and TeacherSettings are detected through the corpus key.
_RESULT_AFFECTING_GROUPS = (ModelSettings, ScheduleSettings, OptimizerSettings, InitializationSettings)


class PreviousRun:
    """The latest checkpoint in `run_directory`, with the run's `report` if it has finished."""

    def __init__(self, run_directory: Path, checkpoint_path: Path, report: dict[str, Any] | None) -> None:
        self.report = report
        self.metadata, self.tensors = load_checkpoint(checkpoint_path)
        self._run_directory = run_directory

    def restore_settings(self, requested: RunSettings) -> RunSettings:
        """Returns `requested` with the defaults that the run started with, which depend on its data and release."""
        defaulted_names = set(get_setting_names(ModelSettings, OptimizerSettings)) - set(self.metadata.explicit_names)
        settings = requested.with_defaults(
            {name: value for name, value in self.metadata.settings.items() if name in defaulted_names}
        )
        self._validate_settings(settings)
        return settings

    def restore_corpus(self, builder: CorpusBuilder) -> Corpus:
        if self.metadata.corpus_key != builder.key:
            raise InputError(
                f"{self._run_directory} contains a run on other data or data settings; use another --output-dir"
            )
        corpus = builder.prepare_corpus()
        serialized_tokenizer = self.tensors[TOKENIZER_KEY].numpy().tobytes()
        if serialized_tokenizer == corpus.tokenizer.serialized:
            return corpus
        # Another release can train a different vocabulary on the same data.
        return builder.with_tokenizer(deserialize_tokenizer(serialized_tokenizer)).prepare_corpus()

    def plan_resume(self, settings: RunSettings, requested: Schedule) -> tuple[Schedule, TrainerState] | None:
        """Returns the planned schedule and the state to resume with, or None if the run is already complete."""
        state = self.metadata.state
        planned = Schedule(self.metadata.planned_steps)
        values = settings.to_flat_dict()
        if all(values[name] == self.metadata.settings.get(name) for name in DURATION_SETTINGS):
            return None if self.report else (planned, state)

        previous = state.resolve_schedule(planned)
        main_steps = (previous if state.budgeted_steps else planned).stage_steps[StageId.MAIN] - state.main_step_offset
        extends_main_stage = requested.stage_steps[StageId.MAIN] > main_steps
        if extends_main_stage:
            state.main_step_offset += max(0, state.step - sum(previous.stage_steps[: StageId.SEQUENCE]))
            state.early_stopping_step = None
            state.validations_without_improvement = 0
        state.budgeted_steps = None
        schedule = requested.adjust_for_resume(
            previous, state.step, state.main_step_offset, settings.schedule.max_steps
        )
        if self.report and schedule == planned and not extends_main_stage:
            return None
        if (total_steps := state.resolve_schedule(schedule).total_steps) < state.step + bool(self.report):
            raise InputError(
                f"{self._run_directory} has completed {state.step:,} steps, and the requested schedule has only "
                f"{total_steps:,}; use another --output-dir"
            )
        return schedule, state

    def _validate_settings(self, settings: RunSettings) -> None:
        """Rejects changes to the architecture or the batch order and, once the run has finished, to its result."""
        if self.report is None:
            fixed_names = [*get_setting_names(ModelSettings), *IMMUTABLE_SETTINGS]
        else:
            fixed_names = [
                name for name in get_setting_names(*_RESULT_AFFECTING_GROUPS) if name not in DURATION_SETTINGS
            ]
        saved_values = self.metadata.settings  # lacks settings that were added after the checkpoint's release
        values = settings.to_flat_dict()
        changes = [
            f"{format_flag(name)} was {saved_values[name]}, not {values[name]}"
            for name in fixed_names
            if name in saved_values and saved_values[name] != values[name]
        ]
        if changes:
            description = "a run" if self.report is None else "a finished run"
            raise InputError(
                f"{self._run_directory} contains {description} in which {'; '.join(changes)}; use another --output-dir"
            )
