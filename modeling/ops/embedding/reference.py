"""The embedding, one token at a time."""

import math

import torch
from torch import Tensor

from winsum.modeling.ops.embedding import FEATURE_SCALE, EmbeddingWeights
from winsum.modeling.text.casing import CASE_COUNT
from winsum.modeling.text.token_ids import FORM_COUNT, NO_SPACE_OFFSET, START_ID


def embed_tokens(
    weights: EmbeddingWeights, packed_ids: Tensor, dtype: torch.dtype, lengths: Tensor | None = None
) -> Tensor:
    if lengths is None:
        return torch.stack([_embed_token(weights, packed_id) for packed_id in packed_ids.tolist()])
    rows = []
    for row, length in zip(packed_ids.tolist(), lengths.tolist(), strict=True):
        token_ids = [packed_id // FORM_COUNT for packed_id in row]
        features = [
            [math.log(token_ids.count(token_id)), min(position / length, 1) - 0.5]
            for position, token_id in enumerate(token_ids)
        ]
        feature_vectors = FEATURE_SCALE * weights.feature_weight.new_tensor(features) @ weights.feature_weight
        rows.append(embed_tokens(weights, torch.tensor(row), dtype) + feature_vectors)
    return torch.stack(rows, 1)


def _embed_token(weights: EmbeddingWeights, packed_id: int) -> Tensor:
    token_id, form = divmod(packed_id, FORM_COUNT)
    case = CASE_COUNT if packed_id == START_ID * FORM_COUNT else form % CASE_COUNT
    token_vector = weights.token_weight[token_id] * weights.token_weight.shape[1] ** 0.5
    return token_vector + weights.case_weight[case] + (form >= NO_SPACE_OFFSET) * weights.no_space_weight[0]
