"""The base class of the stages: maps a step to this rank's micro-batches of the global batch."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from winsum.data_tools.batching.counter_rng import CounterRng
from winsum.data_tools.batching.prefetch import ProcessPrefetcher, ThreadPrefetcher
from winsum.data_tools.batching.sampler import BucketBatchSampler
from winsum.data_tools.corpus.prepared import Corpus
from winsum.modeling.batch import pad_pairs
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.runtime.transfer import PackedArrays
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.engine.executor import LikelihoodObjective, MicroBatch, Objective
from winsum.trainer.settings import RunSettings
from winsum.trainer.tracking.meter import BatchStatistics

_GOLD_PAIR_WEIGHT = 2.0  # relative to a pseudo-labelled pair
_MAX_CPU_MICRO_BATCH_POSITIONS = 1 << 14  # padded source tokens; larger micro-batches exceed the CPU cache
_MIN_EXAMPLES_FOR_CONCURRENCY = 16


class TrainingPairs(NamedTuple):
    """The arguments of `pad_pairs`. Sources and targets are rows of packed IDs."""

    sources: list[np.ndarray]
    targets: list[np.ndarray]
    weights: np.ndarray  # [examples]
    length_condition: np.ndarray | None = None  # [examples, 2]
    vocab_sample: tuple[np.ndarray, np.ndarray] | None = None


class StepData(NamedTuple):
    """This rank's shard of one step's global batch."""

    micro_batches: list[MicroBatch]
    statistics: BatchStatistics


class Stage(ABC):
    metric_names: tuple[str, ...] = ()  # of the objective's metrics after the NLL; each is a sum over examples
    uses_dropout = False

    def __init__(
        self,
        corpus: Corpus,
        sampler: BucketBatchSampler,
        settings: RunSettings,
        distributed: DistributedContext,
        static_shapes: bool = False,
        concurrency: int = 1,
        process_count: int = 0,
    ) -> None:
        """`static_shapes` pads batches for CUDA graphs. The executor takes `concurrency` micro-batches at a time.

        Batches are prepared in `process_count` worker processes, or on a thread if it is 0.
        """
        self.corpus = corpus
        self.sampler = sampler
        self.settings = settings
        self.distributed = distributed
        self.static_shapes = static_shapes
        self.objective: Objective = LikelihoodObjective(TrainingLoss(), static_shapes)
        self.prefetcher = (
            ProcessPrefetcher(self.prepare_step, process_count)
            if process_count
            else ThreadPrefetcher(self.prepare_step)
        )
        self._concurrency = concurrency
        gold_fraction = corpus.gold_pair_count / len(corpus.sources)
        # Normalizes the mean pair weight to 1.
        self._pseudo_label_weight = 1 / (_GOLD_PAIR_WEIGHT * gold_fraction + 1 - gold_fraction)

    @property
    def min_step_count(self) -> int:
        """The minimum width of the padded targets."""
        return 1

    def start_stage(self, model: Seq2SeqModel, best_weights: dict[str, Tensor]) -> None:
        """Called before this process's first step of the stage, with the `best_weights` of the earlier stages."""
        model.train(self.uses_dropout)

    @abstractmethod
    def create_pairs(self, example_indices: np.ndarray, rng: CounterRng, padded_width: int) -> TrainingPairs:
        """Returns the pairs of one micro-batch. `padded_width` is the maximum source length of the global batch."""

    def read_corpus_pairs(self, example_indices: np.ndarray) -> TrainingPairs:
        is_gold = example_indices < self.corpus.gold_pair_count
        return TrainingPairs(
            self.corpus.sources.get_rows(example_indices),
            self.corpus.summaries.get_rows(example_indices),
            np.where(is_gold, _GOLD_PAIR_WEIGHT, 1) * self._pseudo_label_weight,
        )

    def count_micro_batches(self, example_count: int, padded_width: int) -> int:
        """Returns the number of micro-batches per rank for a global batch of `example_count` examples."""
        accumulation = self.settings.hardware.accumulation
        if self.distributed.device.type != "cpu":
            return accumulation
        local_count = example_count / self.distributed.world_size
        concurrency = self._concurrency if local_count >= _MIN_EXAMPLES_FOR_CONCURRENCY else 1
        min_accumulation = int(np.ceil(local_count * padded_width / (concurrency * _MAX_CPU_MICRO_BATCH_POSITIONS)))
        return concurrency * max(accumulation, min_accumulation)

    def create_micro_batch(self, pairs: TrainingPairs, seed: int) -> MicroBatch:
        padded_pairs = pad_pairs(
            **pairs._asdict(), static_shapes=self.static_shapes, min_step_count=self.min_step_count
        )
        return MicroBatch(PackedArrays.from_arrays(padded_pairs), seed)

    def prepare_step(self, step: int) -> StepData:
        """Reads only this rank's examples. All randomness is a function of the seed and `step`."""
        seed = self.settings.schedule.seed
        global_indices = self.sampler[step]
        padded_width = self.sampler.get_padded_width(global_indices)
        slice_count = self.distributed.world_size * self.count_micro_batches(len(global_indices), padded_width)
        micro_batches: list[MicroBatch] = []
        example_count = source_token_count = target_token_count = position_count = 0
        for slice_index in self.distributed.get_shard(range(slice_count)):
            # An empty slice gets one example with weight 0, since its rank must still join the all-reduce.
            is_empty = slice_index >= len(global_indices)
            example_indices = global_indices[:1] if is_empty else global_indices[slice_index::slice_count]
            pairs = self.create_pairs(example_indices, CounterRng(seed, step, example_indices), padded_width)
            if is_empty:
                pairs = pairs._replace(weights=np.zeros(1))
            else:
                source_lengths = list(map(len, pairs.sources))
                example_count += len(example_indices)
                source_token_count += sum(source_lengths)
                target_token_count += sum(map(len, pairs.targets)) + len(example_indices)  # including END_ID
                position_count += len(example_indices) * max(source_lengths)
            slice_seed = int(np.random.SeedSequence([seed, step, slice_index]).generate_state(1)[0])
            micro_batches.append(self.create_micro_batch(pairs, slice_seed))
        padding_fraction = 1 - source_token_count / position_count if example_count else 0.0
        statistics = BatchStatistics(example_count, source_token_count, target_token_count, padding_fraction)
        return StepData(micro_batches, statistics)
