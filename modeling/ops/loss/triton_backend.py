"""The output distribution and the losses on Triton kernels, which read the logits in their own dtype."""

from typing import Any

import torch
import triton
from torch import Tensor

from winsum.modeling.ops import triton_common
from winsum.modeling.ops.loss import kernels, torch_backend

_BLOCK_V = 1024
_BLOCK_S = 128


def find_unsupported_reason(vocab_logits: Tensor, *_: object) -> str | None:
    return triton_common.find_unsupported_tensor_reason(vocab_logits)


def compute_token_log_probs(
    vocab_logits: Tensor, gate_logits: Tensor, pointer_logits: Tensor, source_token_ids: Tensor, token_ids: Tensor
) -> tuple[Tensor, Tensor]:
    return _TokenLogProbs.apply(
        *_prepare_inputs(vocab_logits, pointer_logits, source_token_ids), token_ids.contiguous(), gate_logits
    )


def compute_token_probabilities(
    vocab_logits: Tensor, gate_logits: Tensor, pointer_logits: Tensor, source_token_ids: Tensor
) -> Tensor:
    probabilities = vocab_logits.new_empty(vocab_logits.shape, dtype=torch.float32)
    kernels.mixture_kernel[(len(vocab_logits),)](
        *_prepare_inputs(vocab_logits, pointer_logits, source_token_ids),
        gate_logits,
        probabilities,
        *_get_sizes(vocab_logits, gate_logits, source_token_ids),
    )
    return probabilities


def compute_bag_of_words_log_probs(
    vocab_logits: Tensor, log_prior: Tensor, token_ids: Tensor, rows: Tensor | None
) -> Tensor:
    if rows is not None:  # only CPU batches are ragged in training
        return torch_backend.compute_bag_of_words_log_probs(vocab_logits, log_prior, token_ids, rows)
    return _BagOfWordsLogProbs.apply(vocab_logits.contiguous(), log_prior, token_ids.contiguous())


def _prepare_inputs(
    vocab_logits: Tensor, pointer_logits: Tensor, source_token_ids: Tensor
) -> tuple[Tensor, Tensor | None, Tensor]:
    pointer = pointer_logits.contiguous() if pointer_logits.shape[1] else None
    return vocab_logits.contiguous(), pointer, source_token_ids.contiguous()


def _get_sizes(vocab_logits: Tensor, gate_logits: Tensor, source_token_ids: Tensor) -> tuple[int, ...]:
    return gate_logits.stride(0), source_token_ids.shape[1], vocab_logits.shape[1], _BLOCK_V, _BLOCK_S


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, pointer: Tensor | None, source_token_ids: Tensor, token_ids: Tensor, gate: Tensor
    ) -> tuple[Tensor, Tensor]:
        saved = logits.new_empty(len(logits), 4, dtype=torch.float32)
        log_probs = saved.new_empty(len(logits))
        mean_log_probs = torch.empty_like(log_probs)
        inputs = logits, pointer, source_token_ids, token_ids, saved, gate
        kernels.token_loss_forward_kernel[(len(logits),)](
            *inputs, log_probs, mean_log_probs, *_get_sizes(logits, gate, source_token_ids)
        )
        ctx.save_for_backward(*inputs)
        return log_probs, mean_log_probs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_log_probs: Tensor, grad_mean: Tensor) -> tuple[Tensor | None, ...]:
        logits, pointer, source_token_ids, _, _, gate = inputs = ctx.saved_tensors
        grad_logits = torch.empty_like(logits)
        grad_gate = None if pointer is None else gate.new_empty(len(gate))
        grad_pointer = None if pointer is None else torch.empty_like(pointer)
        kernels.token_loss_backward_kernel[(len(logits),)](
            *inputs,
            grad_log_probs.contiguous(),
            grad_mean.contiguous(),
            grad_logits,
            grad_gate,
            grad_pointer,
            *_get_sizes(logits, gate, source_token_ids),
        )
        return grad_logits, grad_pointer, None, None, grad_gate


class _BagOfWordsLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, log_prior: Tensor, token_ids: Tensor) -> Tensor:
        row_count, vocab_size = logits.shape
        log_normalizers = log_prior.new_empty(row_count)
        log_probs = log_prior.new_empty(len(token_ids))
        inputs = logits, log_prior, token_ids, log_normalizers
        ctx.sizes = len(token_ids) // row_count, row_count, vocab_size, _BLOCK_V
        kernels.bag_of_words_forward_kernel[(row_count,)](*inputs, log_probs, *ctx.sizes, BLOCK_T=32)
        ctx.save_for_backward(*inputs)
        return log_probs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_log_probs: Tensor) -> tuple[Tensor, None, None]:
        inputs = ctx.saved_tensors
        grad_logits = torch.empty_like(inputs[0])
        grid = len(grad_logits), triton.cdiv(grad_logits.shape[1], _BLOCK_V)
        kernels.bag_of_words_backward_kernel[grid](*inputs, grad_log_probs.contiguous(), grad_logits, *ctx.sizes)
        return grad_logits, None, None
