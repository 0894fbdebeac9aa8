"""Sampled softmax (Jean et al. 2015): training scores a sample of the vocabulary."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from winsum.modeling.batch import Batch, unpack_token_ids
from winsum.modeling.layers.generator import GeneratorWeights, OutputLogits, PointerGenerator
from winsum.modeling.ops.linear import prepare_linear
from winsum.modeling.ops.lookup import lookup_rows
from winsum.modeling.ops.loss.torch_backend import mix_with_pointer
from winsum.modeling.runtime.precision import upcast_to_fp32


class SampledGenerator(PointerGenerator):
    """Its vocabulary logits [M, 1 + C] are the target's, then those of `sampled_token_ids`. For the loss only."""

    def __init__(self, weights: GeneratorWeights, token_weight: Tensor, dtype: torch.dtype, batch: Batch) -> None:
        self._batch = batch
        super().__init__(weights, token_weight, dtype)

    def _prepare_vocab_projection(
        self, weight: Tensor, bias: Tensor, dtype: torch.dtype, prepack: bool, int8: bool
    ) -> Callable[[Tensor], Tensor]:
        token_ids = [unpack_token_ids(self._batch.target_ids), self._batch.sampled_token_ids]
        (target_weight, sampled_weight), (target_bias, sampled_bias) = (
            lookup_rows(table, torch.cat(token_ids)).split(list(map(len, token_ids))) for table in (weight, bias)
        )
        project_to_sample = prepare_linear(sampled_weight, sampled_bias, dtype, prepack, int8)

        def project_to_vocab(inputs: Tensor) -> Tensor:
            target_logits = (inputs * target_weight).sum(1) + target_bias
            return torch.cat([target_logits[:, None].to(inputs.dtype), project_to_sample(inputs)], 1)

        return project_to_vocab

    def _compute_token_log_probs(
        self, logits: OutputLogits, source_token_ids: Tensor, token_ids: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Both sums over the vocabulary are unbiased estimates. The normalizer includes the target's term exactly."""
        vocab_logits = upcast_to_fp32(logits.vocab)
        sample_weights = functional.pad(self._batch.sample_weights.to(vocab_logits.dtype), (1, 0), value=1)
        is_duplicate = functional.pad(self._batch.sampled_token_ids == token_ids[:, None], (1, 0))
        weighted_logits = (vocab_logits + sample_weights.log()).masked_fill(is_duplicate, -torch.inf)
        vocab_log_probs = weighted_logits.log_softmax(-1)[:, 0]
        mean_logit = vocab_logits[:, 1:] @ sample_weights[1:] / len(self.weights.vocab_bias)
        log_normalizer = vocab_logits[:, 0] - vocab_log_probs
        token_log_probs = mix_with_pointer(vocab_log_probs, logits.gate, logits.pointer, source_token_ids, token_ids)
        return token_log_probs, mean_logit - log_normalizer
