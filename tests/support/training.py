"""Settings, data files and command lines for short training runs."""

import json
import sys

from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import find_free_port

TINY_SETTINGS = {
    "hidden_size": 16,
    "embedding_size": 16,
    "batch_size": 16,
    "precision": "fp32",
    "threads": 1,
    "wandb_mode": "disabled",
    "tune_search": False,
    "log_every": 1,
}


def write_pairs(path, pairs):
    """Writes (text, summary) pairs as JSONL and returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text, "summary": summary}) + "\n" for text, summary in pairs))
    return path


def format_flags(**settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def build_train_command(launcher_flags=None, **settings):
    """Returns a launch/train.py command line, under `accelerate launch` unless `launcher_flags` is None."""
    command = [sys.executable]
    if launcher_flags is not None:
        command += ["-m", "accelerate.commands.launch", "--main_process_port", str(find_free_port()), *launcher_flags]
    return [*command, str(REPOSITORY_ROOT / "launch/train.py"), *format_flags(**TINY_SETTINGS | settings)]


def read_metric(run_directory, key="train/loss"):
    """Returns {step: value} for the metric `key` in the run's metrics.jsonl."""
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return {record["step"]: record[key] for record in records if key in record}
