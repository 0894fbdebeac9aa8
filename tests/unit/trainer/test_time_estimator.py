import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from winsum.trainer.schedule import Schedule
from winsum.trainer.stage_id import StageId
from winsum.trainer.time_estimator import TimeEstimator


@given(st.lists(st.floats(0.01, 1), min_size=3, max_size=3), st.integers(0, 999), st.floats(0, 500))
def test_fitted_schedule_preserves_completed_steps_and_fills_budget(step_seconds, step, budget_seconds):
    planned = Schedule((100, 800, 100))
    estimator = TimeEstimator(examples_per_step=64, validation_row_count=100, final_row_count=500, eval_every=100)
    for stage_id in StageId:
        estimator.record_step(stage_id, step_seconds[stage_id])
    fitted = estimator.fit_schedule(planned, planned, step, budget_seconds)
    assert fitted.locate_step(step) == planned.locate_step(step)
    assert all(np.less_equal(fitted.stage_steps, planned.stage_steps))
    remaining_seconds = estimator.estimate_remaining_seconds(fitted, step)
    assert remaining_seconds <= budget_seconds or fitted == planned.scale_steps(0, planned, step)
    assert remaining_seconds > budget_seconds - 5 or fitted == planned
