"""Device functions and device properties that the Triton backends share.

Kernels take batch sizes and sequence lengths as `do_not_specialize` arguments, so that a new shape compiles nothing.
They use no atomics, so that gradients are bit-reproducible.
"""

import functools
import os

import torch
import triton
import triton.language as tl
from torch import Tensor

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # fused multiply-add; Triton warns if this is unset
IS_INTERPRETED = triton.knobs.runtime.interpret  # TRITON_INTERPRET=1 runs the kernels on CPU tensors
_INTERPRETER_SHARED_MEMORY_BYTES = 227 * 1024  # as on an H100


def find_unsupported_tensor_reason(tensor: Tensor) -> str | None:
    if tensor.device.type != ("cpu" if IS_INTERPRETED else "cuda"):
        return f"device is {tensor.device.type}"
    return "dtype is float64" if tensor.dtype == torch.float64 else None


@functools.cache
def get_shared_memory_bytes(device: torch.device) -> int:
    """The shared memory that one thread block may use."""
    if IS_INTERPRETED:
        return _INTERPRETER_SHARED_MEMORY_BYTES
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin


def can_approximate_tanh(dtype: torch.dtype) -> bool:
    """The hardware tanh has a relative error of 2^-11, below bf16 rounding. The interpreter has no inline assembly."""
    return dtype == torch.bfloat16 and not IS_INTERPRETED


@triton.jit
def compute_tanh(x, APPROXIMATE: tl.constexpr = False):
    if APPROXIMATE:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def compute_sigmoid(x, APPROXIMATE: tl.constexpr = False):
    if APPROXIMATE:
        return 0.5 * compute_tanh(0.5 * x, APPROXIMATE) + 0.5
    else:
        return tl.sigmoid(x)


@triton.jit
def compute_lstm_gate_grads(grad_hidden, grad_cell, i, f, g, o, cell, previous_cell, APPROXIMATE: tl.constexpr):
    """From the gate activations: the gradients of the four pre-activations and of `previous_cell`."""
    tanh_cell = compute_tanh(cell, APPROXIMATE)
    grad_cell += grad_hidden * o * (1 - tanh_cell * tanh_cell)
    grad_i = grad_cell * g * i * (1 - i)
    grad_f = grad_cell * previous_cell * f * (1 - f)
    grad_g = grad_cell * i * (1 - g * g)
    grad_o = grad_hidden * tanh_cell * o * (1 - o)
    return grad_i, grad_f, grad_g, grad_o, grad_cell * f


@triton.jit
def load_gates(pointer, mask, STRIDE: tl.constexpr):
    """The input, forget, candidate and output gate, which lie STRIDE elements apart. Masked elements are 0."""
    return (
        tl.load(pointer, mask, 0.0),
        tl.load(pointer + STRIDE, mask, 0.0),
        tl.load(pointer + 2 * STRIDE, mask, 0.0),
        tl.load(pointer + 3 * STRIDE, mask, 0.0),
    )


@triton.jit
def upcast_gates(i, f, g, o):
    return i.to(tl.float32), f.to(tl.float32), g.to(tl.float32), o.to(tl.float32)


@triton.jit
def store_gates(pointer, i, f, g, o, mask, STRIDE: tl.constexpr):
    tl.store(pointer, i.to(pointer.dtype.element_ty), mask)
    tl.store(pointer + STRIDE, f.to(pointer.dtype.element_ty), mask)
    tl.store(pointer + 2 * STRIDE, g.to(pointer.dtype.element_ty), mask)
    tl.store(pointer + 3 * STRIDE, o.to(pointer.dtype.element_ty), mask)
