"""Progress bars: redrawn in place on a terminal, and written as periodic lines to a log file."""

import sys
from typing import Any

from tqdm import tqdm

LOG_INTERVAL_SECONDS = 30


class _LineProgressBar(tqdm):
    """Writes one complete line every `LOG_INTERVAL_SECONDS`, without carriage returns."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg != "" and self.format_dict["elapsed"] >= LOG_INTERVAL_SECONDS:
            # Not through `logging`: its handler calls `tqdm.write`, which re-enters this bar.
            sys.stderr.write(f"{self}\n")
            sys.stderr.flush()

    def clear(self, nolock: bool = False) -> None:
        pass

    def refresh(self, nolock: bool = False, lock_args: Any = None) -> None:
        # `tqdm.write` refreshes with nolock=True after every message, which would repeat the line.
        if not (nolock or self.disable):
            self.display()


def create_progress_bar(
    description: str, total: int | None, unit: str, disable: bool = False, initial: int = 0, custom_eta: bool = False
) -> Any:
    """Returns a tqdm bar on stderr. With `custom_eta`, the caller sets the remaining time as the bar's postfix."""
    if total:
        eta_format = "{postfix}" if custom_eta else ", {remaining} remaining"
        counter_format = "{n:,} of {total:,} {unit}, {elapsed} elapsed" + eta_format
    else:
        counter_format = "{n:,} {unit}"
    options = {"desc": description, "total": total, "unit": unit, "initial": initial, "disable": disable}
    if sys.stderr.isatty():
        return tqdm(bar_format="{desc} " + ("|{bar}| " if total else "") + counter_format, leave=False, **options)
    return _LineProgressBar(
        bar_format="{desc}: " + counter_format,
        mininterval=LOG_INTERVAL_SECONDS,
        maxinterval=0,
        miniters=1,
        leave=False,
        **options,
    )
