"""Summarize one text, a file or standard input. Rerunning the command resumes an interrupted output file."""

import os
import sys
from collections.abc import Sequence

if not __package__:
    import checkout  # noqa: F401

from winsum.launch.arguments import parse_arguments, run_entry_point
from winsum.launch.batch_inference.settings import SummarizeSettings
from winsum.modeling.settings import SearchSettings
from winsum.settings import build_settings


def main(argv: Sequence[str]) -> None:
    values = parse_arguments("summarize", __doc__, (SummarizeSettings, SearchSettings), argv, positional="text")
    settings = build_settings(SummarizeSettings, values)
    search_overrides = SearchSettings.parse_overrides(values)
    # Imported after parsing, so that --help and invalid flags do not wait for the inference libraries to load.
    from winsum.launch.batch_inference.summarizing import run_summarize_job

    try:
        run_summarize_job(settings, search_overrides)
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        # Redirect stdout, so that the flush at interpreter exit does not raise BrokenPipeError again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


if __name__ == "__main__":
    run_entry_point(main)
