"""Runs `winsum train` in one rank. Writes the exit status to WINSUM_STATUS_FILE, as launchers do not preserve it."""

import os
from pathlib import Path

from winsum.launch import train
from winsum.launch.arguments import run_entry_point
from winsum.launch.process import is_main_rank


def main() -> None:
    exit_status: object = 0
    try:
        run_entry_point(train.main)
    except SystemExit as system_exit:
        # An early stop exits with 0: on a nonzero status the launcher would kill the ranks that are still finishing.
        if system_exit.code not in (0, train.EXIT_STOPPED_EARLY):
            raise
        exit_status = system_exit.code
    if is_main_rank():
        Path(os.environ["WINSUM_STATUS_FILE"]).write_text(str(exit_status))


if __name__ == "__main__":
    main()
