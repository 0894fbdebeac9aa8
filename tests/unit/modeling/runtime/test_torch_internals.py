"""Checks each private torch API.

The distributed tests cover DeepSpeed's private attributes, and the side-effect tests cover Accelerate's shared state.
"""

import re
from pathlib import Path

import pytest
import torch

from tests.support.paths import REPOSITORY_ROOT
from winsum.modeling.runtime import torch_internals

CPUINFO = Path("/proc/cpuinfo")


def test_only_torch_internals_calls_private_apis():
    packages = ("launch", "trainer", "data_tools", "modeling")
    paths = [path for package in packages for path in (REPOSITORY_ROOT / package).rglob("*.py")]
    pattern = re.compile(
        r"torch(\.\w+)*\._(?!_version__)|torch\.ops\.(?!aten\.)|torch\.lstm|grad_scale|found_inf|optimized_execution"
    )
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["torch_internals.py"]


def run_adam_step(gradient, grad_divisor, skip):
    """Returns the parameter, its first moment and the step count."""
    parameter = torch.nn.Parameter(torch.ones(3))
    parameter.grad = torch.full((3,), gradient)
    optimizer = torch.optim.Adam([parameter], 0.1, fused=True)
    torch_internals.step_fused_adam(optimizer, grad_divisor, torch.tensor(skip))
    state = optimizer.state[parameter]
    return parameter[0].item(), state["exp_avg"][0].item(), state["step"].item()


def test_fused_adam_applies_divisor_and_skip():
    assert run_adam_step(8.0, None, False) == pytest.approx((0.9, 0.8, 1))
    assert run_adam_step(8.0, torch.tensor(4.0), False) == pytest.approx((0.9, 0.2, 1))
    assert run_adam_step(torch.inf, torch.tensor(torch.inf), True) == (1, 0, 0)


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="requires a CUDA build of torch")
def test_cublas_workspace_binding_exists():
    assert callable(torch._C._cuda_clearCublasWorkspaces)


def test_foreach_operators():
    tensors = [torch.tensor([3.0, 4.0]), torch.tensor([2.0])]
    assert torch_internals.foreach_norm(tensors).tolist() == [5, 2]
    torch_internals.foreach_div_(tensors, torch.tensor([1.0, 2.0]))
    torch_internals.foreach_lerp_(tensors, [torch.zeros(2), torch.full((1,), 5.0)], 0.25)
    assert torch.cat(tensors).tolist() == [2.25, 3, 2]


@pytest.mark.skipif(not CPUINFO.exists() or "avx" not in CPUINFO.read_text(), reason="requires Linux on x86")
def test_cpu_capabilities_match_cpuinfo():
    flags = set(CPUINFO.read_text().split())
    assert torch_internals.cpu_supports_bf16() == bool(flags & {"avx512_bf16", "amx_tile"})
    assert torch_internals.cpu_supports_int8() == ("avx2" in flags)
    assert torch_internals.cpu_supports_vnni() == ("avx512_vnni" in flags)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_onednn_linear_accepts_dense_and_packed_weights(dtype):
    if not torch_internals.onednn_supports_dtype(dtype):
        pytest.skip(f"oneDNN does not support {dtype} on this CPU")
    inputs = torch.randint(-3, 4, (5, 7)).to(dtype)
    weight = torch.randint(-3, 4, (9, 7)).to(dtype)
    for operand in (weight, torch_internals.pack_onednn_weight(weight)):
        assert torch_internals.run_onednn_linear(inputs, operand).equal(inputs @ weight.T)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")
def test_int8_linear_applies_scales_and_bias():
    inputs = torch.randint(256, (5, 7), dtype=torch.uint8)
    weight = torch.randint(-60, 60, (9, 7), dtype=torch.int8)
    scales, bias = torch.rand(2, 9)
    actual = torch_internals.run_int8_linear(
        inputs, torch_internals.pack_int8_weight(weight), scales, bias, torch.float32
    )
    expected = (inputs - 128.0) / 127 @ (weight * scales[:, None]).T + bias
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4)


def test_fused_lstm_matches_nn_lstm():
    module = torch.nn.LSTM(3, 4)
    inputs = torch.randn(5, 2, 3)
    initial_state = torch.randn(1, 2, 4)
    states, hidden, cell = torch_internals.run_fused_lstm(inputs, initial_state, -initial_state, [*module.parameters()])
    torch.testing.assert_close((states, (hidden, cell)), module(inputs, (initial_state, -initial_state)))


@pytest.mark.parametrize("optimize", [False, True])
def test_script_function_is_profiled_only_when_optimized(optimize):
    function = torch.jit.CompilationUnit("def double(x):\n    return x + x\n").double
    assert torch_internals.call_script_function(function, [torch.ones(1)], optimize).item() == 2
    assert ("prim::profile" in str(torch.jit.last_executed_optimized_graph())) == optimize
