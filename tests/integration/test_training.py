"""In-process training runs through the Python API: stages, initialization, early stopping, budgets and resuming."""

import json
import shutil
from types import SimpleNamespace

import filelock
import numpy as np
import pytest
import torch
import yaml

import winsum
from tests.support.training import TINY_SETTINGS, read_metric, write_pairs
from winsum import progress
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.data_tools.settings import DataSettings
from winsum.modeling.serialization.weights import load_bundle, save_bundle
from winsum.trainer import trainer
from winsum.trainer.evaluation.validation import create_validation_search
from winsum.trainer.stage_id import StageId
from winsum.trainer.stages import sequence

SCHEDULE_TEST_SETTINGS = TINY_SETTINGS | {"eval_rows": 4, "patience": 0}


def run_training(data, run_directory, **overrides):
    return winsum.train(data, run_directory, **TINY_SETTINGS | {"max_steps": 6} | overrides)


def read_all_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def count_stage_steps(run_directory):
    return np.bincount(list(read_metric(run_directory, "train/stage").values()), minlength=len(StageId)).tolist()


@pytest.fixture(scope="module")
def data(build_once):
    directory = build_once("training-data", lambda path: write_pairs(path / "pairs.jsonl", generate_reviews(200)))
    return directory / "pairs.jsonl"


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    """Four steps per epoch at the batch_size of TINY_SETTINGS."""
    return write_pairs(tmp_path_factory.mktemp("data") / "data.jsonl", generate_reviews(70))


@pytest.fixture
def finished_run(data, build_once, tmp_path):
    """A writable copy of a 6-step run with checkpoints at steps 4 and 6."""
    shared_run = build_once("finished-run", lambda directory: run_training(data, directory, save_every=2))
    return shutil.copytree(shared_run, tmp_path / "run")


def test_training_beats_baselines_and_writes_outputs(model_dir):
    run_directory = model_dir.parent
    report = json.loads((run_directory / "report.json").read_text())
    assert report["model"]["rouge1"] > 70 > max(scores["rouge1"] for scores in report["baselines"].values())
    assert report["data"]["synthetic"]
    expected_files = {"config.json", "model.safetensors", "tokenizer.model", "lexicon.json", "README.md"}
    assert {path.name for path in model_dir.iterdir()} == expected_files
    assert yaml.safe_load((run_directory / "resolved_config.yaml").read_text())["hidden_size"] == 32
    assert len(list((run_directory / "checkpoints").iterdir())) == 2
    model_card = (model_dir / "README.md").read_text()
    assert f"{report['model']['rouge1']:.1f}" in model_card
    assert "3,595 train rows" in model_card
    assert str(run_directory) not in model_card


def test_reports_are_owner_only_and_model_files_follow_umask(model_dir, tmp_path):
    (tmp_path / "probe").touch()
    assert {path.stat().st_mode for path in model_dir.iterdir()} == {(tmp_path / "probe").stat().st_mode}
    assert [path.stat().st_mode & 0o777 for path in model_dir.parent.glob("report.*")] == [0o600, 0o600]


def test_stages_run_in_order(data, tmp_path):
    run_training(data, tmp_path, max_steps=9, denoise_steps=2, sequence_steps=3, tune_search=True)
    assert list(read_metric(tmp_path, "train/stage").values()) == [0, 0, 1, 1, 1, 1, 2, 2, 2]
    assert list(read_metric(tmp_path, "validation/rouge1")) == [6, 9]
    assert list(read_metric(tmp_path, "train/reward")) == [7, 8, 9]


def test_policy_gradient_increases_reward_and_kl_penalty_limits_increase(tmp_path, monkeypatch):
    reward_gains = {}
    for kl_weight in (0, 3):
        monkeypatch.setattr(sequence, "_KL_PENALTY_WEIGHT", kl_weight)
        run_directory = tmp_path / str(kl_weight)
        run_training(None, run_directory, eval_rows=50, max_steps=80, sequence_steps=40, learning_rate=0.03)
        rewards = list(read_metric(run_directory, "train/reward").values())
        reward_gains[kl_weight] = np.mean(rewards[-10:]) - np.mean(rewards[:5])
    assert reward_gains[0] > 0.1
    assert reward_gains[3] < reward_gains[0] / 2


def test_sentence_defaults_apply_unless_overridden_and_persist_on_resume(tmp_path):
    data = write_pairs(tmp_path / "a.jsonl", [(text, f"{title}.") for text, title in generate_reviews(60)])
    for max_steps in (2, 3):
        run_training(data, tmp_path / "run", max_steps=max_steps, dropout=0.1)
        config = yaml.safe_load((tmp_path / "run/resolved_config.yaml").read_text())
        assert (config["coverage"], config["word_dropout"], config["dropout"]) == (0.5, 0, 0.1)


def test_resolved_config_reproduces_run(data, tmp_path):
    run_training(data, tmp_path / "a", batch_tokens=300, label_smoothing=0.1, coverage=1, seed=4)
    winsum.train(config=tmp_path / "a/resolved_config.yaml", output_dir=tmp_path / "b")
    assert read_metric(tmp_path / "a") == read_metric(tmp_path / "b")


def test_finished_run_is_never_overwritten(data, tmp_path):
    run_directory = tmp_path / "run"
    report = run_training(data, run_directory)
    original_files = read_all_files(run_directory)
    assert run_training(data, run_directory) == json.loads(json.dumps(report))
    other_data = write_pairs(tmp_path / "other.jsonl", generate_reviews(50, seed=1))
    for data_path, overrides, message in [
        (data, {"hidden_size": 8}, "--hidden-size was 16, not 8"),
        (data, {"learning_rate": 0.1}, "finished run in which --learning-rate"),
        (data, {"max_steps": 3}, "has completed 6 steps, and the requested schedule has only 3"),
        (data, {"vocab_size": 400}, "other data"),
        (other_data, {}, "other data"),
    ]:
        with pytest.raises(winsum.InputError, match=message):
            run_training(data_path, run_directory, **overrides)
    assert read_all_files(run_directory) == original_files
    shutil.rmtree(run_directory / "checkpoints")
    with pytest.raises(winsum.InputError, match="no checkpoint"):
        run_training(data, run_directory, max_steps=9)


def test_extended_run_matches_uninterrupted_run(data, tmp_path, capsys):
    constant_learning_rate = {"decay_share": 0, "warmup_steps": 0}
    run_training(data, tmp_path / "extended", max_steps=6, **constant_learning_rate)
    run_training(data, tmp_path / "extended", max_steps=12, **constant_learning_rate)
    assert "Resuming from step 6" in capsys.readouterr().err
    run_training(data, tmp_path / "uninterrupted", max_steps=12, **constant_learning_rate)
    assert read_metric(tmp_path / "extended") == read_metric(tmp_path / "uninterrupted")


def test_extended_run_does_not_repeat_denoise_stage(data, tmp_path):
    for epochs in (1, 4):
        run_training(data, tmp_path, max_steps=None, epochs=epochs, batch_size=64)
    assert list(read_metric(tmp_path, "train/stage").values()) == [0] * 3 + [1] * 12 + [2]


def test_increasing_epochs_extends_main_stage_of_finished_run(small_data, tmp_path):
    for epochs, expected in ((4, [2, 16, 5]), (5, [2, 20, 10]), (5, [2, 20, 10]), (7, [2, 28, 15])):
        winsum.train(small_data, tmp_path, epochs=epochs, denoise_steps=2, sequence_steps=5, **SCHEDULE_TEST_SETTINGS)
        assert count_stage_steps(tmp_path) == expected


def test_max_steps_is_enforced_after_resume(small_data, tmp_path):
    winsum.train(small_data, tmp_path, epochs=1, denoise_steps=6, sequence_steps=2, **SCHEDULE_TEST_SETTINGS)
    assert winsum.train(small_data, tmp_path, max_steps=20, **SCHEDULE_TEST_SETTINGS)["training"]["steps"] == 20


def test_time_budget_spans_resume_and_learning_rate_still_decays(small_data, tmp_path, monkeypatch):
    """Uses a fake clock that advances by one second per step."""
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds, perf_counter=lambda: clock.seconds)
    stop_file = tmp_path / "stop"
    run_directory = tmp_path / "run"
    run_step = trainer.Trainer._run_step

    def run_timed_step(self, *arguments):
        clock.seconds += 1
        if clock.seconds == 45:
            stop_file.touch()
        return run_step(self, *arguments)

    monkeypatch.setattr(trainer, "time", clock)
    monkeypatch.setattr(trainer.Trainer, "_run_step", run_timed_step)
    monkeypatch.setenv("WINSUM_STOP_FILE", str(stop_file))
    settings = SCHEDULE_TEST_SETTINGS | {"epochs": 500, "denoise_steps": 200, "sequence_steps": 100, "max_minutes": 2}
    with pytest.raises(KeyboardInterrupt):
        winsum.train(small_data, run_directory, **settings)
    stop_file.unlink()
    report = winsum.train(small_data, run_directory, **settings)
    assert 100 < clock.seconds == report["training"]["seconds"] <= 120
    assert all(count_stage_steps(run_directory))
    stage_ids = read_metric(run_directory, "train/stage")
    main_learning_rates = [
        learning_rate
        for step, learning_rate in read_metric(run_directory, "train/learning_rate").items()
        if stage_ids[step] == StageId.MAIN
    ]
    assert main_learning_rates[-1] < 0.05 * max(main_learning_rates)


def test_non_terminal_stderr_gets_progress_lines_with_remaining_time(small_data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    winsum.train(small_data, tmp_path, max_steps=12, **SCHEDULE_TEST_SETTINGS)
    stderr = capsys.readouterr().err
    assert "\r" not in stderr
    assert "\x1b" not in stderr
    assert any(
        line.startswith("Main stage") and "10 of 12 steps" in line and line.endswith(" left")
        for line in stderr.splitlines()
    )


@pytest.mark.parametrize("file_name", ["state.safetensors", "progress.json"])
@pytest.mark.parametrize("corruption", ["truncated", "modified_byte"])
def test_corrupt_checkpoint_warns_and_falls_back_to_previous(data, finished_run, capsys, file_name, corruption):
    weights_file = finished_run / "model/model.safetensors"
    expected_weights = weights_file.read_bytes()
    expected_losses = read_metric(finished_run)
    (finished_run / "report.json").unlink()
    path = finished_run / "checkpoints/step-00000006" / file_name
    content = path.read_bytes()
    modified = content.replace(b'"step": 6', b'"step": 7') if file_name == "progress.json" else content[:-1] + b"\x55"
    path.write_bytes(content[:-20] if corruption == "truncated" else modified)
    run_training(data, finished_run, save_every=2)
    stderr = capsys.readouterr().err
    assert f"winsum: warning: {path}" in stderr
    assert "Resuming from step 4" in stderr
    assert weights_file.read_bytes() == expected_weights
    assert read_metric(finished_run) == expected_losses


def test_locked_run_directory_is_rejected(data, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(winsum.InputError, match="another job"):
        run_training(data, tmp_path)


def test_early_stopping_saves_best_weights(data, tmp_path):
    report = run_training(
        data, tmp_path, max_steps=400, eval_every=5, patience=2, learning_rate=0.3, warmup_steps=0, average_decay=0
    )
    rouge1_by_step = read_metric(tmp_path, "validation/rouge1")
    best_step = report["training"]["best_step"]
    assert best_step < report["training"]["steps"] < 400
    assert rouge1_by_step[best_step] > min(rouge1_by_step.values())
    rows = CorpusBuilder(DataSettings(data=str(data))).prepare_corpus().read_held_out_rows("validation")
    validation_file = write_pairs(tmp_path / "rows.jsonl", rows)
    search = create_validation_search(load_bundle(tmp_path), read_metric(tmp_path, "validation/loss")[best_step])
    evaluation = winsum.evaluate(
        tmp_path, validation_file, precision="fp32", beam_size=search.beam_size, guidance=search.guidance
    )
    assert evaluation["model"]["rouge1"] == rouge1_by_step[best_step]


def test_consecutive_non_finite_steps_abort_run(data, tmp_path, model_dir):
    bundle = load_bundle(model_dir)
    bundle.model.generator.bias.data[0] = torch.nan
    save_bundle(bundle, tmp_path / "nan")
    settings = {name: value for name, value in TINY_SETTINGS.items() if not name.endswith("_size")}
    with pytest.raises(winsum.InputError, match="last 20 steps up to step 20 had non-finite"):
        winsum.train(data, tmp_path / "run", init_from=tmp_path / "nan", max_steps=50, **settings)


def test_init_from_inherits_weights_tokenizer_and_architecture(data, tmp_path, model_dir):
    report = winsum.train(
        data, tmp_path, init_from=model_dir, max_steps=2, coverage=0.1, wandb_mode="disabled", threads=1
    )
    assert report["model"]["rouge1"] > 60
    assert (tmp_path / "model/tokenizer.model").read_bytes() == (model_dir / "tokenizer.model").read_bytes()
    with pytest.raises(winsum.InputError, match=r"--hidden-size \d+ \(not 16\), --embedding-size 32 \(not 16\)$"):
        run_training(data, tmp_path / "other", init_from=model_dir)


def test_notebook_preset_freezes_pretrained_vectors(data, tmp_path):
    (tmp_path / "glove.txt").write_text("coffee 3 0 4\nstale 0 5 0\n")
    run_training(data, tmp_path / "run", config="notebook", vectors=tmp_path / "glove.txt", embedding_size=3)
    bundle = load_bundle(tmp_path / "run")
    vector = bundle.model.embedding.token_weight[bundle.tokenizer.get_token_texts().index("coffee")]
    assert vector.tolist() == pytest.approx([0.6, 0, 0.8])
    assert (bundle.model.settings.window, bundle.model.settings.pointer) == ("notebook", False)
