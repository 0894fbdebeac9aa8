"""The BiLSTM recurrence as one launch per position, for a recurrent weight that does not fit in shared memory.

A launch computes the matrix product and the cell of both directions. H is a multiple of BLOCK_UNITS and of BLOCK_K.
"""

import triton
import triton.language as tl

from winsum.modeling.ops.triton_common import (
    compute_lstm_gate_grads,
    compute_sigmoid,
    compute_tanh,
    load_gates,
    store_gates,
    upcast_gates,
)


@triton.jit
def locate_tile(lengths_ptr, step, source_length, batch_size, BLOCK_ROWS: tl.constexpr, BLOCK_UNITS: tl.constexpr):
    """Returns the tile's rows, units and lengths, the position of `step`, and the tile's indices into [S B 2]."""
    direction = tl.program_id(2)
    row = (tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    unit = (tl.program_id(1) * BLOCK_UNITS + tl.arange(0, BLOCK_UNITS))[None, :]
    position = tl.where(direction == 0, step, source_length - 1 - step)
    vector = (position.to(tl.int64) * batch_size + row) * 2 + direction
    return row, unit, tl.load(lengths_ptr + row, row < batch_size, 0), position, vector


@triton.jit(do_not_specialize=["step", "source_length", "batch_size"])
def bilstm_step_forward_kernel(
    gates_ptr, weight_ptr, lengths_ptr, states_ptr, cells_ptr, final_ptr, step, source_length, batch_size,
    H: tl.constexpr, APPROXIMATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_UNITS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Overwrites the input projections in `gates` [S, B, 2, 4H] with the gate activations."""
    direction = tl.program_id(2)
    row, unit, length, position, vector = locate_tile(
        lengths_ptr, step, source_length, batch_size, BLOCK_ROWS, BLOCK_UNITS
    )
    previous_vector = vector + (2 * direction - 1) * batch_size * 2
    in_batch = row < batch_size
    is_valid = position < length
    has_previous = position < tl.where(step > 0, length, 0)
    gates_ptr += vector * 4 * H + unit
    input_i, input_f, input_g, input_o = load_gates(gates_ptr, is_valid, H)
    cell = tl.load(cells_ptr + previous_vector * H + unit, has_previous, 0.0)
    i = tl.zeros([BLOCK_ROWS, BLOCK_UNITS], tl.float32)
    f = i
    g = i
    o = i
    for start in range(0, H, BLOCK_K):
        reduced = start + tl.arange(0, BLOCK_K)
        hidden = tl.load(states_ptr + previous_vector * H + reduced[None, :], has_previous, 0.0)
        weights = weight_ptr + (direction * 4 * H + unit) * H + reduced[:, None]
        i = tl.dot(hidden, tl.load(weights), i, input_precision="ieee")
        f = tl.dot(hidden, tl.load(weights + H * H), f, input_precision="ieee")
        g = tl.dot(hidden, tl.load(weights + 2 * H * H), g, input_precision="ieee")
        o = tl.dot(hidden, tl.load(weights + 3 * H * H), o, input_precision="ieee")
    i = compute_sigmoid(i + input_i, APPROXIMATE)
    f = compute_sigmoid(f + input_f, APPROXIMATE)
    g = compute_tanh(g + input_g, APPROXIMATE)
    o = compute_sigmoid(o + input_o, APPROXIMATE)
    cell = tl.where(is_valid, f * cell + i * g, 0.0)
    output = o * compute_tanh(cell, APPROXIMATE)
    is_final = in_batch & (position == (1 - direction) * (length - 1))
    tl.store(states_ptr + vector * H + unit, output, in_batch)
    tl.store(final_ptr + (row * 2 + direction) * H + unit, output, is_final)
    tl.store(cells_ptr + vector * H + unit, cell, in_batch)
    store_gates(gates_ptr, i, f, g, o, in_batch, H)


@triton.jit(do_not_specialize=["step", "source_length", "batch_size"])
def bilstm_step_backward_kernel(
    gates_ptr, weight_ptr, lengths_ptr, cells_ptr, grad_states_ptr, grad_final_ptr, grad_cell_ptr,
    step, source_length, batch_size,
    H: tl.constexpr, APPROXIMATE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_UNITS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Overwrites the activations in `gates` with the pre-activation gradients, and updates `grad_cell` in place."""
    direction = tl.program_id(2)
    row, unit, length, position, vector = locate_tile(
        lengths_ptr, step, source_length, batch_size, BLOCK_ROWS, BLOCK_UNITS
    )
    vector_stride = (1 - 2 * direction) * batch_size * 2
    in_batch = row < batch_size
    is_valid = position < length
    state_offset = (row * 2 + direction) * H + unit
    is_final = in_batch & (position == (1 - direction) * (length - 1))
    grad_state = tl.load(grad_states_ptr + vector * H + unit, is_valid, 0.0)
    grad_final = tl.load(grad_final_ptr + state_offset, is_final, 0.0)
    tile_ptr = gates_ptr + vector * 4 * H + unit
    i, f, g, o = load_gates(tile_ptr, is_valid, H)
    cell = tl.load(cells_ptr + vector * H + unit, is_valid, 0.0)
    has_previous = position < tl.where(step > 0, length, 0)
    previous_cell = tl.load(cells_ptr + (vector - vector_stride) * H + unit, has_previous, 0.0)
    grad_cell = tl.load(grad_cell_ptr + state_offset, in_batch, 0.0)
    has_next = position < tl.where(step < source_length - 1, length, 0)
    grad_hidden = tl.zeros([BLOCK_ROWS, BLOCK_UNITS], tl.float32)
    for start in range(0, 4 * H, BLOCK_K):
        reduced = start + tl.arange(0, BLOCK_K)
        grad_gates = tl.load(gates_ptr + (vector + vector_stride) * 4 * H + reduced[None, :], has_next, 0.0)
        weight = tl.load(weight_ptr + (direction * 4 * H + reduced[:, None]) * H + unit)
        grad_hidden = tl.dot(grad_gates, weight, grad_hidden, input_precision="ieee")
    i, f, g, o = upcast_gates(i, f, g, o)
    grad_i, grad_f, grad_g, grad_o, grad_cell = compute_lstm_gate_grads(
        grad_hidden + grad_state + grad_final, grad_cell, i, f, g, o, cell, previous_cell, APPROXIMATE
    )
    store_gates(tile_ptr, grad_i, grad_f, grad_g, grad_o, in_batch, H)
    tl.store(grad_cell_ptr + state_offset, grad_cell, in_batch)
