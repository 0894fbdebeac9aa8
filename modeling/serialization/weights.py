"""Saving and loading torch models as checksummed safetensors. Nothing is pickled."""

import hashlib
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from winsum.atomic import SHARED_FILE_MODE, write_atomically
from winsum.errors import InputError
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.serialization.bundle import ModelBundle, read_bundle
from winsum.modeling.serialization.migrations import migrate_weights
from winsum.modeling.serialization.model_directory import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    read_config,
    resolve_model_directory,
)
from winsum.modeling.serialization.parameter_names import from_stored_names, to_stored_names
from winsum.modeling.settings import ModelSettings

TorchBundle = ModelBundle[Seq2SeqModel]
_CHECKSUM_KEY = "sha256"  # in the safetensors metadata


def save_bundle(bundle: TorchBundle, directory: Path) -> None:
    """Replaces each file atomically. Any mix of files saved by one run is valid, so an interrupted save is safe."""
    directory.mkdir(parents=True, exist_ok=True)
    files = {WEIGHTS_FILE: serialize_tensors(to_stored_names(bundle.model.state_dict()))}
    files |= bundle.serialize_files(bundle.model.settings)
    for name, content in files.items():
        write_atomically(directory / name, content, SHARED_FILE_MODE)


def load_bundle(name: str | Path) -> TorchBundle:
    """Loads a model on the CPU in eval mode. `name` is anything that `resolve_model_directory` accepts."""
    directory = resolve_model_directory(name)
    config = read_config(directory)
    if config.export_checksums:
        raise InputError(f"{name} is an exported model, which only summarizes; use the model that it was exported from")
    bundle: ModelBundle[Any] = read_bundle(directory, config, None)
    stored_weights = read_tensors(directory / WEIGHTS_FILE)
    mismatch_error = InputError(f"{directory / WEIGHTS_FILE} does not match the settings in {CONFIG_FILE}")
    if not _has_expected_sizes(stored_weights, config.model_settings, len(bundle.tokenizer)):
        raise mismatch_error
    with torch.random.fork_rng([]):  # parameter initialization must not advance the caller's RNG
        model = Seq2SeqModel(config.model_settings, len(bundle.tokenizer))
    weights = from_stored_names(migrate_weights(config.format_version, stored_weights, config.model_settings))
    if _get_shapes(weights) != _get_shapes(model.state_dict()):
        raise mismatch_error
    model.load_state_dict(weights)
    bundle.model = model.eval()
    return bundle


def serialize_tensors(tensors: dict[str, torch.Tensor]) -> bytes:
    """Returns safetensors bytes with a checksum, since the format does not detect corrupt values."""
    copies = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    return safetensors.torch.save(copies, {_CHECKSUM_KEY: _compute_checksum(copies)})


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """Reads the output of `serialize_tensors` and verifies its checksum."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not a dict)
            expected_checksum = (file.metadata() or {}).get(_CHECKSUM_KEY)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or corrupt: {error}") from None
    if expected_checksum != _compute_checksum(tensors):
        raise InputError(f"{path} is corrupt: its checksum does not match")
    return tensors


def _compute_checksum(tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _get_shapes(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _has_expected_sizes(stored_weights: dict[str, torch.Tensor], settings: ModelSettings, vocab_size: int) -> bool:
    """Runs before the model is constructed, since edited sizes in `config.json` could allocate gigabytes."""
    hidden_size = settings.hidden_size
    expected_shapes = {
        "embedding.token_weight": (vocab_size, settings.embedding_size),
        f"encoder.forward_layers.{settings.encoder_layers - 1}.recurrent_weight": (4 * hidden_size, hidden_size),
        f"decoder.biases.{settings.decoder_layers - 1}": (8 * hidden_size,),
    }
    shapes = _get_shapes(from_stored_names(stored_weights))
    return all(shapes.get(name) == shape for name, shape in expected_shapes.items())
