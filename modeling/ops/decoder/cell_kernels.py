"""The decoder's LSTM cell. Its candidate gate is tanh(x / 2)."""

import triton
import triton.language as tl

from winsum.modeling.ops.triton_common import (
    compute_lstm_gate_grads,
    compute_tanh,
    load_gates,
    store_gates,
    upcast_gates,
)


@triton.jit
def cell_forward_kernel(
    gates_ptr, gate_inputs_ptr, cell_ptr, next_cell_ptr, features_ptr, D: tl.constexpr, BLOCK: tl.constexpr
):
    """Overwrites the recurrent products in `gates` [n, 4D] with the activations. h_t goes to `features[:, :D]`."""
    row = tl.program_id(0).to(tl.int64)
    unit = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = unit < D
    gate_offset = row * 4 * D + unit
    i, f, g, o = load_gates(gates_ptr + gate_offset, mask, D)
    i, f, g, o = upcast_gates(i, f, g, o)
    input_i, input_f, input_g, input_o = load_gates(gate_inputs_ptr + gate_offset, mask, D)
    i = tl.sigmoid(i + input_i)
    f = tl.sigmoid(f + input_f)
    g = compute_tanh((g + input_g) / 2)
    o = tl.sigmoid(o + input_o)
    cell = f * tl.load(cell_ptr + row * D + unit, mask) + i * g
    tl.debug_barrier()  # every thread that holds a copy of an element loads it before any overwrites it
    store_gates(gates_ptr + gate_offset, i, f, g, o, mask, D)
    tl.store(next_cell_ptr + row * D + unit, cell, mask)
    tl.store(features_ptr + row * 2 * D + unit, o * compute_tanh(cell), mask)


@triton.jit
def cell_backward_kernel(
    gates_ptr, cell_ptr, next_cell_ptr, grad_features_ptr, grad_from_queries_ptr, grad_cell_ptr,
    D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Overwrites the activations in `gates` with the pre-activation gradients, and updates `grad_cell` in place."""
    row = tl.program_id(0).to(tl.int64)
    unit = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = unit < D
    offset = row * D + unit
    gates_ptr += row * 4 * D + unit
    i, f, g, o = load_gates(gates_ptr, mask, D)
    i, f, g, o = upcast_gates(i, f, g, o)
    grad_hidden = tl.load(grad_features_ptr + row * 2 * D + unit, mask).to(tl.float32)
    grad_hidden += tl.load(grad_from_queries_ptr + offset, mask)
    grad_cell = tl.load(grad_cell_ptr + offset, mask)
    cell = tl.load(next_cell_ptr + offset, mask)
    grad_i, grad_f, grad_g, grad_o, grad_cell = compute_lstm_gate_grads(
        grad_hidden, grad_cell, i, f, g, o, cell, tl.load(cell_ptr + offset, mask), False
    )
    tl.debug_barrier()
    store_gates(gates_ptr, grad_i, grad_f, grad_g / 2, grad_o, mask, D)
    tl.store(grad_cell_ptr + offset, grad_cell, mask)
