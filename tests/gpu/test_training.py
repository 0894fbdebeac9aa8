import importlib.util
import time

import pytest
import safetensors.torch
import torch

import winsum
from tests.support.factories import (
    ATTENTION_SCORES,
    ATTENTION_WINDOWS,
    create_random_model,
    create_random_rows,
    get_trainable_parameters,
)
from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import run_command, start_process
from tests.support.reference_model import compute_objective
from tests.support.training import TINY_SETTINGS, build_train_command, read_metric
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.modeling.batch import Batch
from winsum.modeling.layers.loss import TrainingLoss

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("window", ATTENTION_WINDOWS)
@pytest.mark.parametrize("score", ATTENTION_SCORES)
def test_fused_torchscript_gradients_match_reference(window, score):
    sources = create_random_rows([30, 1, 4, 17])
    targets = create_random_rows([2, 5, 1, 7], seed=1)
    reference_model = create_random_model(window=window, score=score)
    sum(compute_objective(reference_model, *pair) for pair in zip(sources, targets, strict=True)).backward()
    model = create_random_model(torch.float32, window=window, score=score).cuda()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for _ in range(4):  # TorchScript fuses only after its profiling calls
            model.zero_grad()
            TrainingLoss()(model, Batch.from_rows(sources, targets).to(model.device))[0].backward()
    for actual, expected in zip(*map(get_trainable_parameters, (model, reference_model)), strict=True):
        torch.testing.assert_close(actual.grad.cpu().double(), expected.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_cuda_graphs_match_eager_training_and_decoding(tmp_path, precision, capfd):
    settings = TINY_SETTINGS | {"max_steps": 40, "dropout": 0, "precision": precision}
    winsum.train(output_dir=tmp_path / "eager", cuda_graphs=False, **settings)
    winsum.train(output_dir=tmp_path / "graphs", cuda_graphs=True, **settings)
    assert "check failed" not in capfd.readouterr().err
    assert read_metric(tmp_path / "graphs") == pytest.approx(read_metric(tmp_path / "eager"), abs=0.05)
    texts = [text for text, _ in generate_reviews(100, seed=5)]
    summaries = []
    for cuda_graphs in (False, True):
        summarizer = winsum.Summarizer.from_pretrained(tmp_path / "graphs", precision="fp32", cuda_graphs=cuda_graphs)
        summaries.append(summarizer.summarize(texts, beam_size=3))
    assert sum(eager == replayed for eager, replayed in zip(*summaries, strict=True)) >= 98


def test_triton_backend_follows_torch_backend(tmp_path, capfd):
    settings = TINY_SETTINGS | {"max_steps": 50, "dropout": 0}
    for backend in ("auto", "torch"):
        winsum.train(output_dir=tmp_path / backend, backend=backend, **settings)
    assert "embedding, bilstm, pooling, decoder, loss: triton" in capfd.readouterr().err
    assert read_metric(tmp_path / "auto") == pytest.approx(read_metric(tmp_path / "torch"), abs=0.02)


def test_killed_run_resumes_bit_identically(tmp_path):
    settings = {"hidden_size": 128, "embedding_size": 128, "batch_size": 128, "precision": "bf16", "threads": 4}
    settings |= {"max_steps": 400, "sequence_steps": 40, "save_every": 50, "eval_rows": 50}
    run_command(build_train_command(output_dir=tmp_path / "expected", **settings))
    command = build_train_command(output_dir=tmp_path / "resumed", **settings)
    with start_process(command) as process:
        while process.poll() is None and not list(tmp_path.glob("resumed/checkpoints/step-*")):
            time.sleep(0.01)
        process.kill()
    assert "Resuming from step" in run_command(command)
    expected, actual = (
        safetensors.torch.load_file(tmp_path / name / "checkpoints/step-00000400/state.safetensors")
        for name in ("expected", "resumed")
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="requires deepspeed")
def test_zero_stage_2_follows_plain_data_parallel_curve(tmp_path):
    settings = {"max_steps": 300, "log_every": 20, "eval_rows": 50}
    run_command(build_train_command(output_dir=tmp_path / "plain", **settings))
    config = REPOSITORY_ROOT / "ds_config.json"
    assert "ZeRO-2" in run_command(build_train_command(output_dir=tmp_path / "zero", deepspeed=config, **settings))
    assert read_metric(tmp_path / "zero") == pytest.approx(read_metric(tmp_path / "plain"), abs=0.02)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="requires two GPUs")
@pytest.mark.parametrize("wrapper", [{}, {"deepspeed": REPOSITORY_ROOT / "ds_config.json"}], ids=["DDP", "ZeRO"])
def test_two_nccl_ranks_match_one_rank(tmp_path, wrapper):
    settings = {"max_steps": 20, "dropout": 0}
    run_command(build_train_command(output_dir=tmp_path / "one", **settings))
    launcher_flags = ["--multi_gpu", "--num_processes=2"]
    output = run_command(build_train_command(launcher_flags, output_dir=tmp_path / "two", **settings | wrapper))
    assert "on 2 cuda ranks" in output
    assert "with CUDA graphs" in output
    assert read_metric(tmp_path / "two") == pytest.approx(read_metric(tmp_path / "one"), abs=0.02)
