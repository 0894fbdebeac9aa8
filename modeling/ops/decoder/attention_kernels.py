"""One decoder step's pointer and Gaussian-window attention. One program handles one row.

A row of `queries` is [attention query (D); pointer query (P); position features (D, `predicted` only); cue weights].
`position_vector_ptr` is None for the `guided` window, and `coverage_weight_ptr` is None without coverage.
"""

import triton
import triton.language as tl

from winsum.modeling.ops.triton_common import compute_tanh

_RUNTIME_SIZES = ["source_length", "batch_size", "key_row_stride", "key_position_stride"]


@triton.jit
def compute_copy_cues(match_length, generated):
    return (
        tl.minimum(match_length, 1.0),
        tl.minimum(tl.maximum(match_length - 1, 0.0), 1.0),
        tl.minimum(tl.maximum(match_length - 2, 0.0), 2.0),
        generated,
    )


@triton.jit
def compute_masked_softmax(logits, attention_mask):
    logits = tl.where(attention_mask, logits, -float("inf"))
    weights = tl.exp(logits - tl.max(logits, 0))
    return weights / tl.sum(weights, 0)


@triton.jit
def locate_window(peak, length, HALF_WIDTH: tl.constexpr, BLOCK_W: tl.constexpr):
    """The window's offsets from `peak`, and its attention mask."""
    offset = tl.arange(0, BLOCK_W) - HALF_WIDTH
    return offset, (offset <= HALF_WIDTH) & (peak + offset >= 0) & (peak + offset < length)


@triton.jit
def predict_position_fraction(features_ptr, position_vector_ptr, unit, D: tl.constexpr):
    """sigmoid(v_p . tanh(features)) (Luong et al. 2015, eq. 9), and its derivative with respect to the features."""
    activations = compute_tanh(tl.load(features_ptr + unit, unit < D, 0.0).to(tl.float32))
    position_vector = tl.load(position_vector_ptr + unit, unit < D, 0.0)
    return tl.sigmoid(tl.sum(activations * position_vector, 0)), position_vector * (1 - activations * activations)


@triton.jit
def compute_window_weights(scores, distance, attention_mask, IS_GUIDED: tl.constexpr, HALF_WIDTH: tl.constexpr):
    """The softmax, and the factor that turns it into attention weights. sigma is HALF_WIDTH / 2."""
    log_gaussian = distance * distance * (-2 / HALF_WIDTH**2)
    if IS_GUIDED:
        return compute_masked_softmax(scores + log_gaussian, attention_mask), tl.full(scores.shape, 1.0, tl.float32)
    else:
        return compute_masked_softmax(scores, attention_mask), tl.exp(log_gaussian)


@triton.jit
def load_pointer_keys(keys_ptr, position, key_position_stride, is_valid, P: tl.constexpr):
    """The strides are in units of P elements, so that the compiler can prove alignment and vectorize the load."""
    offset = position[:, None].to(tl.int64) * key_position_stride * P + tl.arange(0, P)
    return tl.load(keys_ptr + offset, is_valid[:, None], 0.0).to(tl.float32)


@triton.jit(
    do_not_specialize=[*_RUNTIME_SIZES, "beam_count"],
    do_not_specialize_on_alignment=["token_ids_ptr", "window_ptr"],
)
def attention_forward_kernel(
    queries_ptr, token_ids_ptr, coverage_ptr, match_ptr, generated_ptr, next_coverage_ptr, next_match_ptr,
    next_generated_ptr, logits_ptr, window_ptr, weights_ptr, features_ptr, source_ids_ptr, beam_count,
    states_ptr, keys_ptr, source_index_ptr, lengths_ptr, position_vector_ptr, coverage_weight_ptr,
    source_length, batch_size, key_row_stride, key_position_stride,
    D: tl.constexpr, P: tl.constexpr, QUERY_SIZE: tl.constexpr, CUE_OFFSET: tl.constexpr, HALF_WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    """Writes the next copy state, the pointer logits, the attention weights, and the context to `features[:, D:]`.

    `window` [n, 3] receives the window's middle position, p_t, and with coverage the pointer's log normalizer.
    """
    row = tl.program_id(0).to(tl.int64)
    source_row = row // beam_count
    unit = tl.arange(0, BLOCK_D)
    row_offset = row * source_length
    queries_ptr += row * QUERY_SIZE
    source_ids_ptr += source_row * source_length
    keys_ptr += source_row * key_row_stride * P
    states_ptr += tl.load(source_index_ptr + source_row) * D
    length = tl.load(lengths_ptr + source_row).to(tl.int32)
    token_id = tl.load(token_ids_ptr + row)
    query = tl.load(queries_ptr + unit, unit < D, 0.0).to(tl.float32)
    pointer_query = tl.load(queries_ptr + D + tl.arange(0, P)).to(tl.float32)
    max_logit = -float("inf")
    exp_sum = 0.0
    peak = 0
    for start in range(0, source_length, BLOCK_S):
        position = start + tl.arange(0, BLOCK_S)
        in_row = position < source_length
        is_valid = position < length
        has_left = is_valid & (position > 0)
        index = row_offset + position
        left_matches = tl.load(source_ids_ptr + position - 1, has_left, -1) == token_id
        match_length = tl.where(left_matches, tl.load(match_ptr + index - 1, has_left, 0.0) + 1, 0.0)
        is_same_token = tl.load(source_ids_ptr + position, is_valid, -1) == token_id
        generated = tl.where(is_same_token, 1.0, tl.load(generated_ptr + index, is_valid, 0.0))
        logits = tl.sum(load_pointer_keys(keys_ptr, position, key_position_stride, is_valid, P) * pointer_query, 1)
        cues = compute_copy_cues(match_length, generated)
        for cue in tl.static_range(4):
            logits += cues[cue] * tl.load(queries_ptr + CUE_OFFSET + cue).to(tl.float32)
        if coverage_weight_ptr is not None:
            logits += tl.load(coverage_weight_ptr) * tl.load(coverage_ptr + index, is_valid, 0.0)
        logits = tl.where(is_valid, logits, -float("inf"))
        tl.store(next_match_ptr + index, match_length, in_row)
        tl.store(next_generated_ptr + index, generated, in_row)
        tl.store(logits_ptr + index, logits, in_row)
        block_max, block_peak = tl.max(logits, 0, return_indices=True)
        peak = tl.where(block_max > max_logit, start + block_peak, peak)
        new_max = tl.maximum(max_logit, block_max)
        if coverage_weight_ptr is not None:
            exp_sum = exp_sum * tl.exp(max_logit - new_max) + tl.sum(tl.exp(logits - new_max), 0)
        max_logit = new_max
    tl.debug_barrier()  # other threads of this program read the logits back

    if position_vector_ptr is None:
        offset, attention_mask = locate_window(peak, length, HALF_WIDTH, BLOCK_W)
        window_logits = tl.load(logits_ptr + row_offset + peak + offset, attention_mask, 0.0)
        center_offset = tl.sum(compute_masked_softmax(window_logits, attention_mask) * offset, 0)
    else:
        fraction, _ = predict_position_fraction(queries_ptr + D + P, position_vector_ptr, unit, D)
        peak = tl.maximum(tl.minimum((length * fraction).to(tl.int32), length - 1), 0)
        offset, attention_mask = locate_window(peak, length, HALF_WIDTH, BLOCK_W)
        center_offset = length * fraction - peak
    state_offset = (peak + offset)[:, None].to(tl.int64) * batch_size * D + unit
    states = tl.load(states_ptr + state_offset, attention_mask[:, None] & (unit < D), 0.0).to(tl.float32)
    softmax, factor = compute_window_weights(
        tl.sum(states * query, 1), offset - center_offset, attention_mask, position_vector_ptr is None, HALF_WIDTH
    )
    weights = softmax * factor
    tl.store(window_ptr + row * 3, peak.to(tl.float32))
    tl.store(window_ptr + row * 3 + 1, peak + center_offset)
    tl.store(weights_ptr + row * BLOCK_W + tl.arange(0, BLOCK_W), weights)
    tl.store(features_ptr + row * 2 * D + D + unit, tl.sum(states * weights[:, None], 0), unit < D)
    if coverage_weight_ptr is not None:
        log_normalizer = max_logit + tl.log(exp_sum)
        tl.store(window_ptr + row * 3 + 2, log_normalizer)
        for start in range(0, source_length, BLOCK_S):
            position = start + tl.arange(0, BLOCK_S)
            in_row = position < source_length
            index = row_offset + position
            pointer = tl.exp(tl.load(logits_ptr + index, in_row, -float("inf")) - log_normalizer)
            tl.store(next_coverage_ptr + index, tl.load(coverage_ptr + index, in_row, 0.0) + pointer, in_row)


@triton.jit(
    do_not_specialize=[*_RUNTIME_SIZES, "step", "step_count"],
    do_not_specialize_on_alignment=["window_ptr", "grad_position_ptr"],
)
def attention_backward_kernel(
    queries_ptr, match_ptr, generated_ptr, logits_ptr, window_ptr, grad_features_ptr, grad_logits_ptr,
    grad_coverage_ptr, grad_next_coverage_ptr, grad_queries_ptr, grad_position_ptr, state_coefficients_ptr,
    step, step_count,
    states_ptr, keys_ptr, source_index_ptr, lengths_ptr, position_vector_ptr, coverage_weight_ptr,
    source_length, batch_size, key_row_stride, key_position_stride,
    D: tl.constexpr, P: tl.constexpr, QUERY_SIZE: tl.constexpr, CUE_OFFSET: tl.constexpr, HALF_WIDTH: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_W: tl.constexpr,
):  # fmt: skip
    """`grad_logits` and `grad_coverage` hold the loss's direct gradients on entry, and the total gradients on exit.

    `state_coefficients` [R, 2T, S] receives the attention weights at `step` and the score gradients at T + `step`.
    `grad_position` [R] receives the gradient of the logit of the predicted position.
    """
    row = tl.program_id(0).to(tl.int64)
    unit = tl.arange(0, BLOCK_D)
    row_offset = row * source_length
    queries_ptr += row * QUERY_SIZE
    grad_queries_ptr += row * QUERY_SIZE
    keys_ptr += row * key_row_stride * P
    states_ptr += tl.load(source_index_ptr + row) * D
    length = tl.load(lengths_ptr + row).to(tl.int32)
    peak = tl.load(window_ptr + row * 3).to(tl.int32)
    offset, attention_mask = locate_window(peak, length, HALF_WIDTH, BLOCK_W)
    window = peak + offset
    distance = window - tl.load(window_ptr + row * 3 + 1)
    query = tl.load(queries_ptr + unit, unit < D, 0.0).to(tl.float32)
    grad_context = tl.load(grad_features_ptr + row * 2 * D + D + unit, unit < D, 0.0).to(tl.float32)
    state_offset = window[:, None].to(tl.int64) * batch_size * D + unit
    states = tl.load(states_ptr + state_offset, attention_mask[:, None] & (unit < D), 0.0).to(tl.float32)
    softmax, factor = compute_window_weights(
        tl.sum(states * query, 1), distance, attention_mask, position_vector_ptr is None, HALF_WIDTH
    )
    grad_softmax = tl.sum(states * grad_context, 1) * factor
    grad_scores = softmax * (grad_softmax - tl.sum(softmax * grad_softmax, 0))
    state_coefficients_ptr += (row * 2 * step_count + step) * source_length + window
    tl.store(state_coefficients_ptr, softmax * factor, attention_mask)
    tl.store(state_coefficients_ptr + step_count * source_length, grad_scores, attention_mask)
    tl.store(grad_queries_ptr + unit, tl.sum(states * grad_scores[:, None], 0), unit < D)
    if position_vector_ptr is None:
        grad_center = tl.sum(grad_scores * distance, 0) * (4 / HALF_WIDTH**2)
        pointer = compute_masked_softmax(tl.load(logits_ptr + row_offset + window, attention_mask, 0.0), attention_mask)
        grad_window = tl.load(grad_logits_ptr + row_offset + window, attention_mask, 0.0)
        tl.debug_barrier()  # every thread that holds a copy of an element loads it before any overwrites it
        tl.store(grad_logits_ptr + row_offset + window, grad_window + grad_center * pointer * distance, attention_mask)
        tl.debug_barrier()
    else:
        grad_center = tl.sum(grad_softmax * softmax * distance, 0) * (4 / HALF_WIDTH**2)
        fraction, derivative = predict_position_fraction(queries_ptr + D + P, position_vector_ptr, unit, D)
        grad_position = grad_center * length * fraction * (1 - fraction)
        tl.store(grad_position_ptr + row, grad_position)
        tl.store(grad_queries_ptr + D + P + unit, grad_position * derivative, unit < D)

    if coverage_weight_ptr is not None:
        log_normalizer = tl.load(window_ptr + row * 3 + 2)
        expected_grad = 0.0
        for start in range(0, length, BLOCK_S):
            position = start + tl.arange(0, BLOCK_S)
            index = row_offset + position
            probabilities = tl.exp(tl.load(logits_ptr + index, position < length, -float("inf")) - log_normalizer)
            expected_grad += tl.sum(probabilities * tl.load(grad_next_coverage_ptr + index, position < length, 0.0), 0)
    grad_pointer_query = tl.zeros([P], tl.float32)
    cue_index = tl.arange(0, 4)
    grad_cue_weights = tl.zeros([4], tl.float32)
    for start in range(0, source_length, BLOCK_S):
        position = start + tl.arange(0, BLOCK_S)
        in_row = position < source_length
        is_valid = position < length
        index = row_offset + position
        grad_logits = tl.load(grad_logits_ptr + index, is_valid, 0.0)
        keys = load_pointer_keys(keys_ptr, position, key_position_stride, is_valid, P)
        if coverage_weight_ptr is not None:
            grad_coverage = tl.load(grad_next_coverage_ptr + index, is_valid, 0.0)
            probabilities = tl.exp(tl.load(logits_ptr + index, is_valid, -float("inf")) - log_normalizer)
            grad_logits += probabilities * (grad_coverage - expected_grad)
            grad_coverage += tl.load(grad_coverage_ptr + index, is_valid, 0.0)
            grad_coverage += tl.load(coverage_weight_ptr) * grad_logits
        grad_pointer_query += tl.sum(keys * grad_logits[:, None], 0)
        cues = compute_copy_cues(
            tl.load(match_ptr + index, is_valid, 0.0), tl.load(generated_ptr + index, is_valid, 0.0)
        )
        for cue in tl.static_range(4):
            grad_cue_weights += tl.where(cue_index == cue, tl.sum(cues[cue] * grad_logits, 0), 0.0)
        tl.debug_barrier()
        tl.store(grad_logits_ptr + index, grad_logits, in_row)
        if coverage_weight_ptr is not None:
            tl.store(grad_coverage_ptr + index, grad_coverage, in_row)
    tl.store(grad_queries_ptr + D + tl.arange(0, P), grad_pointer_query)
    tl.store(grad_queries_ptr + CUE_OFFSET + cue_index, grad_cue_weights)
