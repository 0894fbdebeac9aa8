import pytest
import torch

from tests.support.factories import create_random_model
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.engine.engine import Engine
from winsum.trainer.settings import OptimizerSettings


@pytest.mark.parametrize("decay", [0.0, 0.5, 0.99])
def test_ema_decays_by_average_decay_per_step(decay):
    engine = Engine(create_random_model(torch.float32), OptimizerSettings(average_decay=decay), DistributedContext())
    engine.model.generator.bias.data.fill_(0)
    engine.ema_model.generator.bias.fill_(1)
    for step in range(1001, 1009):
        engine.update_ema(step)
    assert engine.ema_model.generator.bias[0].item() == pytest.approx(decay**8)


@pytest.mark.parametrize(
    ("saved_dtype", "dtype", "expected_scale"),
    [(torch.float16, torch.float16, 64), (torch.float16, torch.float32, 1), (torch.float32, torch.float16, 4096)],
)
def test_loss_scale_is_restored_only_from_fp16_to_fp16(saved_dtype, dtype, expected_scale):
    saved_engine, engine = (
        Engine(create_random_model(compute_dtype), OptimizerSettings(), DistributedContext())
        for compute_dtype in (saved_dtype, dtype)
    )
    saved_engine.counters.loss_scale.clamp_(max=64)
    saved_engine.counters.update_count.fill_(7)
    engine.load_state_dict(saved_engine.state_dict())
    assert engine.counters.loss_scale == expected_scale
    assert engine.counters.update_count == 7
