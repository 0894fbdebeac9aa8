"""The pointer-generator log-likelihood on torch operators, without an fp32 copy of the vocabulary logits."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from winsum.modeling.ops.vocab_ops import scatter_add_columns_, view_as_integers
from winsum.modeling.runtime.precision import upcast_to_fp32

MIN_COPY_PROBABILITY = 1e-30


def compute_token_log_probs(
    vocab_logits: Tensor, gate_logits: Tensor, pointer_logits: Tensor, source_token_ids: Tensor, token_ids: Tensor
) -> tuple[Tensor, Tensor]:
    if torch.compiler.is_exporting():
        log_probs = vocab_logits.log_softmax(-1)
        vocab_log_probs = log_probs.gather(1, token_ids[:, None])[:, 0]
        mean_log_probs = log_probs.mean(-1)
    else:
        vocab_log_probs, mean_log_probs = _GatherLogSoftmax.apply(vocab_logits, token_ids)
    return mix_with_pointer(vocab_log_probs, gate_logits, pointer_logits, source_token_ids, token_ids), mean_log_probs


def compute_token_probabilities(
    vocab_logits: Tensor, gate_logits: Tensor, pointer_logits: Tensor, source_token_ids: Tensor
) -> Tensor:
    # fp16 would underflow, and on a GPU a 16-bit sum would expose the order of the atomic additions.
    needs_fp32 = vocab_logits.is_cuda or vocab_logits.dtype == torch.float16
    vocab_probs = vocab_logits.softmax(-1, dtype=torch.float32 if needs_fp32 else None)
    if pointer_logits.shape[1] == 0:
        return vocab_probs
    gate = gate_logits[:, None]
    copy_probs = pointer_logits.softmax(-1) * torch.sigmoid(-gate)
    vocab_probs.mul_(torch.sigmoid(gate).to(vocab_probs.dtype))
    return scatter_add_columns_(vocab_probs, source_token_ids, copy_probs)


def compute_bag_of_words_log_probs(
    vocab_logits: Tensor, log_prior: Tensor, token_ids: Tensor, rows: Tensor | None
) -> Tensor:
    row_count, vocab_size = vocab_logits.shape
    if rows is None:
        rows = torch.arange(len(token_ids), device=token_ids.device) % row_count
    log_probs = (upcast_to_fp32(vocab_logits) + log_prior.detach()).log_softmax(-1)
    return log_probs.flatten().index_select(0, rows * vocab_size + token_ids)


def mix_with_pointer(
    vocab_log_probs: Tensor, gate_logits: Tensor, pointer_logits: Tensor, source_token_ids: Tensor, token_ids: Tensor
) -> Tensor:
    """log P(`token_ids`) [M], from their log-probabilities under the vocabulary softmax."""
    if pointer_logits.shape[1] == 0:
        return vocab_log_probs
    copy_probs = (pointer_logits.softmax(-1) * (source_token_ids == token_ids[:, None])).sum(-1)
    copy_log_probs = torch.where(
        copy_probs > MIN_COPY_PROBABILITY, copy_probs.clamp(min=MIN_COPY_PROBABILITY).log(), -torch.inf
    )
    return torch.logaddexp(
        vocab_log_probs + functional.logsigmoid(gate_logits), copy_log_probs + functional.logsigmoid(-gate_logits)
    )


class _GatherLogSoftmax(torch.autograd.Function):
    """`log_softmax(logits)` at `token_ids`, and its mean over the vocabulary."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        probabilities = logits.softmax(-1)
        # The maximum probability is at least 1/V, so its logarithm is accurate in any dtype.
        max_probability = view_as_integers(probabilities).amax(-1).view(probabilities.dtype)
        log_normalizer = upcast_to_fp32(logits.amax(-1)) - upcast_to_fp32(max_probability).log()
        ctx.save_for_backward(probabilities, token_ids)
        # On a CPU, `mean` upcasts a copy of the logits. `sum` does not, but it can overflow fp16.
        mean = logits.mean(-1) if logits.dtype == torch.float16 else upcast_to_fp32(logits.sum(-1)) / logits.shape[1]
        return logits.gather(1, token_ids[:, None])[:, 0] - log_normalizer, mean - log_normalizer

    @staticmethod
    def backward(ctx: Any, grad_token: Tensor, grad_mean: Tensor | None) -> tuple[Tensor, None]:
        probabilities, token_ids = ctx.saved_tensors
        dtype = probabilities.dtype
        grad_total = grad_token if grad_mean is None else grad_token + grad_mean
        grad_logits = probabilities.mul_(-grad_total[:, None].to(dtype))
        if grad_mean is not None:
            grad_logits.add_((grad_mean / grad_logits.shape[1])[:, None].to(dtype))
        return scatter_add_columns_(grad_logits, token_ids[:, None], grad_token[:, None]), None
