"""Multi-process training on the CPU, under DDP and DeepSpeed, compared with a single-process reference run."""

import json
import shutil

import pytest

import winsum
from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import find_free_port, run_command, start_process
from tests.support.training import TINY_SETTINGS, build_train_command, read_metric, write_pairs
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.modeling.serialization.weights import load_bundle
from winsum.trainer.checkpoint.store import CheckpointStore, load_checkpoint

DEEPSPEED_CONFIG = str(REPOSITORY_ROOT / "ds_config.json")
DDP_FLAGS = ["--multi_gpu", "--num_processes", "2"]
ZERO_FLAGS = ["--use_deepspeed", "--deepspeed_config_file", DEEPSPEED_CONFIG, "--num_processes", "2"]


@pytest.fixture(scope="module")
def settings(build_once):
    """Each epoch ends with a batch of one example, and the validation split has one row."""

    def write_splits(directory):
        pairs = generate_reviews(120)
        for split, rows in {"train": pairs[:113], "validation": pairs[113:114], "test": pairs[114:119]}.items():
            write_pairs(directory / f"{split}.jsonl", rows)

    data = build_once("distributed-data", write_splits)
    return {"data": data, "max_steps": 30, "dropout": 0, "eval_every": 15, "clip_norm": 0.5, "learning_rate": 0.01}


@pytest.fixture(scope="module")
def reference_run(settings, build_once):
    def train_reference(directory):
        assert winsum.train(output_dir=directory, **TINY_SETTINGS | settings)["data"]["rows"]["train"] == 113

    return build_once("distributed-reference", train_reference)


def assert_runs_match(run_directory, reference_run):
    assert list(read_metric(run_directory)) == list(range(1, 31))
    for key in ("train/loss", "train/gradient_norm", "validation/loss", "validation/rouge1"):
        assert read_metric(run_directory, key) == pytest.approx(read_metric(reference_run, key), abs=1e-4)
    actual, expected = (json.loads((path / "report.json").read_text()) for path in (run_directory, reference_run))
    assert actual["model"] == expected["model"]


def copy_run_at_step_15(source, destination):
    shutil.copytree(source, destination)
    shutil.rmtree(destination / "checkpoints/step-00000030")
    (destination / "report.json").unlink()
    return destination


def test_gradient_accumulation_matches_reference(settings, reference_run, tmp_path):
    winsum.train(output_dir=tmp_path, accumulation=2, **TINY_SETTINGS | settings)
    assert_runs_match(tmp_path, reference_run)


def test_ddp_with_gradient_accumulation_matches_reference(settings, reference_run, tmp_path):
    output = run_command(build_train_command(DDP_FLAGS, output_dir=tmp_path, accumulation=2, **settings))
    assert "on 2 cpu ranks DDP" in output
    assert_runs_match(tmp_path, reference_run)


def test_sampled_softmax_is_independent_of_world_size(settings, reference_run, tmp_path):
    sampled_settings = settings | {"sampled_softmax": 100}
    winsum.train(output_dir=tmp_path / "single", **TINY_SETTINGS | sampled_settings)
    run_command(build_train_command(DDP_FLAGS, output_dir=tmp_path / "ddp", **sampled_settings))
    assert_runs_match(tmp_path / "ddp", tmp_path / "single")
    sampled_losses = read_metric(tmp_path / "single", "validation/loss")
    full_losses = read_metric(reference_run, "validation/loss")
    assert full_losses[30] != sampled_losses[30] < full_losses[15]


def test_two_nodes_match_reference(settings, reference_run, tmp_path):
    flags = [*DDP_FLAGS, "--num_machines=2", "--main_process_ip=127.0.0.1", f"--main_process_port={find_free_port()}"]
    main_command, worker_command = (
        build_train_command([*flags, "--machine_rank", node_rank], output_dir=tmp_path, **settings)
        for node_rank in "01"
    )
    with start_process(worker_command) as worker_node:
        assert "on 2 cpu ranks DDP" in run_command(main_command)
    assert worker_node.returncode == 0
    assert_runs_match(tmp_path, reference_run)


def test_zero_2_matches_reference_and_resumes_on_single_process(settings, reference_run, tmp_path):
    output = run_command(build_train_command(ZERO_FLAGS, output_dir=tmp_path / "zero", **settings))
    assert "on 2 cpu ranks ZeRO-2" in output
    assert_runs_match(tmp_path / "zero", reference_run)
    resumed_run = copy_run_at_step_15(tmp_path / "zero", tmp_path / "resumed")
    winsum.train(output_dir=resumed_run, **TINY_SETTINGS | settings)
    assert_runs_match(resumed_run, reference_run)


@pytest.mark.parametrize("zero_stage", [1, 2])
def test_single_process_checkpoint_resumes_under_zero_with_accumulation(settings, reference_run, tmp_path, zero_stage):
    config_path = tmp_path / "ds.json"
    config_path.write_text(json.dumps({"zero_optimization": {"stage": zero_stage}}))
    run_directory = copy_run_at_step_15(reference_run, tmp_path / "run")
    output = run_command(
        build_train_command(DDP_FLAGS, output_dir=run_directory, deepspeed=config_path, accumulation=2, **settings)
    )
    assert "Resuming from step 15" in output
    assert f"ZeRO-{zero_stage}" in output
    assert_runs_match(run_directory, reference_run)


def test_deepspeed_without_launcher_matches_reference(settings, reference_run, tmp_path):
    output = run_command(build_train_command(output_dir=tmp_path, deepspeed=DEEPSPEED_CONFIG, **settings))
    assert "on 1 cpu rank ZeRO-2" in output
    assert_runs_match(tmp_path, reference_run)


@pytest.mark.parametrize(("flags", "strategy"), [(DDP_FLAGS, "DDP"), (ZERO_FLAGS, "ZeRO-2")], ids=["ddp", "zero"])
def test_launcher_mixed_precision_selects_bf16(settings, reference_run, tmp_path, flags, strategy):
    command = build_train_command(
        [*flags, "--mixed_precision", "bf16"], output_dir=tmp_path, precision="auto", **settings
    )
    assert f"in bf16 on 2 cpu ranks {strategy}" in run_command(command)
    assert read_metric(tmp_path) == pytest.approx(read_metric(reference_run), abs=0.1)


@pytest.mark.parametrize("flags", [DDP_FLAGS, ZERO_FLAGS], ids=["ddp", "zero"])
def test_fp16_overflow_skips_step_on_all_ranks_and_halves_loss_scale(settings, reference_run, tmp_path, flags):
    run_directory = copy_run_at_step_15(reference_run, tmp_path / "run")
    checkpoint_directory = run_directory / "checkpoints"
    checkpoint = load_checkpoint(checkpoint_directory / "step-00000015")
    checkpoint.tensors["counters/loss_scale"].fill_(2.0**24)
    shutil.rmtree(checkpoint_directory)
    CheckpointStore(checkpoint_directory, keep_count=2).save_checkpoint(15, checkpoint)

    run_command(build_train_command(flags, output_dir=run_directory, precision="fp16", **settings))

    skipped_count = read_metric(run_directory, "train/skipped_steps")[30]
    assert 0 < skipped_count < 13
    assert read_metric(run_directory, "train/loss_scale")[30] == 2.0 ** (24 - skipped_count)
    assert load_checkpoint(checkpoint_directory / "step-00000030").tensors["counters/updates"] == 30 - skipped_count
    validation_losses = read_metric(run_directory, "validation/loss")
    assert validation_losses[30] < validation_losses[15]
    assert all(weight.isfinite().all() for weight in load_bundle(run_directory).model.parameters())


def test_all_stages_run_under_ddp(settings, tmp_path):
    stage_settings = {"denoise_steps": 10, "sequence_steps": 10, "tune_search": True}
    run_command(build_train_command(DDP_FLAGS, output_dir=tmp_path, **settings | stage_settings))
    assert list(read_metric(tmp_path, "train/stage").values()) == [0] * 10 + [1] * 10 + [2] * 10


def test_launch_with_fewer_processes_than_requested_is_rejected(settings, tmp_path):
    command = build_train_command(["--cpu", "--num_processes", "2"], output_dir=tmp_path / "run", **settings)
    # The check reads the launcher's command line, which a process forked from the fork server does not have.
    output = run_command(command, expected_status=1, preload=False)
    assert "started one process with --num_processes 2" in output
    assert not (tmp_path / "run").exists()
