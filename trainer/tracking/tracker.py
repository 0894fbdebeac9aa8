"""Logs a run's metrics to `metrics.jsonl` and, unless it is disabled, to Weights & Biases."""

import os
from pathlib import Path
from typing import Any

from winsum.trainer import layout
from winsum.trainer.settings.tracking import TrackingSettings, resolve_wandb_mode
from winsum.trainer.tracking.history import append_metrics, truncate_history
from winsum.trainer.tracking.wandb_run import HeatMapRenderer, RunStatus, Sample, WandbRun


class Tracker:
    """Construct it on the main rank only. `resumed_step` is 0 for a new run."""

    def __init__(
        self, settings: TrackingSettings, output_directory: Path, config: dict[str, Any], resumed_step: int
    ) -> None:
        output_directory.mkdir(parents=True, exist_ok=True)
        self._metrics_file = output_directory / layout.METRICS_FILE
        history = truncate_history(self._metrics_file, resumed_step)
        is_disabled = resolve_wandb_mode(settings, os.environ) == "disabled"
        self._wandb_run = None if is_disabled else WandbRun(settings, output_directory, config, history)

    def log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        append_metrics(self._metrics_file, step, metrics)
        if self._wandb_run:
            self._wandb_run.log_row({"step": step} | metrics)

    def log_samples(
        self, step: int, samples: list[Sample], openings: list[dict[str, Any]], render_heat_maps: HeatMapRenderer
    ) -> None:
        """Logs tables of `samples` and `openings`, and attention heat maps, to W&B.

        `render_heat_maps` is called on the W&B thread, and not at all if W&B is disabled or may not receive texts.
        """
        if self._wandb_run:
            self._wandb_run.log_samples(step, samples, openings, render_heat_maps)

    def finish_run(self, summary: dict[str, Any], status: RunStatus) -> None:
        """Ends the W&B run. `summary` is empty unless `status` is "finished"; a "stopped" run can be resumed."""
        if self._wandb_run:
            self._wandb_run.finish_run(summary, status)
            self._wandb_run = None
