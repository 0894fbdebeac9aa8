"""The losses, from the full distributions."""

import torch
from torch import Tensor


def compute_token_probabilities(
    vocab_logits: Tensor, gate_logits: Tensor, pointer_logits: Tensor, source_token_ids: Tensor
) -> Tensor:
    if not pointer_logits.shape[1]:
        return vocab_logits.softmax(-1)
    gate = gate_logits.sigmoid()[:, None]
    return (gate * vocab_logits.softmax(-1)).scatter_add(1, source_token_ids, (1 - gate) * pointer_logits.softmax(-1))


def compute_token_log_probs(
    vocab_logits: Tensor, gate_logits: Tensor, pointer_logits: Tensor, source_token_ids: Tensor, token_ids: Tensor
) -> tuple[Tensor, Tensor]:
    probabilities = compute_token_probabilities(vocab_logits, gate_logits, pointer_logits, source_token_ids)
    return probabilities.gather(1, token_ids[:, None])[:, 0].log(), vocab_logits.log_softmax(-1).mean(-1)


def compute_bag_of_words_log_probs(
    vocab_logits: Tensor, log_prior: Tensor, token_ids: Tensor, rows: Tensor | None
) -> Tensor:
    rows = torch.arange(len(token_ids)) % len(vocab_logits) if rows is None else rows
    return (vocab_logits + log_prior.detach()).log_softmax(-1)[rows, token_ids]
