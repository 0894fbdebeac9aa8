"""Concurrent execution on a CPU must be deterministic, and equivalent to sequential execution."""

import multiprocessing

import pytest
import torch

import winsum
from tests.support.factories import create_random_model, create_random_rows, get_trainable_parameters
from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import run_command
from tests.support.training import TINY_SETTINGS, build_train_command, read_metric
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.modeling.batch import Batch
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.runtime import executor
from winsum.modeling.runtime.executor import map_concurrently

# batch_size 32 is large enough to be split into two concurrent micro-batches.
CONCURRENT_SETTINGS = TINY_SETTINGS | {
    "max_steps": 8,
    "sequence_steps": 2,
    "eval_rows": 5,
    "batch_size": 32,
    "threads": 2,
}
REFERENCE_SETTINGS = {"max_steps": 4, "eval_rows": 5, "batch_size": 128, "dropout": 0}


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def test_each_worker_uses_half_of_thread_count(two_threads):
    assert map_concurrently(lambda _: torch.get_num_threads(), range(4)) == [1] * 4
    assert torch.get_num_threads() == 2


def test_gradients_are_independent_of_thread_count(two_threads):
    model = create_random_model(encoder_layers=2)
    batch = Batch.from_rows(create_random_rows([9, 1, 30]), create_random_rows([2, 5, 1]))
    gradients = []
    for thread_count in (2, 1):
        torch.set_num_threads(thread_count)
        gradients.append(torch.autograd.grad(TrainingLoss()(model, batch)[0], get_trainable_parameters(model)))
    torch.testing.assert_close(*gradients)


def test_summaries_are_independent_of_thread_count(two_threads, model_dir):
    summarizer = winsum.Summarizer.from_pretrained(model_dir)
    texts = [text for text, _ in generate_reviews(60, seed=3)]
    concurrent_results = summarizer.generate(texts, batch_size=16)
    torch.set_num_threads(1)
    assert summarizer.generate(texts, batch_size=16) == concurrent_results


def double_concurrently(numbers):
    return map_concurrently(lambda number: 2 * number, numbers)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_process_creates_new_worker_threads(two_threads):
    assert double_concurrently([1, 2]) == [2, 4]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(double_concurrently, [[3, 4]]).get(60) == [6, 8]


@pytest.mark.parametrize(
    "overrides", [{}, {"precision": "bf16", "feedback": 0.3}, {"precision": "fp16"}, {"threads": 4}], ids=str
)
def test_concurrent_micro_batches_are_deterministic(tmp_path, monkeypatch, overrides):
    monkeypatch.setattr(executor, "count_usable_cores", lambda: 4)
    first_run, second_run = (tmp_path / name for name in ("first", "second"))
    for run_directory in (first_run, second_run):
        winsum.train(output_dir=run_directory, dropout=0.3, **CONCURRENT_SETTINGS | overrides)
    for key in ("train/loss", "train/gradient_norm"):
        assert read_metric(first_run, key) == read_metric(second_run, key)
    assert (first_run / "model/model.safetensors").read_bytes() == (second_run / "model/model.safetensors").read_bytes()


def test_concurrent_micro_batches_match_single_batch_without_dropout(tmp_path):
    losses = {}
    for thread_count in (2, 1):
        run_directory = tmp_path / str(thread_count)
        winsum.train(output_dir=run_directory, dropout=0, **CONCURRENT_SETTINGS | {"threads": thread_count})
        losses[thread_count] = list(read_metric(run_directory).values())[:6]  # the sequence stage samples per slice
    assert losses[2] == pytest.approx(losses[1], abs=1e-4)


@pytest.fixture(scope="module")
def reference_losses(build_once):
    run_directory = build_once(
        "concurrency-reference",
        lambda directory: winsum.train(output_dir=directory, **TINY_SETTINGS | REFERENCE_SETTINGS),
    )
    return read_metric(run_directory)


@pytest.mark.parametrize("overrides", [{}, {"deepspeed": REPOSITORY_ROOT / "ds_config.json"}], ids=["ddp", "zero"])
def test_concurrent_micro_batches_on_two_ranks_match_single_process(reference_losses, tmp_path, overrides):
    settings = REFERENCE_SETTINGS | overrides | {"threads": 2, "accumulation": 2}
    run_command(build_train_command(["--multi_gpu", "--num_processes=2"], output_dir=tmp_path, **settings))
    assert read_metric(tmp_path) == pytest.approx(reference_losses, abs=1e-4)
