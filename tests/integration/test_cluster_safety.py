"""Training on CPU ranks with a broken GPU, a hung rank, an unsupported launcher config, and stops in evaluations."""

import json

import pytest

import winsum
from tests.support.processes import run_command, start_ranks
from tests.support.training import TINY_SETTINGS, build_train_command, format_flags, read_metric, write_pairs
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.trainer.checkpoint.store import load_checkpoint

# Trains after executing the Python source in the environment variable SETUP.
RANK_SCRIPT = """
import datetime, os, signal, time, torch
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.launch import train
from winsum.launch.arguments import run_entry_point
from winsum.trainer import run
from winsum.trainer.checkpoint.store import CheckpointStore
from winsum.trainer.evaluation.validation import Validator
from winsum.trainer.trainer import Trainer

def run_before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (action(*arguments), original(*arguments))[1])

def request_stop(*_):
    signal.raise_signal(signal.SIGUSR1)

exec(os.environ.get("SETUP", ""))
run_entry_point(train.main)
"""


@pytest.fixture(scope="module")
def settings(build_once):
    data = build_once("cluster-data", lambda directory: write_pairs(directory / "pairs.jsonl", generate_reviews(150)))
    return TINY_SETTINGS | {"data": data / "pairs.jsonl", "max_steps": 8, "sequence_steps": 2, "eval_every": 3}


def run_ranks(variables_by_rank, **settings):
    """Returns each rank's exit status and stderr."""
    processes = start_ranks(RANK_SCRIPT, variables_by_rank, *format_flags(**settings))
    try:
        errors = [process.communicate(timeout=200)[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], errors


def test_allocated_gpu_without_cuda_is_rejected(monkeypatch, settings, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    with pytest.raises(winsum.InputError, match=r"GPUs were allocated \(CUDA_VISIBLE_DEVICES=99\)"):
        winsum.train(output_dir=tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_one_node_without_cuda_fails_every_rank(settings, tmp_path):
    working_node = {
        "SETUP": "from winsum.trainer.distributed import context, devices\n"
        "context.probe_device = lambda _: devices.DeviceReport('node1', 'cuda')"
    }
    broken_node = {"CUDA_VISIBLE_DEVICES": "99", "SLURMD_NODENAME": "node2"}
    statuses, errors = run_ranks([working_node, broken_node], output_dir=tmp_path, **settings)
    assert statuses == [2, 2], errors
    assert all("rank 1 on node2: GPUs were allocated" in error for error in errors)


def test_default_accelerate_config_with_fsdp_is_rejected(tmp_path):
    config_path = tmp_path / "accelerate/default_config.yaml"
    config_path.parent.mkdir()
    config_path.write_text("distributed_type: FSDP\nnum_processes: 1\nfsdp_config: {fsdp_version: 2}\n")
    output = run_command(build_train_command([], output_dir=tmp_path / "run"), 1, HF_HOME=str(tmp_path))
    assert "the Accelerate config enables FSDP" in output


def test_training_timeout_detects_hung_rank_but_not_slow_preparation_or_saving(settings, tmp_path):
    setup = """
run.TRAINING_TIMEOUT = datetime.timedelta(seconds=4)
torch.distributed.init_process_group("gloo")  # with the default timeout, because start-up times differ
if os.environ["RANK"] == "0":
    run_before(CorpusBuilder, "prepare_for_new_run", lambda _: time.sleep(5))
    run_before(CheckpointStore, "save_checkpoint", lambda *_: time.sleep(5))
    run_before(Trainer, "_sync_control_flags", lambda self, _: self.state.step == 4 and time.sleep(6))
"""
    statuses, errors = run_ranks([{"SETUP": setup}] * 2, output_dir=tmp_path, **settings)
    assert statuses == [1, 1], errors
    assert "Timed out waiting 4000ms" in errors[1]
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000003"]


@pytest.mark.parametrize("world_size", [1, 2])
def test_run_stopped_in_evaluations_resumes_to_the_same_result(settings, tmp_path, world_size):
    """Only the last rank receives the signals."""
    reference_directory = tmp_path / "reference"
    stopped_directory = tmp_path / "stopped"

    def run_training(output_directory, setup, expected_status):
        variables_by_rank = [{}] * (world_size - 1) + [{"SETUP": setup}]
        statuses, errors = run_ranks(variables_by_rank, output_dir=output_directory, **settings)
        assert statuses == [expected_status] * world_size, errors

    run_training(reference_directory, "", 0)
    # The sequence stage starts after step 6, from the best weights.
    stop_in_validation = (
        "run_before(Trainer, '_run_validation', lambda self, *_: self.state.step == 6 and "
        "run_before(Validator, '_generate_predictions', request_stop))"
    )
    run_training(stopped_directory, stop_in_validation, 75)
    assert list(read_metric(stopped_directory, "validation/loss")) == [3]
    assert load_checkpoint(stopped_directory / "checkpoints/step-00000006").metadata.is_validation_pending
    run_training(stopped_directory, "run_before(run, 'evaluate_model', request_stop)", 75)
    assert not (stopped_directory / "report.json").exists()
    run_training(stopped_directory, "", 0)

    for name in ("model/model.safetensors", "model/config.json", "checkpoints/step-00000006/state.safetensors"):
        assert (stopped_directory / name).read_bytes() == (reference_directory / name).read_bytes()
    assert not load_checkpoint(stopped_directory / "checkpoints/step-00000006").metadata.is_validation_pending
    for key in ("train/loss", "validation/loss", "validation/rouge1"):
        assert read_metric(stopped_directory, key) == read_metric(reference_directory, key)
    reports = [json.loads((path / "report.json").read_text()) for path in (stopped_directory, reference_directory)]
    for report in reports:
        del report["training"]["seconds"]
    assert reports[0] == reports[1]
