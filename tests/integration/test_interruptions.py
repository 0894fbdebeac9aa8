"""Training under SIGKILL, stop signals and a full disk. WINSUM_TEST_KILLS=20 extends the first test."""

import os
import random
import resource
import signal
import subprocess
import time

import pytest

import winsum
from tests.support.processes import run_command, run_process, start_process
from tests.support.training import TINY_SETTINGS, build_train_command, read_metric
from winsum.trainer.checkpoint.store import load_checkpoint

KILL_COUNT = int(os.environ.get("WINSUM_TEST_KILLS", 4))
STEPS_PER_KILL = 30
SAVE_INTERVAL = 4
KILLED_RUN_SETTINGS = {
    "max_steps": STEPS_PER_KILL * KILL_COUNT,
    "denoise_steps": 6 * KILL_COUNT,
    "sequence_steps": 9 * KILL_COUNT,
    "dropout": 0.3,
    "patience": 0,
    "save_every": SAVE_INTERVAL,
    "eval_every": 10,
    "eval_rows": 20,
}


def wait_until(condition, process):
    """Polls `condition`, and fails if `process` exits or 200 seconds elapse first."""
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.0002)


def get_last_saved_step(run_directory):
    paths = run_directory.glob("checkpoints/step-*")
    return max((int(path.name.removeprefix("step-")) for path in paths), default=0)


def wait_for_checkpoint_write(run_directory, process, max_step):
    """Returns while a checkpoint is being written, or after a checkpoint beyond `max_step` if polling missed that."""
    step = (get_last_saved_step(run_directory) // SAVE_INTERVAL + 2) * SAVE_INTERVAL
    partial_path = run_directory / f"checkpoints/.step-{step:08d}.partial"
    wait_until(lambda: partial_path.exists() or get_last_saved_step(run_directory) > max_step, process)


def test_run_killed_at_random_times_is_bit_identical_to_an_uninterrupted_run(tmp_path):
    reference_directory = tmp_path / "reference"
    killed_directory = tmp_path / "killed"
    rng = random.Random(0)
    partial_checkpoint_count = 0
    run_command(build_train_command(output_dir=reference_directory, **KILLED_RUN_SETTINGS))
    command = build_train_command(output_dir=killed_directory, **KILLED_RUN_SETTINGS)
    for kill_index in range(KILL_COUNT):
        min_step = STEPS_PER_KILL * kill_index + rng.randint(5, 16)
        with start_process(command, stderr=subprocess.DEVNULL) as process:
            wait_until(lambda min_step=min_step: get_last_saved_step(killed_directory) >= min_step, process)
            if kill_index % 2:
                time.sleep(rng.uniform(0, 0.04))
            else:
                wait_for_checkpoint_write(killed_directory, process, max_step=min_step + 12)
            process.kill()
        partial_checkpoint_count += any(killed_directory.glob("checkpoints/.*.partial"))
    assert "Resuming from step" in run_command(command)
    assert partial_checkpoint_count
    last_checkpoint = f"checkpoints/step-{KILLED_RUN_SETTINGS['max_steps']:08d}"
    for name in ("model/model.safetensors", f"{last_checkpoint}/state.safetensors"):
        assert (killed_directory / name).read_bytes() == (reference_directory / name).read_bytes()
    assert read_metric(killed_directory) == read_metric(reference_directory)


@pytest.mark.parametrize(
    ("launcher_flags", "signal_number"),
    [(None, signal.SIGINT), (["--multi_gpu", "--num_processes", "2"], signal.SIGTERM)],
)
def test_stop_signal_saves_a_checkpoint_at_the_same_step_on_all_ranks(tmp_path, launcher_flags, signal_number):
    command = build_train_command(launcher_flags, output_dir=tmp_path, max_steps=10**6)
    metrics_path = tmp_path / "metrics.jsonl"
    with start_process(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: metrics_path.exists() and metrics_path.stat().st_size, process)
        process.send_signal(signal_number)
        _, stderr = process.communicate(timeout=100)
    assert f"Stopped and saved at step {get_last_saved_step(tmp_path):,}" in stderr
    assert max(read_metric(tmp_path)) == get_last_saved_step(tmp_path) > 0
    assert launcher_flags or process.returncode == 75


def test_save_minutes_triggers_checkpoints(tmp_path):
    winsum.train(output_dir=tmp_path, max_steps=5, save_minutes=1e-9, keep_checkpoints=9, **TINY_SETTINGS)
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 5


def test_full_disk_leaves_the_last_checkpoint_valid(tmp_path):
    winsum.train(output_dir=tmp_path, max_steps=4, **TINY_SETTINGS)
    result = run_process(
        build_train_command(output_dir=tmp_path, max_steps=8),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert result.returncode == 2
    assert "earlier checkpoints are intact" in result.stderr.splitlines()[-1]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000004"]
    assert load_checkpoint(tmp_path / "checkpoints/step-00000004").metadata.state.step == 4
