"""Estimates the remaining time of a run, and shortens its schedule to fit `--max-minutes`."""

from winsum.trainer.schedule import Schedule
from winsum.trainer.stage_id import StageId

# Priors in units of a main-stage step or example, used until the stage or a validation has been timed.
_RELATIVE_STEP_COSTS = {StageId.DENOISE: 0.5, StageId.MAIN: 1.0, StageId.SEQUENCE: 3.0}
_VALIDATION_ROW_COST = 0.8
_BEAM_SEARCH_ROW_COST = 1.2
_AVERAGING_WINDOW_STEPS = 100


class TimeEstimator:
    def __init__(
        self, examples_per_step: float, validation_row_count: int, final_row_count: int, eval_every: int
    ) -> None:
        """`final_row_count` rows are decoded after the last step, for search tuning and the test scores."""
        self.validation_seconds = 0.0
        self._examples_per_step = examples_per_step
        self._validation_row_count = validation_row_count
        self._final_row_count = final_row_count
        self._eval_every = eval_every
        self._mean_step_seconds: dict[StageId, float] = {}
        # Starts at -1, so that a stage's second step replaces its first, which includes kernel compilation.
        self._sample_counts = dict.fromkeys(StageId, -1)

    def record_step(self, stage_id: StageId, seconds: float) -> None:
        self._sample_counts[stage_id] += 1
        mean = self._mean_step_seconds.get(stage_id, 0.0)
        window = min(max(self._sample_counts[stage_id], 1), _AVERAGING_WINDOW_STEPS)
        self._mean_step_seconds[stage_id] = mean + (seconds - mean) / window

    def estimate_remaining_seconds(self, schedule: Schedule, step: int) -> float:
        reference_stage = max(self._mean_step_seconds, key=self._sample_counts.__getitem__)
        main_step_seconds = self._mean_step_seconds[reference_stage] / _RELATIVE_STEP_COSTS[reference_stage]
        remaining_steps = []
        for step_count in schedule.stage_steps:
            remaining_steps.append(min(step_count, max(0, step_count - step)))
            step -= step_count
        training_seconds = sum(
            remaining_steps[stage_id] * self._mean_step_seconds.get(stage_id, main_step_seconds * cost)
            for stage_id, cost in _RELATIVE_STEP_COSTS.items()
        )
        row_seconds = (
            self.validation_seconds / self._validation_row_count
            or _VALIDATION_ROW_COST * main_step_seconds / self._examples_per_step
        )
        validation_count = -(-remaining_steps[StageId.MAIN] // self._eval_every)
        validation_count += bool(remaining_steps[StageId.SEQUENCE])
        row_count = (
            validation_count * self._validation_row_count
            + self._final_row_count * _BEAM_SEARCH_ROW_COST / _VALIDATION_ROW_COST
        )
        return row_count * row_seconds + training_seconds

    def fit_schedule(self, planned: Schedule, current: Schedule, step: int, budget_seconds: float) -> Schedule:
        """Bisects for the largest fraction of `planned` that fits `budget_seconds`, from `step` of `current`."""

        def fits_budget(fraction: float) -> bool:
            return self.estimate_remaining_seconds(planned.scale_steps(fraction, current, step), step) <= budget_seconds

        if fits_budget(1.0):
            return planned.scale_steps(1.0, current, step)
        lower_bound = 0.0
        upper_bound = 1.0
        for _ in range(1 + planned.total_steps.bit_length()):
            midpoint = (lower_bound + upper_bound) / 2
            if fits_budget(midpoint):
                lower_bound = midpoint
            else:
                upper_bound = midpoint
        return planned.scale_steps(lower_bound, current, step)
