"""The embedding. One program handles BLOCK_TOKENS positions of one row."""

import triton
import triton.language as tl

from winsum.modeling.ops.embedding import FEATURE_SCALE
from winsum.modeling.text.casing import CASE_COUNT
from winsum.modeling.text.token_ids import FORM_COUNT, START_ID

_CASE_COUNT = tl.constexpr(CASE_COUNT)
_FORM_COUNT = tl.constexpr(FORM_COUNT)
_START_PACKED_ID = tl.constexpr(START_ID * FORM_COUNT)
_FEATURE_SCALE = tl.constexpr(FEATURE_SCALE)
COEFFICIENT_COUNT = tl.constexpr(8)  # four cases, no-space, two features, and one column of padding


@triton.jit(do_not_specialize=["width", "batch_size"], do_not_specialize_on_alignment=["ids_ptr"])
def embedding_forward_kernel(
    token_weight_ptr, case_weight_ptr, no_space_weight_ptr, feature_weight_ptr, ids_ptr, lengths_ptr,
    output_ptr, coefficients_ptr, token_ids_ptr, width, batch_size, token_scale,
    E: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    """Also writes each token's id and its coefficients of the small weights, which the backward pass needs."""
    row = tl.program_id(1).to(tl.int64)
    position = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    in_row = position < width
    ids_ptr += row * width
    packed_id = tl.load(ids_ptr + position, in_row, 0).to(tl.int32)
    token_id = packed_id // _FORM_COUNT
    case = tl.where(packed_id == _START_PACKED_ID, _CASE_COUNT, packed_id % _CASE_COUNT)
    no_space = (packed_id % _FORM_COUNT >= _CASE_COUNT).to(tl.float32)
    column = tl.arange(0, COEFFICIENT_COUNT)[None, :]
    coefficients = tl.where(column == _CASE_COUNT + 1, no_space, (column == case).to(tl.float32))
    if lengths_ptr is not None:
        count = tl.zeros([BLOCK_TOKENS, 1], tl.int32)
        for start in range(0, width, BLOCK_S):
            other = (start + tl.arange(0, BLOCK_S))[None, :]
            other_id = tl.load(ids_ptr + other, other < width, 0).to(tl.int32) // _FORM_COUNT
            count += tl.sum(((other_id == token_id) & (other < width)).to(tl.int32), 1, keep_dims=True)
        frequency = _FEATURE_SCALE * tl.log(tl.maximum(count, 1).to(tl.float32))
        relative_position = _FEATURE_SCALE * (
            tl.minimum(position / tl.load(lengths_ptr + row).to(tl.float32), 1.0) - 0.5
        )
        coefficients = tl.where(column == _CASE_COUNT + 2, frequency, coefficients)
        coefficients = tl.where(column == _CASE_COUNT + 3, relative_position, coefficients)
    output_index = position.to(tl.int64) * batch_size + row
    tl.store(coefficients_ptr + output_index * COEFFICIENT_COUNT + column, coefficients, in_row)
    tl.store(token_ids_ptr + output_index, token_id, in_row)
    for start in range(0, E, BLOCK_E):
        unit = (start + tl.arange(0, BLOCK_E))[None, :]
        mask = in_row & (unit < E)
        output = token_scale * tl.load(token_weight_ptr + token_id.to(tl.int64) * E + unit, mask)
        output += tl.load(case_weight_ptr + case * E + unit, mask)
        output += no_space * tl.load(no_space_weight_ptr + unit, unit < E)
        if lengths_ptr is not None:
            output += frequency * tl.load(feature_weight_ptr + unit, unit < E)
            output += relative_position * tl.load(feature_weight_ptr + E + unit, unit < E)
        tl.store(output_ptr + output_index * E + unit, output, mask)
