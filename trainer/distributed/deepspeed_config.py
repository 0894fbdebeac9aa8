"""Merges a DeepSpeed config file with Accelerate's environment and the flags. Conflicting values are errors."""

import importlib.util
import json
import os
from pathlib import Path
from typing import Any

from winsum.errors import InputError
from winsum.trainer.settings import RunSettings

_CONFIG_KEYS_BY_ENVIRONMENT_VARIABLE = {
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": "zero_optimization.stage",
    "ACCELERATE_GRADIENT_CLIPPING": "gradient_clipping",
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "zero_optimization.offload_optimizer.device",
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "zero_optimization.offload_param.device",
}
_UNSUPPORTED_SECTIONS = ("optimizer", "scheduler", "bf16", "bfloat16", "fp16", "amp", "torch_autocast")


def build_deepspeed_config(settings: RunSettings, precision: str, world_size: int) -> dict[str, Any] | None:
    """Returns the config for `deepspeed.initialize`, or None if neither the flags nor the launcher enable DeepSpeed."""
    path = settings.hardware.deepspeed
    if not path and os.environ.get("ACCELERATE_USE_DEEPSPEED", "false").lower() != "true":
        return None
    if not importlib.util.find_spec("deepspeed"):
        raise InputError("DeepSpeed is not installed: pip install deepspeed")
    if (launcher_path := os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")) != "none":
        if path and Path(path).resolve() != Path(launcher_path).resolve():
            raise InputError(f"--deepspeed {path} conflicts with Accelerate's deepspeed_config_file {launcher_path}")
        path = launcher_path
    config = _read_flat_config(path) if path else {}
    config_name = path or "the Accelerate config"
    for variable, key in _CONFIG_KEYS_BY_ENVIRONMENT_VARIABLE.items():
        if (text := os.environ.get(variable, "none")) not in ("none", "auto"):
            value = json.loads(text) if text[0].isdigit() else text
            if config.setdefault(key, value) != value:
                raise InputError(f"{config_name}: {key} is {config[key]}, but Accelerate sets it to {value}")
    _validate_zero_settings(config, config_name, settings)

    batch_size = settings.optimizer.batch_size
    accumulation = settings.hardware.accumulation
    flag_controlled_keys = {
        "gradient_clipping": ("--clip-norm", settings.optimizer.clip_norm),
        "gradient_accumulation_steps": ("--accumulation", accumulation),
        "train_batch_size": ("--batch-size", batch_size),
        "train_micro_batch_size_per_gpu": ("--batch-size", batch_size / world_size / accumulation),
        "bf16.enabled": ("--precision", precision == "bf16"),
        "fp16.enabled": ("--precision", precision == "fp16"),
    }
    for key, (flag, expected) in flag_controlled_keys.items():
        if (value := config.pop(key, expected)) != expected:
            raise InputError(
                f'{config_name}: {key} is {json.dumps(value)}, which conflicts with {flag}; set it to "auto"'
            )
    for key in config:
        if key.split(".")[0] in _UNSUPPORTED_SECTIONS:
            raise InputError(f"{config_name}: remove {key}; winsum's flags set the optimizer, schedule and precision")
    # The engine implements gradient accumulation and loss scaling, so DeepSpeed gets an fp32 model and 1 for both.
    return _unflatten_config(
        {"timers.throughput.enabled": False}  # this timer synchronizes the device twice per step
        | config
        | {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": settings.optimizer.clip_norm,
            "zero_allow_untested_optimizer": True,
        }
    )


def _validate_zero_settings(config: dict[str, Any], config_name: str, settings: RunSettings) -> None:
    zero_stage = config.setdefault("zero_optimization.stage", 2)
    if zero_stage == 3:
        raise InputError(
            f"{config_name}: ZeRO-3 requires the same module calls on all ranks, but the decoder step count differs "
            "between ranks; use stage 2"
        )
    if zero_stage not in (1, 2):
        raise InputError(
            f"{config_name}: ZeRO stage {zero_stage} shards nothing; use stage 1 or 2, or DDP without DeepSpeed"
        )
    for key, value in config.items():
        if "offload" in key and key.endswith((".device", "cpu_offload")) and value not in ("none", False):
            raise InputError(f"{config_name}: remove {key}; offloading only slows down a model of this size")
    if settings.optimizer.clip_each_tensor:
        raise InputError("--clip-each-tensor is not supported with DeepSpeed, which shards tensors across ranks")


def _read_flat_config(path: str) -> dict[str, Any]:
    """Returns the file's values by dotted key, omitting "auto" values."""
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must contain a JSON object, got {type(content).__name__}")
    return _flatten_config(content)


def _flatten_config(section: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat_config: dict[str, Any] = {}
    for key, value in section.items():
        if isinstance(value, dict):
            flat_config |= _flatten_config(value, f"{prefix}{key}.")
        elif value != "auto":
            flat_config[prefix + key] = value
    return flat_config


def _unflatten_config(flat_config: dict[str, Any]) -> dict[str, Any]:
    nested_config: dict[str, Any] = {}
    for key, value in flat_config.items():
        *parents, name = key.split(".")
        section = nested_config
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    return nested_config
