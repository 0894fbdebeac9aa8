"""Train a summarizer on (text, summary) pairs. The same command resumes an interrupted run."""

import sys
from collections.abc import Sequence

if not __package__:
    import checkout  # noqa: F401

from winsum.launch.arguments import parse_arguments, run_entry_point
from winsum.trainer.settings import GROUPS, RunSettings

EXIT_STOPPED_EARLY = 75  # EX_TEMPFAIL: a checkpoint was saved, and the same command resumes from it


def main(argv: Sequence[str]) -> None:
    settings = RunSettings.from_values(parse_arguments("train", __doc__, GROUPS, argv))
    from winsum.trainer.run import train  # after parsing, so that --help and invalid flags do not import torch

    if train(settings) is None:
        sys.exit(EXIT_STOPPED_EARLY)


if __name__ == "__main__":
    run_entry_point(main)
