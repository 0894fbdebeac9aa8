"""Sequence-level tuning by policy gradient (REINFORCE with a leave-one-out baseline) on a ROUGE-like reward.

N-gram overlap alone rewards ungrammatical sequences of frequent words, so the reward includes a KL penalty relative to
the main stage's best model (Jaques et al. 2017).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from winsum.data_tools.batching.counter_rng import CounterRng
from winsum.modeling.batch import Batch, PaddedPairs
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.layers.step_decoder import StepDecoder
from winsum.modeling.search.sampling import sample_summaries
from winsum.trainer.stages.reward import OverlapReward
from winsum.trainer.stages.stage import Stage, TrainingPairs

SAMPLES_PER_SOURCE = 6
_MAX_CPU_ATTENTION_SIZE = 1 << 22  # target tokens times source positions in one micro-batch
_MAX_GPU_ATTENTION_SIZE = 1 << 25
_MIN_SAMPLING_PROBABILITY = 0.005
_REFERENCE_LOSS_WEIGHT = 0.1  # of the reference's likelihood term, which preserves fluency
_KL_PENALTY_WEIGHT = 0.03  # reward per nat of log(p_model / p_reference_model)
_ADVANTAGE_SCALE = 10.0


@dataclass(frozen=True, eq=False)
class PolicyGradientObjective:
    """Samples, scores and weights summaries on the device, so that one CUDA graph holds the whole step."""

    reference_model: Seq2SeqModel
    compute_rewards: OverlapReward
    max_length: int
    static_shapes: bool

    def __call__(self, model: Seq2SeqModel, pairs: PaddedPairs[Tensor]) -> tuple[Tensor, Tensor]:
        """The metrics are the references' NLL and the sum of the sources' mean rewards."""
        step_count = pairs.target_ids.shape[1]
        with torch.no_grad():
            samples, log_probs = sample_summaries(
                StepDecoder(model),
                model.encode(pairs.source_ids, pairs.source_lengths),
                SAMPLES_PER_SOURCE,
                self.max_length,
                _MIN_SAMPLING_PROBABILITY,
                self.static_shapes,
            )
            log_ratios = log_probs - self._score_samples(
                pairs._replace(target_ids=samples, weights=torch.ones_like(log_probs))
            )
            samples = functional.pad(samples, (0, step_count - self.max_length)).view(
                -1, SAMPLES_PER_SOURCE, step_count
            )
            rewards = self.compute_rewards(pairs.target_ids, samples)
            returns = rewards - _KL_PENALTY_WEIGHT * log_ratios.view_as(rewards)
            advantages = (returns - returns.mean(1, keepdim=True)) * (_ADVANTAGE_SCALE / (SAMPLES_PER_SOURCE - 1))
            weights = functional.pad(advantages, (1, 0), value=_REFERENCE_LOSS_WEIGHT) * pairs.weights[:, None]
            target_ids = torch.cat([pairs.target_ids[:, None], samples], 1)
        weighted_pairs = pairs._replace(target_ids=target_ids.flatten(0, 1), weights=weights.flatten())
        objective, nll_sum = TrainingLoss()(model, Batch.from_pairs(weighted_pairs, self.static_shapes))
        return objective, torch.stack([nll_sum, (rewards.mean(1) * (pairs.weights != 0)).sum()])

    def _score_samples(self, pairs: PaddedPairs[Tensor]) -> Tensor:
        """[R] each target's log-probability under the reference model, excluding surface forms."""
        batch = Batch.from_pairs(pairs, self.static_shapes)
        output = self.reference_model.teacher_force(batch)
        token_log_probs, _, _ = output.generator.compute_log_probs(
            output.logits, output.source_token_ids, batch.target_ids
        )
        return batch.sum_by_target(token_log_probs)


class PolicyGradientStage(Stage):
    metric_names = ("reward",)

    @property
    def min_step_count(self) -> int:
        return self.corpus.max_summary_length + 1  # room for any sample, and one target width for all batches

    def start_stage(self, model: Seq2SeqModel, best_weights: dict[str, Tensor]) -> None:
        super().start_stage(model, best_weights)
        with torch.random.fork_rng([]):
            reference_model = Seq2SeqModel(model.settings, model.vocab_size, model.dtype).to(model.device).eval()
        reference_model.load_state_dict(best_weights or model.state_dict())
        tokenizer = self.corpus.tokenizer
        reward = OverlapReward(tokenizer.get_token_texts(), tokenizer.is_word_start, model.device)
        self.objective = PolicyGradientObjective(
            reference_model, reward, self.corpus.max_summary_length, self.static_shapes
        )

    def create_pairs(self, example_indices: np.ndarray, rng: CounterRng, padded_width: int) -> TrainingPairs:
        return self.read_corpus_pairs(example_indices)

    def count_micro_batches(self, example_count: int, padded_width: int) -> int:
        """Each source has SAMPLES_PER_SOURCE + 1 targets, so long sequences need more micro-batches to bound memory."""
        base_count = super().count_micro_batches(example_count, padded_width)
        attention_size = example_count * padded_width * self.corpus.max_summary_length * (SAMPLES_PER_SOURCE + 1)
        max_size = _MAX_CPU_ATTENTION_SIZE if self.distributed.device.type == "cpu" else _MAX_GPU_ATTENTION_SIZE
        capacity = base_count * self.distributed.world_size * max_size
        return base_count * min(SAMPLES_PER_SOURCE + 1, -(-attention_size // capacity))
