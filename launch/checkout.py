"""Replaces launch/ in `sys.path` with the directory that contains `winsum`. Scripts import this module first."""

import sys
from pathlib import Path

sys.path[0] = str(next(parent for parent in Path(__file__).resolve().parents if (parent / "winsum").is_dir()))
