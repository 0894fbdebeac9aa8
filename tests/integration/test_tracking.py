"""Offline W&B runs, read back with the real client."""

import json
import os
import sys

import pytest

from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import run_process
from tests.support.training import format_flags
from winsum.launch import dashboard
from winsum.trainer.settings.tracking import TrackingSettings
from winsum.trainer.tracking.history import read_history
from winsum.trainer.tracking.tracker import Tracker

TRAINING_SETTINGS = {
    "threads": 1,
    "embedding_size": 16,
    "hidden_size": 8,
    "batch_size": 16,
    "log_every": 1,
    "eval_every": 2,
    "save_every": 2,
    "eval_rows": 16,
    "tune_search": False,
}

# Sends the signal argv[2] to the W&B service that it started, then logs steps 1 to 3 to the directory argv[1].
SIGNAL_SERVICE_SCRIPT = """
import signal, sys, time, pathlib, psutil
from winsum.trainer.settings.tracking import TrackingSettings
from winsum.trainer.tracking import wandb_run
from winsum.trainer.tracking.tracker import Tracker

wandb_run.FINISH_TIMEOUT_SECONDS = 1
directory = pathlib.Path(sys.argv[1])
tracker = Tracker(TrackingSettings(wandb_mode="offline"), directory, {}, 0)
while not list(directory.glob("wandb/offline-run-*/*.wandb")):
    time.sleep(0.05)
time.sleep(0.5)
for service in psutil.Process().children():
    service.send_signal(getattr(signal, sys.argv[2]))
for step in (1, 2, 3):
    tracker.log_metrics(step, {"train/loss": step / 2})
tracker.finish_run({}, "finished")
"""

DISABLED_MODE_SCRIPT = """
import pathlib, sys
from winsum.trainer.settings.tracking import TrackingSettings
from winsum.trainer.tracking.tracker import Tracker

tracker = Tracker(TrackingSettings(wandb_mode="disabled"), pathlib.Path(sys.argv[1]), {}, 0)
tracker.log_metrics(1, {})
tracker.log_samples(1, [], [], render_heat_maps=str)
tracker.finish_run({}, "finished")
assert "wandb" not in sys.modules
"""

pytestmark = pytest.mark.usefixtures("isolated_wandb")


def run_python(*argv, preload=True, **environment):
    command = [sys.executable, *map(str, argv)]
    process = run_process(command, preload=preload, cwd=REPOSITORY_ROOT, env=os.environ | environment, timeout=120)
    assert process.returncode == 0, process.stderr
    return process


def list_segments(run_directory):
    """Returns the offline run's directories, one per process, oldest first."""
    return sorted((run_directory / "wandb").glob("offline-run-*"))


def run_wandb_leet(*argv):
    """Returns the JSON output of `wandb leet`, the client's reader of offline runs."""
    return json.loads(run_python("-m", "wandb", "leet", *argv, WANDB_MODE="offline").stdout)


def extract_series(rows, key):
    return [(row["step"], row[key]) for row in rows if key in row]


def test_resumed_offline_run_matches_metrics_file(tmp_path):
    for max_steps in (2, 4):
        flags = format_flags(output_dir=tmp_path, max_steps=max_steps, **TRAINING_SETTINGS)
        stderr = run_python("-m", "winsum", "train", *flags).stderr
        assert "W&B" not in stderr, stderr
    segments = list_segments(tmp_path)
    first, second = (
        run_wandb_leet("history", "--keys", "train/*,validation/*,references/*", path) for path in segments
    )
    assert first["run_id"] == second["run_id"] and second["axes"]["train/loss"] == "step"

    history = read_history(tmp_path / "metrics.jsonl")
    assert [step for step, _ in extract_series(history, "train/loss")] == [1, 2, 3, 4]
    for key in (key for charts in dashboard.CHARTS.values() for keys in charts.values() for key in keys):
        assert extract_series(first["rows"] + second["rows"], key) == extract_series(history, key) != [], key

    run = run_wandb_leet("summary", segments[-1])
    files_directory = segments[-1] / "files"
    assert (run["state"], run["config"]["max_steps"]) == ("finished", 4)
    # The `x_` settings are a private client API; check that they still disable system metadata collection.
    assert not {"wandb-metadata.json", "requirements.txt"} & {path.name for path in files_directory.iterdir()}
    table = json.loads((files_directory / run["summary"]["samples"]["path"]).read_text())
    assert table["columns"] == ["step", "text", "reference", "summary", "flags", "kind"]
    assert table["data"] and all(step == 4 and text and reference for step, text, reference, *_ in table["data"])
    assert {row[-1] for row in table["data"]} == {"first", "least confident"} and "openings" in run["summary"]
    assert {"test/repeats", "test_references/repeats", "warnings"} <= run["summary"].keys()
    assert "<svg" in (files_directory / run["summary"]["attention"]["path"]).read_text()


@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGSTOP"])
def test_service_failure_warns_once_and_resume_resends_rows(tmp_path, signal_name):
    stderr = run_python("-c", SIGNAL_SERVICE_SCRIPT, tmp_path, signal_name).stderr
    assert stderr.count("W&B failed") == 1 and "Traceback" not in stderr
    tracker = Tracker(TrackingSettings(wandb_mode="offline"), tmp_path, {}, 2)
    tracker.log_metrics(3, {"train/loss": 7.5})
    tracker.finish_run({}, "finished")
    rows = run_wandb_leet("history", "--keys", "train/loss", list_segments(tmp_path)[-1])["rows"]
    assert extract_series(rows, "train/loss") == [(1, 0.5), (2, 1), (3, 7.5)]


def test_invalid_wandb_settings_do_not_abort_logging(tmp_path, capsys):
    tracker = Tracker(TrackingSettings(wandb_project="a/b?", wandb_mode="offline"), tmp_path, {}, 0)
    tracker.log_metrics(1, {"train/loss": 1.0})
    tracker.finish_run({}, "finished")
    assert "W&B failed" in capsys.readouterr().err
    assert read_history(tmp_path / "metrics.jsonl") == [{"step": 1, "train/loss": 1.0}]


def test_disabled_mode_does_not_import_wandb(tmp_path):
    run_python("-c", DISABLED_MODE_SCRIPT, tmp_path / "run", preload=False)
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["metrics.jsonl"]
