"""The BiLSTM recurrence as one launch per pass.

A program owns BLOCK_ROWS rows of one direction, keeps that direction's recurrent weight on chip, and loops over
positions. H is a power of two. With TRANSPOSED, tiles are [H, BLOCK_ROWS], which makes the weight the left operand of
the matrix instruction and allows fewer than 16 rows per program.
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
def accumulate_product(activation, weight, accumulator, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        return tl.dot(weight, activation, accumulator, input_precision="ieee")
    else:
        return tl.dot(activation, weight, accumulator, input_precision="ieee")


@triton.jit
def is_inside_row(position, length):
    return position.to(tl.uint32) < length.to(tl.uint32)  # a negative position wraps to a large one


@triton.jit
def compute_tile_indices(H: tl.constexpr, BLOCK_ROWS: tl.constexpr, TRANSPOSED: tl.constexpr):
    """The row and unit indices of an activation tile, and the reduced and output indices of a weight tile."""
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    units = tl.arange(0, H)
    if TRANSPOSED:
        return rows[None, :], units[:, None], units[None, :], units[:, None]
    else:
        return rows[:, None], units[None, :], units[:, None], units[None, :]


@triton.jit(do_not_specialize=["source_length", "batch_size"])
def bilstm_forward_kernel(
    gates_ptr, weight_ptr, lengths_ptr, states_ptr, cells_ptr, final_ptr, source_length, batch_size,
    H: tl.constexpr, APPROXIMATE: tl.constexpr, BLOCK_ROWS: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """Overwrites the input projections in `gates` [S, B, 2, 4H] with the gate activations."""
    direction = tl.program_id(1)
    dtype: tl.constexpr = states_ptr.dtype.element_ty
    row, unit, reduced, output = compute_tile_indices(H, BLOCK_ROWS, TRANSPOSED)
    in_batch = row < batch_size
    length = tl.load(lengths_ptr + row, in_batch, 0).to(tl.int32)
    weight_ptr += direction * 4 * H * H + output * H + reduced
    weight_i, weight_f, weight_g, weight_o = load_gates(weight_ptr, output < H, H * H)
    gate_offset = (row * 2 + direction) * 4 * H + unit
    state_offset = (row * 2 + direction) * H + unit
    cell = tl.zeros(state_offset.shape, tl.float32)
    hidden = cell.to(dtype)

    position = direction * (source_length - 1)
    stride = 1 - 2 * direction
    base = position.to(tl.int64) * batch_size
    next_i, next_f, next_g, next_o = load_gates(gates_ptr + base * 8 * H + gate_offset, position < length, H)
    for _ in range(source_length):
        i, f, g, o = upcast_gates(next_i, next_f, next_g, next_o)
        # Prefetch the next position, so that its load latency overlaps this position's arithmetic.
        next_position = position + stride
        next_base = base + stride * batch_size
        has_next = is_inside_row(next_position, length)
        next_i, next_f, next_g, next_o = load_gates(gates_ptr + next_base * 8 * H + gate_offset, has_next, H)

        i = compute_sigmoid(accumulate_product(hidden, weight_i, i, TRANSPOSED), APPROXIMATE)
        f = compute_sigmoid(accumulate_product(hidden, weight_f, f, TRANSPOSED), APPROXIMATE)
        g = compute_tanh(accumulate_product(hidden, weight_g, g, TRANSPOSED), APPROXIMATE)
        o = compute_sigmoid(accumulate_product(hidden, weight_o, o, TRANSPOSED), APPROXIMATE)
        cell = tl.where(position < length, f * cell + i * g, 0.0)  # states at padding are exactly zero
        hidden = (o * compute_tanh(cell, APPROXIMATE)).to(dtype)
        tl.store(states_ptr + base * 2 * H + state_offset, hidden, in_batch)
        tl.store(cells_ptr + base * 2 * H + state_offset, cell.to(dtype), position < length)
        store_gates(gates_ptr + base * 8 * H + gate_offset, i, f, g, o, position < length, H)
        position = next_position
        base = next_base
    tl.debug_barrier()
    final_base = ((1 - direction) * (length - 1)).to(tl.int64) * batch_size
    tl.store(final_ptr + state_offset, tl.load(states_ptr + final_base * 2 * H + state_offset, in_batch), in_batch)


@triton.jit(do_not_specialize=["source_length", "batch_size"])
def bilstm_backward_kernel(
    gates_ptr, weight_ptr, lengths_ptr, cells_ptr, grad_states_ptr, grad_final_ptr, source_length, batch_size,
    H: tl.constexpr, APPROXIMATE: tl.constexpr, BLOCK_ROWS: tl.constexpr, TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """Overwrites the activations in `gates` with the gradients of the pre-activations."""
    direction = tl.program_id(1)
    dtype: tl.constexpr = gates_ptr.dtype.element_ty
    row, unit, reduced, output = compute_tile_indices(H, BLOCK_ROWS, TRANSPOSED)
    in_batch = row < batch_size
    length = tl.load(lengths_ptr + row, in_batch, 0).to(tl.int32)
    weight_ptr += direction * 4 * H * H + reduced * H + output
    weight_i, weight_f, weight_g, weight_o = load_gates(weight_ptr, output < H, H * H)
    gate_offset = (row * 2 + direction) * 4 * H + unit
    state_offset = (row * 2 + direction) * H + unit
    grad_hidden = tl.load(grad_final_ptr + state_offset, in_batch, 0.0).to(tl.float32)
    grad_cell = tl.zeros(state_offset.shape, tl.float32)

    position = (1 - direction) * (source_length - 1)
    stride = 2 * direction - 1
    base = position.to(tl.int64) * batch_size
    next_i, next_f, next_g, next_o = load_gates(gates_ptr + base * 8 * H + gate_offset, position < length, H)
    next_grad = tl.load(grad_states_ptr + base * 2 * H + state_offset, position < length, 0.0)
    cell = tl.load(cells_ptr + base * 2 * H + state_offset, position < length, 0.0)
    has_previous = is_inside_row(position + stride, length)
    previous_cell = tl.load(cells_ptr + (base + stride * batch_size) * 2 * H + state_offset, has_previous, 0.0)
    for _ in range(source_length):
        i, f, g, o = upcast_gates(next_i, next_f, next_g, next_o)
        grad_output = grad_hidden + next_grad.to(tl.float32)
        next_position = position + stride
        next_base = base + stride * batch_size
        has_next = is_inside_row(next_position, length)
        next_i, next_f, next_g, next_o = load_gates(gates_ptr + next_base * 8 * H + gate_offset, has_next, H)
        next_grad = tl.load(grad_states_ptr + next_base * 2 * H + state_offset, has_next, 0.0)
        has_previous = is_inside_row(next_position + stride, length)
        next_cell = tl.load(cells_ptr + (next_base + stride * batch_size) * 2 * H + state_offset, has_previous, 0.0)

        # Activations load as zero at padding, so every gate gradient is zero there.
        grad_i, grad_f, grad_g, grad_o, grad_cell = compute_lstm_gate_grads(
            grad_output, grad_cell, i, f, g, o, cell.to(tl.float32), previous_cell.to(tl.float32), APPROXIMATE
        )
        grad_hidden = tl.where(position < length, 0.0, grad_hidden)  # `grad_final` passes through the padding
        grad_hidden = accumulate_product(grad_i.to(dtype), weight_i, grad_hidden, TRANSPOSED)
        grad_hidden = accumulate_product(grad_f.to(dtype), weight_f, grad_hidden, TRANSPOSED)
        grad_hidden = accumulate_product(grad_g.to(dtype), weight_g, grad_hidden, TRANSPOSED)
        grad_hidden = accumulate_product(grad_o.to(dtype), weight_o, grad_hidden, TRANSPOSED)
        store_gates(gates_ptr + base * 8 * H + gate_offset, grad_i, grad_f, grad_g, grad_o, in_batch, H)
        position = next_position
        base = next_base
        cell = previous_cell
        previous_cell = next_cell
