"""Runs a device check in a subprocess, because a failed kernel or graph capture can corrupt a process's CUDA state."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from winsum.atomic import write_atomically
from winsum.cache_directory import get_cache_directory
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.settings import ModelSettings
from winsum.modeling.text.token_ids import FIRST_TEXT_TOKEN_ID, FORM_COUNT

_TIMEOUT_SECONDS = 300
_FP32_TOLERANCE = 0.01  # relative to a tensor's norm; cuDNN may use TF32
_HALF_PRECISION_TOLERANCE = 0.05
_MAX_REASON_LENGTH = 300
_CACHED_DEVICE_TYPES = ("cuda",)
type Failures = dict[str, str]  # the reason for each part of a check that failed


class ModelSpec(NamedTuple):
    """What a subprocess needs to build a model of the same shapes."""

    settings: ModelSettings
    vocab_size: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def from_model(cls, model: Seq2SeqModel) -> "ModelSpec":
        return cls(dataclasses.replace(model.settings, dropout=0.0), model.vocab_size, model.dtype, model.device)

    def create_model(self) -> Seq2SeqModel:
        torch.manual_seed(0)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        model = Seq2SeqModel(self.settings, self.vocab_size, self.dtype)
        for parameter in model.parameters():
            if not parameter.any():  # a zero would hide errors in the terms that it multiplies
                parameter.data.normal_(std=0.05)
        return model.to(self.device)


def run_isolated_check(check: Callable[..., Failures], names: list[str], spec: ModelSpec, *arguments: Any) -> Failures:
    """`check(model, *arguments)` on a random model. If the subprocess fails, every part in `names` fails.

    A check that passes is recorded in the cache directory, and is not repeated for the same code, libraries and GPU.
    """
    request = pickle.dumps((check, spec, arguments))
    marker = _get_marker_path(request, spec.device) if spec.device.type in _CACHED_DEVICE_TYPES else None
    if marker and marker.exists():
        return {}
    try:
        process = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=request,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
    except subprocess.TimeoutExpired:
        return dict.fromkeys(names, f"timeout after {_TIMEOUT_SECONDS} s")
    last_line = process.stdout.decode(errors="replace").rpartition("\n")[2]
    if process.returncode:
        return dict.fromkeys(names, last_line or f"exit status {process.returncode}")
    failures = json.loads(last_line)
    if marker and not failures:
        with contextlib.suppress(OSError):  # without a writable cache, the next start repeats the check
            marker.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(marker, b"")
    return failures


def generate_random_rows(model: Seq2SeqModel, lengths: list[int], seed: int) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [rng.integers(FIRST_TEXT_TOKEN_ID * FORM_COUNT, model.vocab_size * FORM_COUNT, length) for length in lengths]


def assert_close_in_norm(
    actual: Tensor, expected: Tensor, dtype: torch.dtype, description: str, min_norm: float = 0.0
) -> None:
    """The tolerance is relative to the norm of `expected`, or to `min_norm` if that is larger."""
    relative_tolerance = _FP32_TOLERANCE if dtype == torch.float32 else _HALF_PRECISION_TOLERANCE
    error_norm = (actual.double() - expected.double()).norm()
    tolerance = relative_tolerance * expected.double().norm().clamp(min=min_norm) + 1e-6
    if not error_norm <= tolerance:
        raise ArithmeticError(f"{description}: error norm {error_norm:.3g} exceeds {tolerance:.3g}")


def format_error(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_REASON_LENGTH]


def _get_marker_path(request: bytes, device: torch.device) -> Path:
    digest = hashlib.sha256(request)
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    triton_versions = [distribution.version for distribution in importlib.metadata.distributions(name="triton")]
    digest.update(json.dumps([device_name, torch.__version__, torch.version.cuda, triton_versions]).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return get_cache_directory() / "device-checks" / digest.hexdigest()


def main() -> None:
    try:
        check, spec, arguments = pickle.load(sys.stdin.buffer)
        result = json.dumps(check(spec.create_model(), *arguments))
        exit_status = 0
    except Exception as error:
        result = format_error(error)
        exit_status = 1
    os.write(sys.stdout.fileno(), f"\n{result}".encode())
    os._exit(exit_status)  # CUDA teardown can hang after a failed capture


if __name__ == "__main__":
    main()
