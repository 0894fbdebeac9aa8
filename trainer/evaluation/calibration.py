"""Confidence calibration: fitted on validation rows and evaluated on test rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from winsum.modeling.search.confidence import Calibration

_BIN_COUNT = 10
_L2_PENALTY = 0.05  # keeps the coefficients finite with few rows or perfect scores
_MIN_SLOPE = 0.05  # keeps confidence increasing in the log-probability, even when the sample is small
_NEWTON_STEP_COUNT = 25


def fit_calibration(mean_log_probs: Sequence[float], rouge1: Sequence[float]) -> Calibration:
    """Fits a logistic regression of `rouge1` (in percent) on the mean token log-probability, by Newton's method."""
    inputs = np.array(mean_log_probs)
    targets = np.array(rouge1) / 100
    input_mean = inputs.mean() if len(inputs) else 0.0
    features = np.stack([inputs - input_mean, np.ones_like(inputs)], 1)
    coefficients = np.zeros(2)
    for _ in range(_NEWTON_STEP_COUNT):
        probabilities = (1 + np.tanh(features @ coefficients / 2)) / 2  # sigmoid, without overflow
        hessian = features.T * (probabilities * (1 - probabilities)) @ features + _L2_PENALTY * np.eye(2)
        gradient = features.T @ (probabilities - targets) + _L2_PENALTY * coefficients
        coefficients -= np.linalg.solve(hessian, gradient)
    slope = max(float(coefficients[0]), _MIN_SLOPE)
    return Calibration(round(slope, 4), round(float(coefficients[1] - slope * input_mean), 4))


def evaluate_calibration(confidences: Sequence[float], rouge1: np.ndarray) -> dict[str, Any]:
    """Returns the `confidence` section of the report. `rouge1` is [rows], in percent.

    "error" is the expected calibration error over confidence deciles. "kept" has one entry per decile: the fraction
    of rows at or above its confidence threshold, and their mean ROUGE-1.
    """
    confidence = np.array(confidences)
    order = np.argsort(-confidence, kind="stable")
    bins = np.array_split(order, min(_BIN_COUNT, len(order)))
    cumulative_bins = [order[:end] for end in np.cumsum(list(map(len, bins)))]
    return {
        "error": float(np.mean([abs(confidence[rows].mean() - rouge1[rows].mean() / 100) for rows in bins])),
        "kept": [
            {
                "share": len(rows) / len(order),
                "threshold": float(confidence[rows[-1]]),
                "rouge1": float(rouge1[rows].mean()),
            }
            for rows in cumulative_bins
        ],
    }
