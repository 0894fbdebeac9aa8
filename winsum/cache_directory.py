"""The location of winsum's cache."""

import os
from pathlib import Path


def get_cache_directory(override: str | None = None) -> Path:
    return Path(override or os.environ.get("WINSUM_CACHE") or "~/.cache/winsum").expanduser()
