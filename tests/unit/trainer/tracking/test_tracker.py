import json
import re

import pytest

from winsum.trainer.settings.tracking import TrackingSettings, resolve_wandb_mode
from winsum.trainer.tracking.tracker import Tracker


def test_resume_truncates_history_and_writes_valid_json(tmp_path):
    path = tmp_path / "metrics.jsonl"
    settings = TrackingSettings(wandb_mode="disabled")
    tracker = Tracker(settings, tmp_path, {}, 0)
    for step, loss in enumerate([float("nan"), float("inf"), 3.0], 1):
        tracker.log_metrics(step, {"train/loss": loss})
    with path.open("a") as file:
        file.write('{"step": 2, "train/lo')
    Tracker(settings, tmp_path, {}, 2).log_metrics(3, {"train/loss": 0.5})
    assert not re.search("NaN|Infinity", path.read_text())
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(row["step"], row["train/loss"]) for row in rows] == [(1, None), (2, None), (3, 0.5)]
    Tracker(settings, tmp_path, {}, 0)
    assert path.read_text() == ""


@pytest.mark.parametrize(
    ("settings", "environment", "expected_mode"),
    [
        ({}, {}, "offline"),
        ({"wandb_entity": "team", "wandb_name": "run"}, {"WANDB_API_KEY": "key", "WANDB_PROJECT": ""}, "offline"),
        ({"wandb_project": "reviews"}, {}, "online"),
        ({"wandb_mode": "online"}, {"WANDB_MODE": "offline"}, "online"),
        ({}, {"WANDB_PROJECT": "reviews"}, "online"),
        ({}, {"WANDB_MODE": "online"}, "online"),
        ({}, {"WANDB_SWEEP_ID": "abc"}, "online"),
        ({"wandb_project": "reviews"}, {"WANDB_MODE": "offline"}, "offline"),
        ({"wandb_project": "reviews"}, {"WANDB_MODE": "dryrun"}, "offline"),
        ({"wandb_project": "reviews", "wandb_mode": "offline"}, {"WANDB_MODE": "online"}, "offline"),
        ({"wandb_project": "reviews"}, {"WANDB_DISABLED": "true"}, "disabled"),
        ({}, {"WANDB_MODE": "disabled"}, "disabled"),
    ],
)
def test_wandb_mode_is_online_only_when_requested(settings, environment, expected_mode):
    assert resolve_wandb_mode(TrackingSettings(**settings), environment) == expected_mode


@pytest.mark.parametrize(
    ("settings", "environment", "stored_mode", "expected_mode"),
    [
        ({}, {"WANDB_PROJECT": "reviews"}, "offline", "offline"),
        ({}, {"WANDB_SWEEP_ID": "abc"}, "dryrun", "offline"),
        ({"wandb_project": "reviews"}, {}, "disabled", "disabled"),
        ({}, {}, "online", "offline"),
        ({}, {"WANDB_MODE": "online"}, "offline", "online"),
        ({"wandb_mode": "online"}, {}, "disabled", "online"),
    ],
)
def test_stored_mode_yields_only_to_an_explicit_mode(settings, environment, stored_mode, expected_mode):
    assert resolve_wandb_mode(TrackingSettings(**settings), environment, stored_mode) == expected_mode
