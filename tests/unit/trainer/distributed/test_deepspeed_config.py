import json

import pytest

from winsum.errors import InputError
from winsum.trainer.distributed.deepspeed_config import build_deepspeed_config
from winsum.trainer.settings import RunSettings


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimization": {"stage": 3}}, "ZeRO-3 requires"),
        ({"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}, "offloading"),
        ({"gradient_clipping": 5}, "conflicts with --clip-norm"),
        ({"gradient_accumulation_steps": 4}, "conflicts with --accumulation"),
        ({"train_batch_size": 8}, "conflicts with --batch-size"),
        ({"fp16": {"enabled": True}}, "conflicts with --precision"),
        ({"optimizer": {"type": "Adam"}}, "remove optimizer.type"),
    ],
)
def test_unsupported_or_conflicting_config_is_rejected(tmp_path, config, message):
    config_path = tmp_path / "ds.json"
    config_path.write_text(json.dumps(config))
    with pytest.raises(InputError, match=message):
        build_deepspeed_config(RunSettings.from_values({"deepspeed": config_path}), "bf16", world_size=2)
