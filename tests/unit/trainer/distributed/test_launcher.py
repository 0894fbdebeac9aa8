import pytest

from winsum.errors import InputError
from winsum.trainer.distributed.launcher import resolve_precision, validate_distributed_type
from winsum.trainer.settings import RunSettings


def test_precision_conflicting_with_launcher_is_rejected(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    with pytest.raises(InputError, match="--precision bf16 conflicts"):
        resolve_precision(RunSettings.from_values({"precision": "bf16"}))


@pytest.mark.parametrize("strategy", ["FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG", "SAGEMAKER"])
def test_unsupported_distributed_type_is_rejected(monkeypatch, strategy):
    monkeypatch.setenv(f"ACCELERATE_USE_{strategy}", "false")
    validate_distributed_type()
    monkeypatch.setenv(f"ACCELERATE_USE_{strategy}", "true")
    with pytest.raises(InputError, match=f"ACCELERATE_USE_{strategy}.*only DDP and DeepSpeed"):
        validate_distributed_type()
