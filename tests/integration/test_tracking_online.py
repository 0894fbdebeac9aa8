"""The real W&B client against a fake server on loopback."""

import json
import os
import sys

import pytest
import wandb
import yaml

import winsum
from tests.support.fake_wandb import ENTITY, SWEEP_ID, TRIAL_ID, run_fake_wandb_server
from tests.support.paths import REPOSITORY_ROOT
from tests.support.polling import wait_until
from tests.support.processes import run_command
from tests.support.training import TINY_SETTINGS, format_flags, read_metric
from winsum.launch import dashboard
from winsum.trainer.report.page import render_heat_maps
from winsum.trainer.settings.tracking import TrackingSettings
from winsum.trainer.tracking import wandb_run
from winsum.trainer.tracking.tracker import Tracker

WANDB_COMMAND = [sys.executable, "-m", "wandb"]


@pytest.fixture(autouse=True)
def server(isolated_wandb, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # the wandb command writes its logs and settings to ./wandb
    wandb.teardown()  # the client caches its environment, and a previous test's base URL is the real server's
    with run_fake_wandb_server() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")
        yield server
        wandb.teardown()


def log_segment(run_directory, steps, mode="online", status="stopped"):
    """Logs `steps` with a new tracker, as a process that resumes from step `steps[0] - 1` does."""
    tracker = Tracker(TrackingSettings(wandb_mode=mode), run_directory, {"max_steps": steps[-1]}, steps[0] - 1)
    for step in steps:
        tracker.log_metrics(step, {"train/loss": step / 2})
    tracker.finish_run({}, status)


def get_only_run(server):
    (run,) = server.backend.runs.values()
    return run


def get_logged_steps(run):
    assert [row["_step"] for row in run.history] == list(range(len(run.history)))
    return [row["step"] for row in run.history if "train/loss" in row]


def sync_offline_runs(run_directory):
    run_command([*WANDB_COMMAND, "sync", *run_directory.glob("wandb/offline-run-*")], preload=False)


def test_run_state_is_preempted_then_failed_then_finished(server, tmp_path, monkeypatch):
    run_directory = tmp_path / "run"
    stop_file = tmp_path / "stop"
    settings = TINY_SETTINGS | {"output_dir": run_directory, "max_steps": 4, "eval_rows": 16}
    settings |= {"wandb_mode": "auto", "wandb_project": "reviews"}
    monkeypatch.setenv("WINSUM_STOP_FILE", str(stop_file))
    stop_file.touch()
    with pytest.raises(KeyboardInterrupt):
        winsum.train(**settings)
    run = get_only_run(server)
    assert run.state == "preempted"

    stop_file.unlink()
    (run_directory / "report.html").mkdir()
    with pytest.raises(OSError, match=r"report\.html"):
        winsum.train(**settings)
    assert run.state == "failed"

    (run_directory / "report.html").rmdir()
    winsum.train(**settings)
    assert (get_only_run(server).state, run.attributes["project"], run.config["max_steps"]) == (
        "finished",
        "reviews",
        4,
    )
    assert get_logged_steps(run) == [1, 2, 3, 4]
    assert {row["step"]: row["train/loss"] for row in run.history if "train/loss" in row} == read_metric(run_directory)
    assert "test/rouge1" in run.summary and json.loads(run.files[run.summary["samples"]["path"]])["data"]


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_resume_resends_rows_rejected_by_server(server, tmp_path, mode):
    log_segment(tmp_path, [1, 2])
    server.error_statuses["file_stream"] = 403
    log_segment(tmp_path, [3, 4])
    assert get_logged_steps(get_only_run(server)) == [1, 2]
    server.error_statuses.clear()
    log_segment(tmp_path, [5], mode)
    if mode == "offline":
        sync_offline_runs(tmp_path)
    assert get_logged_steps(get_only_run(server)) == [1, 2, 3, 4, 5]


def test_outage_during_validation_drops_only_samples(server, tmp_path, capsys):
    tracker = Tracker(TrackingSettings(wandb_mode="online"), tmp_path, {}, 0)
    tracker.log_metrics(1, {"train/loss": 1.0})
    wait_until(lambda: server.backend.runs, capsys.readouterr, 30)
    server.error_statuses["graphql"] = 403
    tracker.log_samples(1, [], [], render_heat_maps)
    wait_until(lambda: "upload of the samples failed" in capsys.readouterr().err, capsys.readouterr, 30)
    server.error_statuses.clear()
    tracker.log_metrics(2, {"train/loss": 0.5})
    tracker.finish_run({}, "finished")
    assert (get_logged_steps(get_only_run(server)), get_only_run(server).state) == ([1, 2], "finished")


@pytest.mark.parametrize("failure", [401, 503, "no key"])
def test_connection_failure_falls_back_to_offline_mode(server, tmp_path, monkeypatch, capsys, failure):
    monkeypatch.setattr(wandb_run, "NETWORK_TIMEOUT_SECONDS", 2)
    if failure == "no key":
        monkeypatch.delenv("WANDB_API_KEY")
    else:
        server.error_statuses["graphql"] = failure
    log_segment(tmp_path, [1, 2])
    stderr = capsys.readouterr().err
    assert "logging offline to" in stderr and "W&B failed" not in stderr and not server.backend.runs
    assert json.loads((tmp_path / "wandb.json").read_text())["safe_lines"] == 2
    if failure == 401:
        server.error_statuses.clear()
        sync_offline_runs(tmp_path)
        assert get_logged_steps(get_only_run(server)) == [1, 2]


def test_offline_segments_sync_as_one_run_despite_empty_segment(server, tmp_path):
    log_segment(tmp_path, [1, 2], "offline")
    (transaction_log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    empty_segment = transaction_log.parent.with_name(f"{transaction_log.parent.name}-killed")
    empty_segment.mkdir()
    (empty_segment / transaction_log.name).write_bytes(
        transaction_log.read_bytes()[:7]
    )  # only the header, as in the first seconds of a run
    log_segment(tmp_path, [3, 4], "offline", "finished")
    assert not server.backend.runs
    sync_offline_runs(tmp_path)
    run = get_only_run(server)
    assert (get_logged_steps(run), run.state, run.config["max_steps"]) == ([1, 2, 3, 4], "finished", 4)


@pytest.mark.parametrize("environment_mode", ["offline", "disabled"])
def test_flag_overrides_environment_and_caller_run_stays_active(server, tmp_path, monkeypatch, environment_mode):
    monkeypatch.setenv("WANDB_MODE", environment_mode)
    with wandb.init(dir=tmp_path) as caller_run:
        log_segment(tmp_path / "run", [1])
        caller_run.log({"caller_metric": 1})
        assert wandb.run is caller_run
    assert get_logged_steps(get_only_run(server)) == [1]


def log_sample(run_directory, **settings):
    tracker = Tracker(TrackingSettings(**settings), run_directory, {}, 0)
    tracker.log_metrics(1, {"train/loss": 1.0})
    tracker.log_samples(1, [], [{"opening": "zqopening", "share": 1.0, "references": 0.0}], render_heat_maps)
    tracker.finish_run({}, "finished")


@pytest.mark.parametrize(("stored_mode", "settings"), [("offline", {"wandb_project": "reviews"}), ("disabled", {})])
def test_stored_mode_overrides_project(server, tmp_path, monkeypatch, stored_mode, settings):
    monkeypatch.setenv("WANDB_PROJECT", "inherited")
    run_command([*WANDB_COMMAND, stored_mode], preload=False)
    log_sample(tmp_path / "run", **settings)
    assert not server.backend.runs
    assert bool(list(tmp_path.glob("run/wandb/offline-run-*"))) == (stored_mode == "offline")


@pytest.mark.parametrize(("name", "value"), [("WANDB_PROJECT", "inherited"), ("WANDB_MODE", "online")])
def test_environment_alone_uploads_metrics_but_no_texts(server, tmp_path, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    log_sample(tmp_path / "run")
    run = get_only_run(server)
    assert get_logged_steps(run) == [1]
    assert "openings" not in run.summary and not any(name.startswith("media") for name in run.files)


@pytest.mark.parametrize("mode", ["online", "offline"])
def test_local_copies_of_tables_are_owner_only(tmp_path, monkeypatch, mode):
    monkeypatch.delenv("WANDB_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    log_sample(tmp_path / "run", wandb_mode=mode)
    paths = [path for path in tmp_path.rglob("*") if path.is_file() and b"zqopening" in path.read_bytes()]
    assert paths and not [path for path in (*paths, tmp_path / "run/wandb") if path.stat().st_mode & 0o077]


def test_environment_disables_system_metadata(server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_X_DISABLE_META", "true")
    monkeypatch.setenv("WANDB_HOST", "anonymous")
    log_segment(tmp_path, [1])
    run = get_only_run(server)
    assert run.attributes["host"] == "anonymous"
    assert set(run.files) == {"config.yaml", "wandb-summary.json"}
    assert sys.executable not in run.attributes["config"] and not run.get_lines("wandb-events.jsonl")


def test_sweep_agent_runs_trial(server, tmp_path, monkeypatch):
    sweep = yaml.safe_load((REPOSITORY_ROOT / "launch/sweep.yaml").read_text())
    parameters = {name: space.get("min") or space["values"][0] for name, space in sweep["parameters"].items()}
    server.backend.trial_parameters = parameters
    sweep["command"][-1:-1] = format_flags(**TINY_SETTINGS | {"max_steps": 2, "wandb_mode": "auto", "eval_rows": 16})
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    (tmp_path / "launch").symlink_to(REPOSITORY_ROOT / "launch")
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.delenv("WANDB_X_DISABLE_STATS")
    run_command([*WANDB_COMMAND, "sweep", "--project", "reviews", "sweep.yaml"], preload=False)
    output = run_command([*WANDB_COMMAND, "agent", "--count", "1", f"{ENTITY}/reviews/{SWEEP_ID}"], preload=False)
    assert list(server.backend.runs) == [TRIAL_ID], output
    run = get_only_run(server)
    assert (run.state, run.attributes["sweep"], run.attributes["project"]) == ("finished", SWEEP_ID, "reviews")
    assert parameters.items() <= run.config.items()
    scores = read_metric(tmp_path / "runs/sweep" / TRIAL_ID, sweep["metric"]["name"])
    assert run.summary[sweep["metric"]["name"]] == scores[2]
    # Must match the list of uploaded files in docs/tracking.md.
    assert {name.split("/")[0] for name in run.files} == {
        "config.yaml",
        "wandb-summary.json",
        "wandb-metadata.json",
    }


@pytest.mark.filterwarnings("ignore:Pydantic V1 style")
def test_dashboard_command_saves_view(server, monkeypatch):
    pytest.importorskip("wandb_workspaces")
    monkeypatch.setattr(sys, "argv", ["dashboard", ENTITY, "reviews"])
    dashboard.main()
    (view,) = server.backend.views
    assert (view["entityName"], view["projectName"], view["displayName"]) == (ENTITY, "reviews", "winsum")
    assert all(key in view["spec"] for key in ("validation/window_spread", "samples", "attention"))
