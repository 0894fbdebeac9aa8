"""Small, very fast abstractive summarizers. The public names below are imported lazily, on first access."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from winsum import console  # noqa: F401 (configures the "winsum" logger)
from winsum.errors import FULL_INSTALL_HINT, InputError, require_dependency

if not (Path(__file__).parent / "modeling").is_dir():  # in a checkout, the sub-packages are top-level directories
    __path__.append(str(Path(__file__).parents[1]))

if TYPE_CHECKING:
    from winsum.launch.api import evaluate, train
    from winsum.modeling.results import Candidate, Result
    from winsum.modeling.summarizer import Summarizer

__all__ = ["Candidate", "InputError", "Result", "Summarizer", "evaluate", "train"]
_MODULE_BY_NAME = {
    "Candidate": "modeling.results",
    "Result": "modeling.results",
    "Summarizer": "modeling.summarizer",
    "evaluate": "launch.api",
    "train": "launch.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'winsum' has no attribute '{name}'")
    with require_dependency(f"winsum.{name}", FULL_INSTALL_HINT):
        return getattr(importlib.import_module(f"winsum.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
