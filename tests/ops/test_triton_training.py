"""Training on the Triton backend, in the interpreter."""

import numpy as np
import pytest
import torch

from tests.support.factories import create_random_model, create_random_rows
from winsum.modeling.batch import pad_pairs
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.ops.dispatch import enable_triton
from winsum.modeling.runtime.transfer import PackedArrays
from winsum.modeling.startup.backend_check import OPERATOR_NAMES
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.engine.engine import Engine
from winsum.trainer.engine.executor import LikelihoodObjective, MicroBatch
from winsum.trainer.settings import OptimizerSettings


def train_copy_task(step_count):
    """Returns the NLL of each step. The target is the source's second token."""
    model = create_random_model(torch.float32, half_width=1, dropout=0.1)
    engine = Engine(model, OptimizerSettings(), DistributedContext())
    objective = LikelihoodObjective(TrainingLoss(label_smoothing=0.1), static_shapes=True)
    losses = []
    for step in range(step_count):
        sources = create_random_rows([4], seed=step % 5)
        micro_batch = MicroBatch(PackedArrays.from_arrays(pad_pairs(sources, [sources[0][1:2]])), seed=step)
        losses.append(engine.train_step([micro_batch], objective, 0.5, 0.01)[1].item())
    return losses


def test_loss_curve_follows_torch_backend_for_50_steps():
    expected = train_copy_task(50)
    with enable_triton(OPERATOR_NAMES):
        actual = train_copy_task(50)
    assert actual != expected
    assert actual == pytest.approx(expected, abs=1e-3)
    assert np.mean(actual[-5:]) < np.mean(actual[:5]) / 2
