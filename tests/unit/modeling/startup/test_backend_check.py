import pytest
import torch

from tests.support.factories import create_random_model
from winsum.errors import InputError
from winsum.modeling.ops import triton_common
from winsum.modeling.ops.pooling import triton_backend as pooling_backend
from winsum.modeling.startup import backend_check
from winsum.modeling.startup.backend_check import select_triton_operators

ALL_OPERATORS = ["embedding", "bilstm", "pooling", "decoder", "loss"]


@pytest.fixture
def skip_comparison(monkeypatch):
    monkeypatch.setattr(backend_check, "run_isolated_check", lambda *arguments: {})


@pytest.mark.parametrize(
    ("backend", "settings", "expected_names", "expected_log"),
    [
        ("auto", {}, [], ""),
        ("torch", {}, [], "embedding, bilstm, pooling, decoder, loss: torch (--backend torch)"),
        ("triton", {}, ALL_OPERATORS, "embedding, bilstm, pooling, decoder, loss: triton"),
        ("triton", {"window": "global"}, [*ALL_OPERATORS[:3], "loss"], "; decoder: torch (window is global)"),
        ("triton", {"half_width": 256, "hidden_size": 32}, [*ALL_OPERATORS[:3], "loss"], "half_width 256"),
    ],
)
def test_selection_is_logged_with_its_reason(skip_comparison, capsys, backend, settings, expected_names, expected_log):
    assert select_triton_operators(backend, create_random_model(torch.float32, **settings)) == expected_names
    log = capsys.readouterr().err
    assert expected_log in log
    assert len(log.splitlines()) == bool(expected_log)


def test_failure_on_one_rank_disables_operator_on_all_ranks(skip_comparison):
    model = create_random_model(torch.float32)
    names = select_triton_operators("triton", model, all_gather=lambda reasons: [reasons, {"embedding": "failed"}])
    assert names == ALL_OPERATORS[1:]


def test_triton_backend_is_rejected_without_gpu(monkeypatch):
    monkeypatch.setattr(triton_common, "IS_INTERPRETED", False)
    with pytest.raises(InputError, match=r"--backend triton requires a CUDA GPU.*device is cpu"):
        select_triton_operators("triton", create_random_model(torch.float32))


def return_wrong_values(states, lengths):
    return -states.amax(0)


def raise_compile_error(states, lengths):
    raise RuntimeError("out of\nresources")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(return_wrong_values, "differs from torch output"), (raise_compile_error, "RuntimeError: out of resources")],
)
def test_mismatch_or_compile_error_disables_only_that_operator(monkeypatch, capsys, kernel, reason):
    def check_in_process(check, names, spec, *arguments):
        return check(spec.create_model(), ["embedding", "pooling"])

    monkeypatch.setattr(backend_check, "run_isolated_check", check_in_process)
    monkeypatch.setattr(backend_check, "_SOURCE_LENGTHS", [6, 1])
    monkeypatch.setattr(pooling_backend, "max_pool_states", kernel)
    names = select_triton_operators("triton", create_random_model(torch.float32))
    assert names == [
        "embedding",
        "bilstm",
        "decoder",
        "loss",
    ]
    (line,) = capsys.readouterr().err.splitlines()
    assert "pooling: torch (the start-up check failed" in line
    assert reason in line
