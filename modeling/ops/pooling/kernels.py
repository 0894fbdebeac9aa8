"""Masked max pooling. One program handles BLOCK_D units of one row."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["batch_size"])
def max_pool_forward_kernel(
    states_ptr, lengths_ptr, output_ptr, argmax_ptr, batch_size,
    D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    unit = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    length = tl.load(lengths_ptr + row).to(tl.int32)
    maxima = tl.full([BLOCK_S, BLOCK_D], -float("inf"), tl.float32)
    positions = tl.zeros([BLOCK_S, BLOCK_D], tl.int32)
    for start in range(0, length, BLOCK_S):
        position = (start + tl.arange(0, BLOCK_S))[:, None]
        offset = (position.to(tl.int64) * batch_size + row) * D + unit
        values = tl.load(states_ptr + offset, (position < length) & (unit < D), -float("inf")).to(tl.float32)
        positions = tl.where(values > maxima, position, positions)
        maxima = tl.maximum(maxima, values)
    maximum = tl.max(maxima, 0)
    tl.store(output_ptr + row * D + unit, maximum, unit < D)
    tl.store(argmax_ptr + row * D + unit, tl.min(tl.where(maxima == maximum, positions, length), 0), unit < D)


@triton.jit(do_not_specialize=["source_length", "batch_size"])
def max_pool_backward_kernel(
    grad_output_ptr, argmax_ptr, grad_states_ptr, source_length, batch_size,
    D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    unit = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    grad_output = tl.load(grad_output_ptr + row * D + unit, unit < D)
    argmax = tl.load(argmax_ptr + row * D + unit, unit < D)
    for start in range(0, source_length, BLOCK_S):
        position = (start + tl.arange(0, BLOCK_S))[:, None]
        offset = (position.to(tl.int64) * batch_size + row) * D + unit
        mask = (position < source_length) & (unit < D)
        tl.store(grad_states_ptr + offset, tl.where(position == argmax, grad_output, 0.0), mask)
