"""The commands as Python functions. Keyword arguments are the flag names with underscores."""

from pathlib import Path
from typing import Any

from winsum.launch import evaluate as evaluate_command
from winsum.launch.arguments import merge_config
from winsum.trainer.distributed.context import preserve_global_state
from winsum.trainer.settings import GROUPS, RunSettings


def train(data: str | Path | None = None, output_dir: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Trains, or resumes, as `winsum train` does. Returns the report; the model is in `output_dir`/model."""
    from winsum.trainer import run

    paths = {name: value for name, value in {"data": data, "output_dir": output_dir}.items() if value is not None}
    with preserve_global_state():
        report = run.train(RunSettings.from_values(merge_config(paths | settings, GROUPS)))
    if report is None:
        raise KeyboardInterrupt("training was interrupted and saved a checkpoint; repeat the call to resume")
    return report


def evaluate(model: str | Path | None = None, data: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """Scores a model, or a list of `predictions` files, as `winsum evaluate` does, and returns the report."""
    values = merge_config({"model": model, "data": data or "", **settings}, evaluate_command.SETTINGS_GROUPS)
    with preserve_global_state():
        return evaluate_command.evaluate(values)
