"""The embedding that source and target share."""

import torch
from torch import Tensor, nn

from winsum.modeling.ops.embedding import EmbeddingWeights, embed_tokens
from winsum.modeling.text.casing import CASE_COUNT
from winsum.modeling.text.token_ids import FORM_COUNT, NO_SPACE_OFFSET


class Embedding(nn.Module):
    """The start token has its own case vector, which stays trainable when `token_weight` is frozen."""

    form_indicators: Tensor

    def __init__(self, vocab_size: int, size: int) -> None:
        super().__init__()
        self.token_weight = nn.Parameter(torch.randn(vocab_size, size) * size**-0.5)
        self.case_weight = nn.Parameter(torch.zeros(CASE_COUNT + 1, size))
        self.no_space_weight = nn.Parameter(torch.zeros(1, size))
        self.feature_weight = nn.Parameter(torch.zeros(2, size))
        forms = [(form % CASE_COUNT, form >= NO_SPACE_OFFSET) for form in range(FORM_COUNT)] + [(CASE_COUNT, False)]
        indicators = [[*(case == index for index in range(CASE_COUNT + 1)), no_space] for case, no_space in forms]
        self.register_buffer("form_indicators", torch.tensor(indicators, dtype=torch.float32), persistent=False)

    def collect_weights(self) -> EmbeddingWeights:
        return EmbeddingWeights(
            self.token_weight, self.case_weight, self.no_space_weight, self.feature_weight, self.form_indicators
        )

    def forward(self, packed_ids: Tensor, dtype: torch.dtype, lengths: Tensor | None = None) -> Tensor:
        """Target `packed_ids` [N] -> [N, E], or sources [B, S] with their `lengths` [B] -> [S, B, E]."""
        return embed_tokens(self.collect_weights(), packed_ids, dtype, lengths)
