"""The embedding of packed token ids."""

from typing import NamedTuple

import torch
from torch import Tensor

from winsum.modeling.ops.dispatch import Operator

EMBEDDING = Operator(__name__, "embed_tokens")
FEATURE_SCALE = 4  # multiplies `feature_weight`, so that it learns as fast as the scaled token embeddings


class EmbeddingWeights(NamedTuple):
    token_weight: Tensor  # [V, E]
    case_weight: Tensor  # [CASE_COUNT + 1, E]; the last row is the start token's
    no_space_weight: Tensor  # [1, E]
    feature_weight: Tensor  # [2, E]
    form_indicators: Tensor  # [FORM_COUNT + 1, CASE_COUNT + 2] each form's one-hot case and no-space flag


def embed_tokens(
    weights: EmbeddingWeights, packed_ids: Tensor, dtype: torch.dtype, lengths: Tensor | None = None
) -> Tensor:
    """`packed_ids` [N] -> [N, E]: sqrt(E) times the token's vector, plus the vectors of its case and its spacing.

    With `lengths` [B], sources [B, S] -> [S, B, E], which adds two features: the log term frequency and the relative
    position (after Nallapati et al. 2016, section 2.2).
    """
    return EMBEDDING(weights, packed_ids, dtype, lengths)
