"""The document vector (`--gist`). It conditions every decoder step on text that lies outside the attention window."""

import torch
from torch import Tensor, nn

from winsum.modeling.layers.initialization import create_weight
from winsum.modeling.ops.dropout import apply_dropout
from winsum.modeling.ops.linear import apply_linear
from winsum.modeling.ops.loss import compute_bag_of_words_log_probs
from winsum.modeling.ops.pooling import max_pool_states
from winsum.modeling.settings import ModelSettings

_CONDITIONING_INIT_SCALE = 0.3
_DROPOUT_FACTOR = 2 / 3  # multiplies `settings.dropout`


class DocumentEncoder(nn.Module):
    def __init__(self, settings: ModelSettings, vocab_size: int, conditioning_size: int) -> None:
        super().__init__()
        self.dropout = _DROPOUT_FACTOR * settings.dropout
        self.weight = create_weight(settings.embedding_size, 2 * settings.hidden_size)
        self.bias = nn.Parameter(torch.zeros(settings.embedding_size))
        conditioning_weight = create_weight(conditioning_size, settings.embedding_size)
        self.conditioning_weight = nn.Parameter(conditioning_weight.data * _CONDITIONING_INIT_SCALE)
        # Statistics of the training data: the summaries' unigram distribution and the mean document vector.
        self.log_prior = nn.Parameter(torch.zeros(vocab_size).log_softmax(0), requires_grad=False)
        self.mean_vector = nn.Parameter(torch.zeros(settings.embedding_size), requires_grad=False)

    def forward(self, states: Tensor, lengths: Tensor) -> Tensor:
        """[S, B, D] -> g = tanh(W_g max_s m_s + b) [B, E]."""
        pooled = apply_dropout(max_pool_states(states, lengths), self.dropout, self.training)
        return torch.tanh(apply_linear(pooled, self.weight) + self.bias.to(states.dtype))

    def apply_guidance(self, document_vector: Tensor, guidance: Tensor) -> Tensor:
        """Extrapolates `document_vector` [B, E] away from `mean_vector`, which favors text-specific summaries.

        As in classifier-free guidance (Ho and Salimans 2022), but without a second decoder pass.
        """
        return (document_vector + guidance * (document_vector - self.mean_vector)).to(document_vector.dtype)

    def compute_bag_of_words_log_probs(
        self, document_vector: Tensor, token_weight: Tensor, token_ids: Tensor, rows: Tensor | None
    ) -> Tensor:
        """[M] log P(`token_ids` | text), for a token at any position of the summary (after Ma et al. 2018)."""
        return compute_bag_of_words_log_probs(
            apply_linear(document_vector, token_weight), self.log_prior, token_ids, rows
        )
