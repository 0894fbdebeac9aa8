"""The calibrated confidence of a summary, and the flags of a `Result`. Imports no torch."""

import math
from dataclasses import dataclass

# The values are public: they appear in `Result.flags`, in output columns and in HTTP responses.
TEXT_TRUNCATED = "text_cut"
NAME_NOT_IN_TEXT = "name_not_in_text"
UNFAMILIAR_TEXT = "unfamiliar_text"
SUMMARY_TRUNCATED = "summary_cut"
EMPTY = "empty"

# Each description follows a row count, as in "3 with an empty summary".
FLAG_DESCRIPTIONS = {
    TEXT_TRUNCATED: "longer than max_source_length",
    NAME_NOT_IN_TEXT: "with a name or number that the text lacks",
    UNFAMILIAR_TEXT: "unlike the training texts",
    SUMMARY_TRUNCATED: "truncated at --max-length",
    EMPTY: "with an empty summary",
}


@dataclass(frozen=True)
class Calibration:
    """Predicts a summary's ROUGE-1, in [0, 1], as sigmoid(slope * mean_log_prob + intercept)."""

    slope: float
    intercept: float

    def __call__(self, mean_log_prob: float) -> float:
        return (1 + math.tanh((self.slope * mean_log_prob + self.intercept) / 2)) / 2
