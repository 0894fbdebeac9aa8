"""The embedding on torch operators."""

import torch
from torch import Tensor

from winsum.modeling.batch import unpack_token_ids
from winsum.modeling.ops.embedding import FEATURE_SCALE, EmbeddingWeights
from winsum.modeling.ops.lookup import lookup_rows
from winsum.modeling.text.token_ids import FORM_COUNT, START_ID


def embed_tokens(
    weights: EmbeddingWeights, packed_ids: Tensor, dtype: torch.dtype, lengths: Tensor | None = None
) -> Tensor:
    ordered_ids = packed_ids if lengths is None else packed_ids.T
    flat_ids = ordered_ids.flatten()
    form_index = torch.where(flat_ids == START_ID * FORM_COUNT, FORM_COUNT, flat_ids % FORM_COUNT)
    coefficients = weights.form_indicators.index_select(0, form_index)
    vectors = [weights.case_weight, weights.no_space_weight]
    if lengths is not None:
        features = _compute_source_features(weights.token_weight, unpack_token_ids(packed_ids), lengths)
        coefficients = torch.cat([coefficients, features.flatten(0, 1) * FEATURE_SCALE], 1)
        vectors.append(weights.feature_weight)
    tokens = lookup_rows(weights.token_weight, unpack_token_ids(flat_ids)).to(dtype)
    token_scale = weights.token_weight.shape[1] ** 0.5
    embedded = torch.addmm(tokens, coefficients.to(dtype), torch.cat(vectors).to(dtype), beta=token_scale)
    return embedded.unflatten(0, ordered_ids.shape)


def _compute_source_features(token_weight: Tensor, token_ids: Tensor, lengths: Tensor) -> Tensor:
    """[B, S] -> [S, B, 2]: the log term frequency and the centered relative position."""
    ones = token_weight.new_ones(token_ids.shape)
    histogram = ones.new_zeros(token_ids.shape[0], len(token_weight)).scatter_add_(1, token_ids, ones)
    relative_position = ((ones.cumsum(1) - 1) / lengths[:, None]).clamp(max=1)
    return torch.stack([histogram.gather(1, token_ids).log().T, relative_position.T - 0.5], -1)
