"""Validation during training, and search tuning and confidence calibration after it. Rows are sharded over ranks."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from winsum.data_tools.corpus.prepared import Corpus
from winsum.modeling.batch import Batch, pad_source_tensors
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.ops.vocab_ops import topk_indices
from winsum.modeling.runtime.executor import map_on_workers
from winsum.modeling.runtime.shapes import batch_by_descending_length
from winsum.modeling.runtime.transfer import to_device
from winsum.modeling.serialization.weights import TorchBundle
from winsum.modeling.settings import SearchSettings
from winsum.modeling.summarizer import Summarizer
from winsum.modeling.text.token_ids import FORM_COUNT
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.evaluation.calibration import fit_calibration
from winsum.trainer.evaluation.error_rates import compute_error_rates
from winsum.trainer.evaluation.metrics import ROUGE_TYPES, compute_mean_metrics, compute_mean_word_count, compute_rouge

_MAX_BATCH_TOKENS = 1 << 14
_MAX_BATCH_SIZE = 128
_MEAN_VECTOR_ROWS = 256  # training texts averaged into the mean document vector

# The weights of the selection score, in ROUGE points.
_LOSS_WEIGHT = 2.0  # per nat of token loss
_LENGTH_WEIGHT = 2.0  # a mean length 10% from that of the references costs 0.2 points
_ERROR_RATE_WEIGHT = 5.0  # an error rate 0.04 above that of the references costs 0.2 points
_PENALIZED_ERROR_RATES = ("repeats", "commonest_opening", "invented_numbers")

_MIN_TUNING_ROWS = 200  # with fewer validation rows, differences between search settings are sampling noise
_MIN_TUNING_GAIN = 0.4  # in ROUGE points
_LOW_GUIDANCE = 1.0
_HIGH_GUIDANCE = 2.5  # degrades coherence, except with beam search and short summaries


def create_validation_search(bundle: TorchBundle, loss: float) -> SearchSettings:
    """Returns the greedy search settings for validations during training."""
    return dataclasses.replace(bundle.search_settings, beam_size=1, guidance=_estimate_guidance(loss, _LOW_GUIDANCE))


def _estimate_guidance(loss: float, max_guidance: float) -> float:
    """Scales guidance with the token `loss`: a high-loss model emits generic phrases, a low-loss one only degrades."""
    return round(float(np.clip(np.nan_to_num(0.9 * (loss - 1.5)), 0, max_guidance)), 1)


class ScoredPrediction(NamedTuple):
    summary: str
    mean_log_prob: float | None
    rouge: np.ndarray  # [rouge_types], in percent


class _TeacherForcingMetrics(NamedTuple):
    """Means over target tokens. The window's center is measured as a fraction of the source length."""

    loss: float
    accuracy: float
    window_mean: float
    window_spread: float  # standard deviation


class Validator:
    """`validate_model` and `finalize_bundle` are collective: every rank calls them."""

    def __init__(self, corpus: Corpus, max_rows: int, distributed: DistributedContext) -> None:
        self.distributed = distributed
        self.rows = corpus.read_held_out_rows("validation", max_rows)
        self.texts = [text for text, _ in self.rows]
        self.references = [references for _, references in self.rows]
        self.first_references = [references[0] for references in self.references]
        self.sources = corpus.tokenizer.encode_cleaned(self.texts, corpus.max_source_length).get_rows()
        targets = corpus.tokenizer.encode_cleaned(self.first_references, corpus.max_summary_length)
        self.targets = targets.mark_unfinished_rows().get_rows()
        stride = math.ceil(len(corpus.sources) / _MEAN_VECTOR_ROWS)
        self._training_sources = corpus.sources.get_rows(range(0, len(corpus.sources), stride))
        self.reference_metrics = compute_error_rates(self.first_references, self.texts, corpus.lexicon) | {
            "words": compute_mean_word_count(self.first_references)
        }

    def validate_model(
        self, bundle: TorchBundle, scheduled_sampling_prob: float
    ) -> tuple[dict[str, float], list[ScoredPrediction]]:
        """Updates the model's mean document vector, and returns the validation metrics and predictions.

        Loss and accuracy use teacher forcing, or a free-running decoder if `scheduled_sampling_prob` is 1.
        """
        self._update_mean_document_vector(bundle.model)
        token_metrics = self._compute_token_metrics(bundle.model, free_running=scheduled_sampling_prob == 1)
        search = create_validation_search(bundle, token_metrics.loss)
        predictions = self._generate_predictions(Summarizer(bundle), search, ROUGE_TYPES)
        return {
            "loss": token_metrics.loss,
            "accuracy": token_metrics.accuracy,
            "window_mean": token_metrics.window_mean,
            "window_spread": token_metrics.window_spread,
            **self._compute_summary_metrics(predictions, bundle),
        }, predictions

    def compute_selection_score(self, metrics: dict[str, float]) -> float:
        """Ranks checkpoints. Includes the loss, because ROUGE is noisy on few rows and insensitive to grammar."""
        return self._compute_penalized_rouge(metrics) - _LOSS_WEIGHT * metrics["loss"]

    def finalize_bundle(self, bundle: TorchBundle, tune_search: bool) -> TorchBundle:
        """Returns `bundle` with search settings selected by coordinate search, and with calibrated confidence."""
        loss = self._compute_token_metrics(bundle.model, free_running=False).loss
        max_guidance = _LOW_GUIDANCE if bundle.lexicon.has_sentence_summaries else _HIGH_GUIDANCE
        summarizer = Summarizer(bundle)
        best_search = dataclasses.replace(bundle.search_settings, guidance=_estimate_guidance(loss, max_guidance))
        best_predictions = self._generate_predictions(summarizer, best_search, ROUGE_TYPES[:2])
        for overrides in self._list_search_candidates(best_search, tune_search):
            if (search := dataclasses.replace(best_search, **overrides)) == best_search:
                continue
            predictions = self._generate_predictions(summarizer, search, ROUGE_TYPES[:2])
            required_score = self._compute_search_score(best_predictions, bundle) + _MIN_TUNING_GAIN
            if self._compute_search_score(predictions, bundle) > required_score:
                best_search = search
                best_predictions = predictions
        scored = [prediction for prediction in best_predictions if prediction.mean_log_prob is not None]
        calibration = fit_calibration(
            [prediction.mean_log_prob or 0.0 for prediction in scored], [prediction.rouge[0] for prediction in scored]
        )
        return dataclasses.replace(bundle, search_settings=best_search, calibration=calibration)

    def count_finalization_rows(self, tune_search: bool) -> int:
        """Returns the maximum number of texts that `finalize_bundle` summarizes."""
        return len(self.rows) * (1 + len(self._list_search_candidates(SearchSettings(), tune_search)))

    def _list_search_candidates(self, search: SearchSettings, tune_search: bool) -> list[dict[str, Any]]:
        if not tune_search or len(self.rows) < _MIN_TUNING_ROWS:
            return []
        return [
            {"guidance": _LOW_GUIDANCE},
            {"length_penalty": search.length_penalty + 0.5},
            {"no_repeat": search.no_repeat and search.no_repeat + 2},
        ]

    def _compute_penalized_rouge(self, metrics: dict[str, float]) -> float:
        """Returns the mean of ROUGE-1 and ROUGE-2, minus penalties for excess error rates and for length mismatch."""
        reference_metrics = self.reference_metrics
        excess_rate = sum(max(0.0, metrics[name] - reference_metrics[name]) for name in _PENALIZED_ERROR_RATES)
        length_mismatch = abs(math.log((metrics["words"] + 1) / (reference_metrics["words"] + 1)))
        mean_rouge = (metrics["rouge1"] + metrics["rouge2"]) / 2
        return mean_rouge - _ERROR_RATE_WEIGHT * excess_rate - _LENGTH_WEIGHT * length_mismatch

    def _compute_search_score(self, predictions: list[ScoredPrediction], bundle: TorchBundle) -> float:
        """Ranks search settings for one model. The mean log-probability is a proxy for fluency."""
        log_probs = [prediction.mean_log_prob for prediction in predictions if prediction.mean_log_prob is not None]
        penalized_rouge = self._compute_penalized_rouge(self._compute_summary_metrics(predictions, bundle))
        return penalized_rouge + float(np.mean(log_probs or [0]))

    def _generate_predictions(
        self, summarizer: Summarizer, search: SearchSettings, rouge_types: Sequence[str]
    ) -> list[ScoredPrediction]:
        def predict_shard(indices: Sequence[int]) -> list[ScoredPrediction]:
            outputs = summarizer.generate_outputs([self.texts[index] for index in indices], search)
            references = [self.references[index] for index in indices]
            row_scores = compute_rouge([output.summary for output in outputs], references, rouge_types)
            return [
                ScoredPrediction(output.summary, output.mean_log_prob, rouge)
                for output, rouge in zip(outputs, row_scores, strict=True)
            ]

        return self.distributed.map_sharded(predict_shard, range(len(self.rows)))

    def _compute_summary_metrics(self, predictions: list[ScoredPrediction], bundle: TorchBundle) -> dict[str, float]:
        summaries = [prediction.summary for prediction in predictions]
        row_scores = np.array([prediction.rouge for prediction in predictions])
        return compute_mean_metrics(summaries, row_scores) | compute_error_rates(summaries, self.texts, bundle.lexicon)

    def _update_mean_document_vector(self, model: Seq2SeqModel) -> None:
        """Stores the mean document vector of a sample of training texts; guidance extrapolates away from it."""
        if not model.document_encoder:
            return
        sources = self._training_sources

        @torch.no_grad()
        def encode_documents(indices: list[int]) -> torch.Tensor:
            tensors = pad_source_tensors([sources[index] for index in indices])
            return model.encode(*(to_device(tensor, model.device) for tensor in tensors)).document_vector

        document_vectors = map_on_workers(encode_documents, _create_batches(sources, range(len(sources))), model.device)
        model.document_encoder.mean_vector.copy_(torch.cat(document_vectors).float().mean(0))

    def _compute_token_metrics(self, model: Seq2SeqModel, free_running: bool) -> _TeacherForcingMetrics:
        @torch.no_grad()
        def sum_batch_metrics(indices: list[int]) -> torch.Tensor:
            """Returns [5]: sums over tokens of 1, the loss, correctness, the window center and its square."""
            sources = [self.sources[index] for index in indices]
            batch = Batch.from_rows(sources, [self.targets[index] for index in indices]).to(model.device)
            output = model.teacher_force(batch, float(free_running), return_alignments=True)
            token_log_probs, form_log_probs, _ = output.generator.compute_log_probs(
                output.logits, output.source_token_ids, batch.target_ids
            )
            probabilities = output.generator.compute_probabilities(output.logits, output.source_token_ids)
            is_correct = topk_indices(probabilities, 1)[:, 0] == batch.target_ids // FORM_COUNT
            centers = batch.select_scored(torch.cat([alignment.center for alignment in output.alignments]))
            relative_centers = centers / batch.repeat_for_scored(batch.source_lengths)
            losses = -(token_log_probs + form_log_probs)
            token_values = torch.stack([batch.loss_weights, losses, is_correct, relative_centers, relative_centers**2])
            return token_values @ batch.loss_weights

        batches = _create_batches(self.sources, self.distributed.get_shard(range(len(self.rows))))
        batch_sums = map_on_workers(sum_batch_metrics, batches, model.device)
        local_sums = sum(batch_sums, torch.zeros(5, dtype=torch.float64, device=model.device)).cpu().numpy()
        token_count, *sums = np.sum(self.distributed.all_gather(local_sums), axis=0).tolist()
        loss, accuracy, center_mean, center_mean_square = (total / token_count for total in sums)
        return _TeacherForcingMetrics(loss, accuracy, center_mean, max(0.0, center_mean_square - center_mean**2) ** 0.5)


def _create_batches(sources: Sequence[np.ndarray], indices: Sequence[int]) -> list[list[int]]:
    return batch_by_descending_length(
        sources, indices, lambda max_length: min(_MAX_BATCH_TOKENS // max_length, _MAX_BATCH_SIZE)
    )
