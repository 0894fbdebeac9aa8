"""The workload of the start-up check of CUDA graphs: every kind of graph that a run captures, on random rows."""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from winsum.modeling.batch import pad_pairs
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.runtime.cuda_graphs import CudaGraphCache
from winsum.modeling.runtime.transfer import PackedArrays
from winsum.modeling.startup.isolated_check import generate_random_rows
from winsum.trainer.engine.engine import Engine
from winsum.trainer.engine.executor import LikelihoodObjective, MicroBatch
from winsum.trainer.settings import OptimizerSettings
from winsum.trainer.stages.reward import OverlapReward
from winsum.trainer.stages.sequence import PolicyGradientObjective

_MAX_SAMPLE_LENGTH = 3


@dataclass
class _SingleRank:
    """The part of `DistributedContext` that `Engine` uses. The check's subprocess must not join the process group."""

    device: torch.device

    def all_gather(self, item: Any) -> list[Any]:
        return [item]

    def all_reduce_sum_(self, tensor: Tensor) -> None:
        pass

    def broadcast_from_main_(self, tensors: list[Tensor]) -> None:
        pass


def run_graph_trial(
    loss: TrainingLoss, has_sequence_stage: bool, model: Seq2SeqModel, graph_cache: CudaGraphCache | None
) -> list[Tensor]:
    """Returns the metrics and the gradient of two steps on different batches of one shape, and the step count."""
    model = copy.deepcopy(model)
    engine = Engine(model, OptimizerSettings(), _SingleRank(model.device), graph_cache)  # type: ignore[arg-type]
    outputs = []
    for seed in range(2):
        sources = generate_random_rows(model, [30, 9, 17, 4], seed)
        targets = generate_random_rows(model, [3, 7, 1, 5], seed)
        micro_batch = MicroBatch(PackedArrays.from_arrays(pad_pairs(sources, targets, static_shapes=True)), seed)
        # A learning rate of 0 keeps the weights equal, so that rounding cannot move an argmax in the second step.
        metrics = engine.train_step([micro_batch], LikelihoodObjective(loss, static_shapes=True), 1 / 16, 0.0)
        outputs += [*metrics, torch.cat([state["exp_avg"].flatten() for state in engine.optimizer.state.values()])]
    if has_sequence_stage:  # rounding can change a sample, so only the count of finite steps is compared
        reward = OverlapReward(list(map(str, range(model.vocab_size))), np.ones(model.vocab_size, bool), model.device)
        objective = PolicyGradientObjective(engine.ema_model, reward, _MAX_SAMPLE_LENGTH, static_shapes=True)
        engine.train_step([micro_batch], objective, 1 / 16, 0.0)
    return [*outputs, engine.counters.update_count]
