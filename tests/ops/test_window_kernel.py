"""The TorchScript kernels of Gaussian-window attention."""

import functools

import pytest
import torch

from tests.support.factories import (
    ATTENTION_SCORES,
    ATTENTION_WINDOWS,
    create_random_model,
    create_random_rows,
    get_trainable_parameters,
)
from winsum.modeling.batch import Batch
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.ops.decoder.window_kernel import WINDOW_KERNELS
from winsum.modeling.runtime.torchscript import ScriptKernel

SIGMA = 2.5
SOURCE_LENGTH = 6


def create_kernel_inputs(dtype=torch.float32):
    torch.manual_seed(0)
    scores = torch.randn(4, 1, 11).to(dtype).requires_grad_()
    center = (SOURCE_LENGTH * torch.rand(4, 1, 1)).to(dtype).requires_grad_()
    positions = torch.arange(-3, 8).to(dtype).repeat(4, 1, 1)
    return scores, positions, center, torch.full((4, 1, 1), SOURCE_LENGTH, dtype=dtype), SIGMA


def compute_reference_weights(window, scores, positions, center, lengths, sigma):
    gaussian = (-((positions - center) ** 2) / (2 * sigma**2)).exp()
    is_padding = (positions < 0) | (positions >= lengths)
    if window == "notebook":
        return (scores * gaussian).masked_fill(is_padding, -torch.inf).softmax(-1)
    weights = scores.masked_fill(is_padding, -torch.inf).softmax(-1) * gaussian
    return weights / weights.sum(-1, keepdim=True) if window == "guided" else weights


@pytest.mark.parametrize("window", WINDOW_KERNELS)
def test_kernel_is_script_function_and_matches_float64(window):
    kernel = WINDOW_KERNELS[window]
    assert isinstance(kernel.script_function, torch.jit.ScriptFunction)
    results = []
    for function, dtype in (
        (kernel, torch.float32),
        (functools.partial(compute_reference_weights, window), torch.float64),
    ):
        scores, _, center, *_ = inputs = create_kernel_inputs(dtype)
        weights = function(*inputs)
        gradients = torch.autograd.grad((weights * torch.arange(11)).sum(), [scores, center])
        results.append([tensor.double() for tensor in (weights, *gradients)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.fixture
def enable_cpu_fuser(monkeypatch):
    """Returns a function that enables TorchScript's fuser on the CPU, where it interprets what a GPU would compile."""
    can_fuse = torch._C._jit_can_fuse_on_cpu()
    must_use_llvm = torch._C._jit_get_te_must_use_llvm_cpu()
    compile_copy = functools.cache(lambda kernel: ScriptKernel(kernel.eager_function).script_function)

    def enable_fuser():
        torch._C._jit_override_can_fuse_on_cpu(True)
        torch._C._jit_set_te_must_use_llvm_cpu(False)
        monkeypatch.setattr(ScriptKernel, "__call__", lambda kernel, *arguments: compile_copy(kernel)(*arguments))

    yield enable_fuser
    torch._C._jit_override_can_fuse_on_cpu(can_fuse)
    torch._C._jit_set_te_must_use_llvm_cpu(must_use_llvm)


def test_kernels_fuse_with_attention_mask_and_keep_gradients(enable_cpu_fuser):
    """Runs all window types in one process, because TorchScript specializes on what it profiles first."""
    batch = Batch.from_rows(create_random_rows([30, 1, 4, 17]), create_random_rows([2, 5, 1, 7], seed=1))
    models = [
        create_random_model(torch.float32, window=window, score=score)
        for window, score in zip(ATTENTION_WINDOWS, [*ATTENTION_SCORES, "dot"], strict=True)
    ]

    def compute_gradients(model):
        return torch.autograd.grad(TrainingLoss()(model, batch)[0], get_trainable_parameters(model))

    unfused_gradients = list(map(compute_gradients, models))
    enable_cpu_fuser()
    for model, expected in zip(models, unfused_gradients, strict=True):
        compute_gradients(model)
        torch.testing.assert_close(compute_gradients(model), expected, atol=1e-4, rtol=1e-3)
    for kernel in WINDOW_KERNELS.values():
        inputs = create_kernel_inputs()
        for _ in range(4):  # the first calls profile
            kernel(*inputs)
        with torch.profiler.profile() as profile:
            kernel(*inputs)
        names = [event.name for event in profile.events()]
        assert 1 <= sum(name.startswith("fused_") for name in names) <= 2
        assert not {"aten::relu", "aten::exp", "aten::mul", "aten::add", "aten::sub"} & set(names)
