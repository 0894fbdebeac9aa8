"""The pointer-generator distribution and the bag-of-words loss. One program handles one row of logits."""

import triton
import triton.language as tl

from winsum.modeling.ops.loss.torch_backend import MIN_COPY_PROBABILITY

_MIN_COPY_PROBABILITY = tl.constexpr(MIN_COPY_PROBABILITY)


@triton.jit
def load_logits(logits_ptr, bias_ptr, index, size):
    logits = tl.load(logits_ptr + index, index < size, -float("inf")).to(tl.float32)
    if bias_ptr is not None:
        logits += tl.load(bias_ptr + index, index < size, 0.0)
    return logits


@triton.jit
def compute_log_normalizer(logits_ptr, bias_ptr, size, BLOCK: tl.constexpr):
    """The online log-sum-exp of `size` logits, of which the first is finite, and their sum."""
    max_logit = -float("inf")
    exp_sum = 0.0
    logit_sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, size, BLOCK):
        index = start + tl.arange(0, BLOCK)
        logits = load_logits(logits_ptr, bias_ptr, index, size)
        new_max = tl.maximum(max_logit, tl.max(logits, 0))
        exp_sum = exp_sum * tl.exp(max_logit - new_max) + tl.sum(tl.exp(logits - new_max), 0)
        max_logit = new_max
        logit_sums += tl.where(index < size, logits, 0.0)
    return max_logit + tl.log(exp_sum), tl.sum(logit_sums, 0)


@triton.jit
def compute_log_sigmoid(x):
    return tl.minimum(x, 0.0) - tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit(do_not_specialize=["source_length", "gate_stride"], do_not_specialize_on_alignment=["gate_ptr"])
def token_loss_forward_kernel(
    logits_ptr, pointer_ptr, source_ids_ptr, token_ids_ptr, saved_ptr, gate_ptr, log_prob_ptr, mean_ptr,
    gate_stride, source_length, V: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    """`saved` [M, 4] receives both log normalizers, the copy probability, and the posterior probability of copying."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * V
    token_id = tl.load(token_ids_ptr + row)
    log_normalizer, logit_sum = compute_log_normalizer(logits_ptr, None, V, BLOCK_V)
    log_prob = tl.load(logits_ptr + token_id).to(tl.float32) - log_normalizer
    tl.store(saved_ptr + row * 4, log_normalizer)
    tl.store(mean_ptr + row, logit_sum / V - log_normalizer)
    if pointer_ptr is not None:
        pointer_ptr += row * source_length
        pointer_normalizer, _ = compute_log_normalizer(pointer_ptr, None, source_length, BLOCK_S)
        copy_prob = 0.0
        for start in range(0, source_length, BLOCK_S):
            position = start + tl.arange(0, BLOCK_S)
            is_target = (
                tl.load(source_ids_ptr + row * source_length + position, position < source_length, -1) == token_id
            )
            pointer = tl.exp(load_logits(pointer_ptr, None, position, source_length) - pointer_normalizer)
            copy_prob += tl.sum(tl.where(is_target, pointer, 0.0), 0)
        gate = tl.load(gate_ptr + row * gate_stride).to(tl.float32)
        can_copy = copy_prob > _MIN_COPY_PROBABILITY
        copy_prob = tl.maximum(copy_prob, _MIN_COPY_PROBABILITY)
        generate_term = log_prob + compute_log_sigmoid(gate)
        copy_term = tl.where(can_copy, tl.log(copy_prob) + compute_log_sigmoid(-gate), -float("inf"))
        log_prob = tl.maximum(generate_term, copy_term) + tl.log(1 + tl.exp(-tl.abs(generate_term - copy_term)))
        tl.store(saved_ptr + row * 4 + 1, pointer_normalizer)
        tl.store(saved_ptr + row * 4 + 2, copy_prob)
        tl.store(saved_ptr + row * 4 + 3, tl.exp(copy_term - log_prob))
    tl.store(log_prob_ptr + row, log_prob)


@triton.jit(do_not_specialize=["source_length", "gate_stride"], do_not_specialize_on_alignment=["gate_ptr"])
def token_loss_backward_kernel(
    logits_ptr, pointer_ptr, source_ids_ptr, token_ids_ptr, saved_ptr, gate_ptr, grad_log_prob_ptr, grad_mean_ptr,
    grad_logits_ptr, grad_gate_ptr, grad_pointer_ptr,
    gate_stride, source_length, V: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    token_id = tl.load(token_ids_ptr + row)
    grad_log_prob = tl.load(grad_log_prob_ptr + row)
    grad_mean = tl.load(grad_mean_ptr + row)
    if pointer_ptr is not None:
        pointer_normalizer = tl.load(saved_ptr + row * 4 + 1)
        copy_prob = tl.load(saved_ptr + row * 4 + 2)
        grad_copy = grad_log_prob * tl.load(saved_ptr + row * 4 + 3)
        gate = tl.load(gate_ptr + row * gate_stride).to(tl.float32)
        tl.store(grad_gate_ptr + row, grad_log_prob * tl.sigmoid(-gate) - grad_copy)
        row_offset = row * source_length
        for start in range(0, source_length, BLOCK_S):
            position = start + tl.arange(0, BLOCK_S)
            is_target = tl.load(source_ids_ptr + row_offset + position, position < source_length, -1) == token_id
            pointer = tl.exp(load_logits(pointer_ptr + row_offset, None, position, source_length) - pointer_normalizer)
            grad_pointer = grad_copy * (tl.where(is_target, pointer / copy_prob, 0.0) - pointer)
            tl.store(grad_pointer_ptr + row_offset + position, grad_pointer, position < source_length)
        grad_log_prob -= grad_copy
    log_normalizer = tl.load(saved_ptr + row * 4)
    for start in range(0, V, BLOCK_V):
        index = start + tl.arange(0, BLOCK_V)
        probabilities = tl.exp(load_logits(logits_ptr + row * V, None, index, V) - log_normalizer)
        grad_logits = grad_mean / V - (grad_log_prob + grad_mean) * probabilities
        tl.store(
            grad_logits_ptr + row * V + index, grad_logits + tl.where(index == token_id, grad_log_prob, 0.0), index < V
        )


@triton.jit(do_not_specialize=["source_length", "gate_stride"], do_not_specialize_on_alignment=["gate_ptr"])
def mixture_kernel(
    logits_ptr, pointer_ptr, source_ids_ptr, gate_ptr, output_ptr,
    gate_stride, source_length, V: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    """Each source position stores the total for its token, so duplicates store equal values and need no atomics."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * V
    output_ptr += row * V
    log_normalizer, _ = compute_log_normalizer(logits_ptr, None, V, BLOCK_V)
    generate_weight = 1.0
    if pointer_ptr is not None:
        gate = tl.load(gate_ptr + row * gate_stride).to(tl.float32)
        generate_weight = tl.sigmoid(gate)
    for start in range(0, V, BLOCK_V):
        index = start + tl.arange(0, BLOCK_V)
        probabilities = tl.exp(load_logits(logits_ptr, None, index, V) - log_normalizer)
        tl.store(output_ptr + index, generate_weight * probabilities, index < V)
    if pointer_ptr is not None:
        tl.debug_barrier()
        pointer_ptr += row * source_length
        source_ids_ptr += row * source_length
        pointer_normalizer, _ = compute_log_normalizer(pointer_ptr, None, source_length, BLOCK_S)
        for start in range(0, source_length, BLOCK_S):
            position = start + tl.arange(0, BLOCK_S)
            token_id = tl.load(source_ids_ptr + position, position < source_length, 0).to(tl.int32)
            copy_probs = tl.zeros([BLOCK_S], tl.float32)
            for other_start in range(0, source_length, 32):
                other = other_start + tl.arange(0, 32)
                other_id = tl.load(source_ids_ptr + other, other < source_length, -1).to(tl.int32)
                pointer = tl.exp(load_logits(pointer_ptr, None, other, source_length) - pointer_normalizer)
                copy_probs += tl.sum(tl.where(token_id[None, :] == other_id[:, None], pointer[:, None], 0.0), 0)
            vocab_probs = tl.exp(tl.load(logits_ptr + token_id).to(tl.float32) - log_normalizer)
            total = generate_weight * vocab_probs + tl.sigmoid(-gate) * copy_probs
            tl.store(output_ptr + token_id, total, position < source_length)


@triton.jit(do_not_specialize=["step_count", "row_count"])
def bag_of_words_forward_kernel(
    logits_ptr, prior_ptr, token_ids_ptr, normalizer_ptr, log_probs_ptr, step_count, row_count,
    V: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    """`token_ids` and `log_probs` are [T, R]."""
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * V
    log_normalizer, _ = compute_log_normalizer(logits_ptr, prior_ptr, V, BLOCK_V)
    tl.store(normalizer_ptr + row, log_normalizer)
    for start in range(0, step_count, BLOCK_T):
        step = start + tl.arange(0, BLOCK_T)
        token_id = tl.load(token_ids_ptr + step * row_count + row, step < step_count, 0)
        log_probs = load_logits(logits_ptr, prior_ptr, token_id, V) - log_normalizer
        tl.store(log_probs_ptr + step * row_count + row, log_probs, step < step_count)


@triton.jit(do_not_specialize=["step_count", "row_count"])
def bag_of_words_backward_kernel(
    logits_ptr, prior_ptr, token_ids_ptr, normalizer_ptr, grad_log_probs_ptr, grad_logits_ptr, step_count, row_count,
    V: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    index = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    probabilities = tl.exp(load_logits(logits_ptr + row * V, prior_ptr, index, V) - tl.load(normalizer_ptr + row))
    grad_logits = tl.zeros([BLOCK_V], tl.float32)
    for step in range(step_count):
        is_target = index == tl.load(token_ids_ptr + step * row_count + row).to(tl.int32)
        grad_logits += tl.load(grad_log_probs_ptr + step * row_count + row) * (is_target.to(tl.float32) - probabilities)
    tl.store(grad_logits_ptr + row * V + index, grad_logits, index < V)
