"""The embedding as one Triton kernel. The token gradient is a sorted, deterministic segment sum."""

from typing import Any

import torch
import triton
from torch import Tensor

from winsum.modeling.ops import triton_common
from winsum.modeling.ops.embedding import EmbeddingWeights
from winsum.modeling.ops.embedding.kernels import COEFFICIENT_COUNT, embedding_forward_kernel
from winsum.modeling.ops.lookup import MIN_DETERMINISTIC_ROW_COUNT
from winsum.modeling.text.casing import CASE_COUNT

_CONFIG = {"BLOCK_TOKENS": 16, "BLOCK_E": 128, "BLOCK_S": 128}


def find_unsupported_reason(weights: EmbeddingWeights, *_: object) -> str | None:
    return triton_common.find_unsupported_tensor_reason(weights.token_weight)


def embed_tokens(
    weights: EmbeddingWeights, packed_ids: Tensor, dtype: torch.dtype, lengths: Tensor | None = None
) -> Tensor:
    rows = packed_ids[None] if lengths is None else packed_ids
    embedded = _Embedding.apply(*weights[:4], rows.contiguous(), lengths, dtype)
    return embedded.squeeze(1) if lengths is None else embedded


class _Embedding(torch.autograd.Function):
    """`packed_ids` [B, S] -> [S, B, E]."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *weights, packed_ids, lengths, dtype = arguments
        batch_size, width = packed_ids.shape
        ctx.vocab_size, size = weights[0].shape
        output = packed_ids.new_empty(width, batch_size, size, dtype=dtype)
        coefficients = output.new_empty(width * batch_size, COEFFICIENT_COUNT.value)
        token_ids = packed_ids.new_empty(width * batch_size, dtype=torch.int32)
        embedding_forward_kernel[triton.cdiv(width, _CONFIG["BLOCK_TOKENS"]), batch_size](
            *weights,
            packed_ids,
            lengths,
            output,
            coefficients,
            token_ids,
            width,
            batch_size,
            size**0.5,
            size,
            **_CONFIG,
        )
        ctx.save_for_backward(coefficients, token_ids)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        coefficients, token_ids = ctx.saved_tensors
        grad_output = grad_output.flatten(0, 1)
        grad_token_weight = None
        if ctx.needs_input_grad[0]:
            row_count = max(ctx.vocab_size, MIN_DETERMINISTIC_ROW_COUNT)
            segment_sums = torch.ops.aten.embedding_dense_backward(grad_output, token_ids, row_count, -1, False)
            grad_token_weight = segment_sums[: ctx.vocab_size].float().mul_(grad_output.shape[1] ** 0.5)
        grad_case, grad_no_space, grad_features, _ = (
            (coefficients.T @ grad_output).float().split([CASE_COUNT + 1, 1, 2, 1])
        )
        return grad_token_weight, grad_case, grad_no_space, grad_features, None, None, None
