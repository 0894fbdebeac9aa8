import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from winsum.trainer.evaluation.calibration import evaluate_calibration, fit_calibration


def test_fit_recovers_coefficients_and_evaluation_detects_miscalibration():
    rng = np.random.default_rng(0)
    mean_log_probs = rng.uniform(-4, 0, 4000)
    rouge1 = 100 * rng.binomial(5, 1 / (1 + np.exp(-0.8 * mean_log_probs - 0.5))) / 5
    calibration = fit_calibration(mean_log_probs, rouge1)
    assert (calibration.slope, calibration.intercept) == pytest.approx((0.8, 0.5), abs=0.06)

    confidences = [calibration(log_prob) for log_prob in mean_log_probs]
    calibrated = evaluate_calibration(confidences, rouge1)
    miscalibrated = evaluate_calibration([confidence / 2 for confidence in confidences], rouge1)
    assert calibrated["error"] < 0.02 and miscalibrated["error"] > 0.1
    assert calibrated["kept"][0]["rouge1"] > calibrated["kept"][-1]["rouge1"] + 20


@given(st.lists(st.tuples(st.floats(-70, 0), st.floats(0, 100)), max_size=5))
def test_confidence_is_monotonic_and_bounded_for_small_samples(rows):
    calibration = fit_calibration([log_prob for log_prob, _ in rows], [rouge1 for _, rouge1 in rows])
    assert 0 <= calibration(-5) <= calibration(-1) <= 1
