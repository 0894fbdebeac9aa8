"""The training objective."""

from dataclasses import dataclass

import torch
from torch import Tensor

from winsum.modeling.batch import Batch, unpack_token_ids
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.text.token_ids import END_ID

BAG_OF_WORDS_WEIGHT = 0.3


@dataclass(frozen=True)
class TrainingLoss:
    """Cross-entropy plus the coverage and bag-of-words losses. Hashable, because it is part of a CUDA graph's key."""

    label_smoothing: float = 0.0
    scheduled_sampling_prob: float = 0.0

    def __call__(self, model: Seq2SeqModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """The objective and the negative log-likelihood, each summed over the batch's tokens."""
        output = model.teacher_force(batch, self.scheduled_sampling_prob)
        token_log_probs, form_log_probs, mean_log_probs = output.generator.compute_log_probs(
            output.logits, output.source_token_ids, batch.target_ids
        )
        nll = token_losses = -(token_log_probs + form_log_probs)
        if self.label_smoothing:
            token_losses = token_losses + self.label_smoothing * (token_log_probs - mean_log_probs)
        objective = (token_losses * batch.loss_weights).sum()
        if model.settings.coverage:  # See et al. 2017, eq. 12. It stays a penalty on a sample with a negative weight.
            coverage_losses = torch.minimum(output.logits.pointer.softmax(-1), output.coverage).sum(-1)
            objective = objective + model.settings.coverage * (coverage_losses * batch.loss_weights.abs()).sum()
        if model.document_encoder:
            token_ids = unpack_token_ids(batch.target_ids)
            log_probs = model.document_encoder.compute_bag_of_words_log_probs(
                output.document_vector, model.embedding.token_weight, token_ids, batch.scored_rows
            )
            weighted_log_probs = log_probs * (token_ids != END_ID) * batch.loss_weights * batch.metric_mask
            objective = objective - BAG_OF_WORDS_WEIGHT * weighted_log_probs.sum()
        return objective, (nll.detach() * batch.metric_mask).sum()
