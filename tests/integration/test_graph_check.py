"""The start-up checks, with fake CUDA graph recorders on a CPU."""

import pytest

import winsum
from tests.support import graph_recorders
from tests.support.factories import create_random_model
from tests.support.processes import run_command
from tests.support.training import TINY_SETTINGS, build_train_command, read_metric
from winsum.modeling.runtime import cuda_graphs
from winsum.modeling.startup import isolated_check


@pytest.mark.parametrize(
    ("recorder", "reason"),
    [
        (graph_recorders.StaleRecorder, "differs from eager output"),
        (graph_recorders.CrashingRecorder, "exit status -6"),
    ],
)
def test_failed_check_falls_back_to_eager_inference(model_dir, monkeypatch, capsys, recorder, reason):
    monkeypatch.setitem(cuda_graphs.RECORDERS, "cpu", recorder)
    summarizer = winsum.Summarizer.from_pretrained(model_dir)
    (warning,) = capsys.readouterr().err.splitlines()
    assert reason in warning
    assert not summarizer.runtime.static_shapes
    assert summarizer.summarize("The green tea was delicious.")


def test_all_ranks_use_graphs_or_all_fall_back(tmp_path):
    settings = {"max_steps": 3, "dropout": 0, "eval_rows": 5}
    winsum.train(output_dir=tmp_path / "eager", **TINY_SETTINGS | settings)
    for recorder, uses_graphs in (("create_tracing_recorder", True), ("create_recorder_failing_on_rank_1", False)):
        command = build_train_command(["--multi_gpu", "--num_processes=2"], output_dir=tmp_path / recorder, **settings)
        command = [graph_recorders.__file__ if argument.endswith("train.py") else argument for argument in command]
        output = run_command(command, RECORDER=recorder)
        assert ("with CUDA graphs" in output) == uses_graphs
        assert output.count("capture failed") == (not uses_graphs)
        assert read_metric(tmp_path / recorder) == pytest.approx(read_metric(tmp_path / "eager"), abs=1e-4)


def count_calls(model, counter_path, failures):
    with counter_path.open("a") as file:
        file.write("x")
    return failures


@pytest.mark.parametrize(("failures", "expected_call_count"), [({}, 1), ({"loss": "mismatch"}, 2)])
def test_only_passed_checks_are_cached(tmp_path, monkeypatch, failures, expected_call_count):
    monkeypatch.setattr(isolated_check, "_CACHED_DEVICE_TYPES", ("cpu",))
    spec = isolated_check.ModelSpec.from_model(create_random_model())
    for _ in range(2):
        assert isolated_check.run_isolated_check(count_calls, ["loss"], spec, tmp_path / "calls", failures) == failures
    assert (tmp_path / "calls").read_text() == "x" * expected_call_count
