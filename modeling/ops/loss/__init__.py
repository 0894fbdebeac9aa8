"""The pointer-generator distribution (See et al. 2017, eq. 8-9) and the bag-of-words loss.

P mixes softmax(`vocab_logits` [M, V]), with weight sigmoid(`gate_logits` [M]), and softmax(`pointer_logits` [M, S])
over `source_token_ids` [M, S]. Pointer logits of shape [M, 0] disable copying.
"""

from torch import Tensor

from winsum.modeling.ops.dispatch import Operator

TOKEN_LOSS = Operator(__name__, "compute_token_log_probs")
TOKEN_PROBABILITIES = Operator(__name__, "compute_token_probabilities")
BAG_OF_WORDS_LOSS = Operator(__name__, "compute_bag_of_words_log_probs")


def compute_token_log_probs(
    vocab_logits: Tensor, gate_logits: Tensor, pointer_logits: Tensor, source_token_ids: Tensor, token_ids: Tensor
) -> tuple[Tensor, Tensor]:
    """log P(`token_ids`) [M], and the mean vocabulary log-probability [M] for label smoothing, in at least fp32."""
    return TOKEN_LOSS(vocab_logits, gate_logits, pointer_logits, source_token_ids, token_ids)


def compute_token_probabilities(
    vocab_logits: Tensor, gate_logits: Tensor, pointer_logits: Tensor, source_token_ids: Tensor
) -> Tensor:
    """P [M, V], for decoding. Not differentiable."""
    return TOKEN_PROBABILITIES(vocab_logits, gate_logits, pointer_logits, source_token_ids)


def compute_bag_of_words_log_probs(
    vocab_logits: Tensor, log_prior: Tensor, token_ids: Tensor, rows: Tensor | None
) -> Tensor:
    """log_softmax(`vocab_logits` [R, V] + `log_prior` [V]) at `rows` [M] and `token_ids` [M].

    If `rows` is None, `token_ids` is a flattened [T, R]. `log_prior` is a constant.
    """
    return BAG_OF_WORDS_LOSS(vocab_logits, log_prior, token_ids, rows)
