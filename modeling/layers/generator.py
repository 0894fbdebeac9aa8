"""The pointer-generator (See et al. 2017, eq. 8-9): the next token, generated or copied, then its case and spacing."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from winsum.modeling.batch import unpack_token_ids
from winsum.modeling.layers.initialization import create_weight
from winsum.modeling.ops.dropout import apply_dropout
from winsum.modeling.ops.linear import prepare_linear
from winsum.modeling.ops.lookup import lookup_rows
from winsum.modeling.ops.loss import compute_token_log_probs, compute_token_probabilities
from winsum.modeling.settings import ModelSettings
from winsum.modeling.text.casing import CASE_COUNT
from winsum.modeling.text.token_ids import FORM_COUNT, NO_SPACE_OFFSET

_TOKEN_FORM_BIAS_SCALE = 8  # raises the effective learning rate of entries that get a gradient in few steps
_INITIAL_NO_SPACE_LOGIT = -2.0


class GeneratorWeights(nn.Module):
    def __init__(self, settings: ModelSettings, vocab_size: int) -> None:
        super().__init__()
        self.settings = settings
        feature_size = 4 * settings.hidden_size
        attentional_size = settings.embedding_size if settings.tie_embeddings else 2 * settings.hidden_size
        self.output_sizes = [attentional_size, CASE_COUNT, 1, 1]  # attentional state, case, copy gate, no-space
        # W_c, the case logits and the copy gate all multiply [h_t; c_t], so they are one matrix.
        self.weight = create_weight(attentional_size + CASE_COUNT + 1, feature_size)
        self.bias = nn.Parameter(torch.zeros(attentional_size + CASE_COUNT + 1))
        self.vocab_weight = None if settings.tie_embeddings else create_weight(vocab_size, attentional_size)
        self.vocab_bias = nn.Parameter(torch.zeros(vocab_size))
        self.token_case_bias = nn.Parameter(torch.zeros(vocab_size, CASE_COUNT))
        self.no_space_weight = create_weight(1, feature_size)
        self.no_space_bias = nn.Parameter(torch.full((1,), _INITIAL_NO_SPACE_LOGIT))
        self.token_no_space_bias = nn.Parameter(torch.zeros(vocab_size, 1))


class OutputLogits(NamedTuple):
    vocab: Tensor  # [n, V]
    form: Tensor  # [n, 4] three letter cases and no-space, before the chosen token's bias is added
    gate: Tensor  # [n] generate rather than copy
    pointer: Tensor  # [n, S]


class PointerGenerator:
    """The output layer, with its weights cast once."""

    def __init__(self, weights: GeneratorWeights, token_weight: Tensor, dtype: torch.dtype, int8: bool = False) -> None:
        self.weights = weights
        prepack = not torch.is_grad_enabled()
        self.project_features = prepare_linear(
            torch.cat([weights.weight, weights.no_space_weight]),
            torch.cat([weights.bias, weights.no_space_bias]),
            dtype,
            prepack,
            int8,
        )
        token_form_bias = torch.cat([weights.token_case_bias, weights.token_no_space_bias], 1)
        self.token_form_bias = _TOKEN_FORM_BIAS_SCALE * token_form_bias
        vocab_weight = token_weight if weights.vocab_weight is None else weights.vocab_weight
        self.project_to_vocab = self._prepare_vocab_projection(vocab_weight, weights.vocab_bias, dtype, prepack, int8)

    def __call__(self, features: Tensor, pointer_logits: Tensor, output_bias: Tensor) -> OutputLogits:
        """`features` [n, 2D] are [h_t; c_t]. `output_bias` holds each row's conditioning bias."""
        weights = self.weights
        features = apply_dropout(features, weights.settings.dropout, weights.training)
        outputs = self.project_features(features) + output_bias
        attentional, case, gate, no_space = outputs.split(weights.output_sizes, 1)
        vocab_logits = self.project_to_vocab(torch.tanh(attentional).to(features.dtype))
        return OutputLogits(vocab_logits, torch.cat([case, no_space], 1), gate.squeeze(1), pointer_logits)

    def pack_with_best_form(self, form_logits: Tensor, token_ids: Tensor) -> Tensor:
        """The packed ids [n] of `token_ids` [n] in their most probable case and spacing."""
        form_logits = form_logits + self.token_form_bias.index_select(0, token_ids)
        case = form_logits[:, :CASE_COUNT].argmax(-1)
        return token_ids * FORM_COUNT + case + NO_SPACE_OFFSET * (form_logits[:, CASE_COUNT] > 0)

    def compute_probabilities(self, logits: OutputLogits, source_token_ids: Tensor) -> Tensor:
        """P(token) [n, V], given `source_token_ids` [n, S]."""
        return compute_token_probabilities(logits.vocab, logits.gate, logits.pointer, source_token_ids)

    def compute_log_probs(
        self, logits: OutputLogits, source_token_ids: Tensor, target_ids: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """For packed `target_ids` [n]: log P(token), log P(form), and the mean log-probability for label smoothing."""
        token_ids = unpack_token_ids(target_ids)
        case_logits, no_space_logit = (logits.form + lookup_rows(self.token_form_bias, token_ids)).split(CASE_COUNT, 1)
        case_log_probs = case_logits.log_softmax(-1).gather(1, target_ids[:, None] % CASE_COUNT).squeeze(1)
        no_space_sign = torch.where(target_ids % FORM_COUNT >= NO_SPACE_OFFSET, 1, -1)
        form_log_probs = case_log_probs + functional.logsigmoid(no_space_logit.squeeze(1) * no_space_sign)
        token_log_probs, mean_log_probs = self._compute_token_log_probs(logits, source_token_ids, token_ids)
        return token_log_probs, form_log_probs, mean_log_probs

    def _prepare_vocab_projection(
        self, weight: Tensor, bias: Tensor, dtype: torch.dtype, prepack: bool, int8: bool
    ) -> Callable[[Tensor], Tensor]:
        return prepare_linear(weight, bias, dtype, prepack, int8)

    def _compute_token_log_probs(
        self, logits: OutputLogits, source_token_ids: Tensor, token_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        return compute_token_log_probs(logits.vocab, logits.gate, logits.pointer, source_token_ids, token_ids)
