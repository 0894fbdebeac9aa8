"""Reads the environment that `accelerate launch` sets, and rejects conflicts with the flags. Imports no torch."""

import os

from winsum.errors import InputError
from winsum.trainer.settings import RunSettings

_UNSUPPORTED_STRATEGIES_BY_VARIABLE = {
    "ACCELERATE_USE_FSDP": "FSDP",
    "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "parallelism_config",
    "ACCELERATE_USE_SAGEMAKER": "SageMaker",
}


def get_launched_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def resolve_precision(settings: RunSettings) -> str:
    """Returns `--precision`, or Accelerate's mixed_precision if that is not "no", its default."""
    precision = settings.hardware.precision
    launcher_precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if launcher_precision == "no":
        return precision
    if precision not in ("auto", launcher_precision):
        raise InputError(
            f"--precision {precision} conflicts with Accelerate's mixed_precision {launcher_precision}; set only one"
        )
    return launcher_precision


def validate_distributed_type() -> None:
    for variable, strategy in _UNSUPPORTED_STRATEGIES_BY_VARIABLE.items():
        if os.environ.get(variable, "false").lower() == "true":
            raise InputError(
                f"the Accelerate config enables {strategy} ({variable}), but winsum supports only DDP and DeepSpeed; "
                "pass --config_file launch/accelerate/multi_gpu.yaml to accelerate launch"
            )


def validate_accumulation(settings: RunSettings) -> None:
    accumulation = settings.hardware.accumulation
    launcher_accumulation = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "auto")
    if launcher_accumulation not in ("auto", "1", str(accumulation)):
        raise InputError(
            f"Accelerate's gradient_accumulation_steps {launcher_accumulation} conflicts with "
            f"--accumulation {accumulation}; set only --accumulation"
        )
