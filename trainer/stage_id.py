"""The training stages in execution order. Imports no torch."""

import enum


class StageId(enum.IntEnum):
    """The values are stored, as `train/stage` and as indices into a checkpoint's step counts."""

    DENOISE = 0
    MAIN = 1
    SEQUENCE = 2
