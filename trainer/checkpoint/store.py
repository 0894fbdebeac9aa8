"""Saves and loads `step-N/` checkpoint directories. Tensors are unsharded, so any world size can resume from them."""

import contextlib
import hashlib
import json
import logging
import re
import shutil
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor

from winsum.atomic import SHARED_FILE_MODE, create_directory_atomically, write_atomically
from winsum.errors import InputError
from winsum.modeling.serialization.migrations import migrate_checkpoint
from winsum.modeling.serialization.parameter_names import from_stored_names, to_stored_names
from winsum.modeling.serialization.weights import read_tensors, serialize_tensors
from winsum.trainer.checkpoint.schema import (
    CHECKSUM_KEY,
    FORMAT_VERSION,
    METADATA_FILE,
    TENSORS_FILE,
    VERSION_KEY,
    Checkpoint,
    CheckpointMetadata,
)

logger = logging.getLogger(__name__)

_DIRECTORY_PREFIX = "step-"
_CORRUPT_SUFFIX = ".damaged"


class NewerFormatError(InputError):
    """The checkpoint is valid, but its format version exceeds `FORMAT_VERSION`."""


class CheckpointStore:
    def __init__(self, directory: Path, keep_count: int) -> None:
        self.directory = directory
        self.keep_count = keep_count

    def save_checkpoint(self, step: int, checkpoint: Checkpoint) -> None:
        """Deletes checkpoints beyond `keep_count` only after the new one is completely written.

        A checkpoint of `step` exists if its validation was pending, and is updated in place. That is safe to interrupt:
        the metadata is replaced last, and repeating the validation on the new tensors gives the same result.
        """
        path = self.directory / f"{_DIRECTORY_PREFIX}{step:08d}"
        try:
            with contextlib.nullcontext(path) if path.exists() else create_directory_atomically(path) as directory:
                write_checkpoint_files(
                    directory, msgspec.to_builtins(checkpoint.metadata), to_stored_names(checkpoint.tensors)
                )
        except OSError as error:
            raise InputError(f"cannot save {path}: {error.strerror}; earlier checkpoints are intact") from None
        # Rename before deleting, so that an interrupted deletion is not mistaken for a corrupt checkpoint.
        for expired_path in self._list_newest_first()[self.keep_count :]:
            expired_path.rename(expired_path.with_name(f".{expired_path.name}.partial"))
        for partial_path in self.directory.glob(f".{_DIRECTORY_PREFIX}*.partial"):
            shutil.rmtree(partial_path)

    def find_latest_valid(self) -> Path | None:
        """Warns about newer corrupt checkpoints, and renames them if a valid one exists."""
        corrupt_paths: list[Path] = []
        for path in self._list_newest_first():
            try:
                load_checkpoint(path)
            except NewerFormatError:
                raise
            except InputError as error:
                logger.warning("%s; falling back to the previous checkpoint", error)
                corrupt_paths.append(path)
                continue
            for corrupt_path in corrupt_paths:
                shutil.rmtree(corrupt_path.with_suffix(_CORRUPT_SUFFIX), ignore_errors=True)
                corrupt_path.rename(corrupt_path.with_suffix(_CORRUPT_SUFFIX))
            return path
        if corrupt_paths:
            raise InputError(f"every checkpoint in {self.directory} is corrupt; use another --output-dir to restart")
        return None

    def _list_newest_first(self) -> list[Path]:
        paths = [path for path in self.directory.glob("*") if re.fullmatch(rf"{_DIRECTORY_PREFIX}\d+", path.name)]
        return sorted(paths, key=lambda path: -int(path.name.removeprefix(_DIRECTORY_PREFIX)))


def write_checkpoint_files(
    directory: Path, document: dict[str, Any], stored_tensors: dict[str, Tensor], format_version: int = FORMAT_VERSION
) -> None:
    """Writes `document` with its header, and `stored_tensors`. Both must already use stored names."""
    write_atomically(directory / TENSORS_FILE, serialize_tensors(stored_tensors), SHARED_FILE_MODE)
    header = {VERSION_KEY: format_version, CHECKSUM_KEY: _compute_checksum(document)}
    write_atomically(directory / METADATA_FILE, json.dumps(header | document, indent=2).encode(), SHARED_FILE_MODE)


def load_checkpoint(path: Path) -> Checkpoint:
    """Verifies the checksums, then migrates the content to the current format and validates it against the schema."""
    metadata_path = path / METADATA_FILE
    try:
        document = dict(json.loads(metadata_path.read_bytes()))
        format_version = int(document.pop(VERSION_KEY))
        expected_checksum = document.pop(CHECKSUM_KEY)
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{metadata_path} is missing or corrupt: {error}") from None
    if format_version > FORMAT_VERSION:
        raise NewerFormatError(
            f"{path} has format version {format_version}, from a newer winsum; this one reads up to {FORMAT_VERSION}"
        )
    if expected_checksum != _compute_checksum(document):
        raise InputError(f"{metadata_path} is corrupt: its checksum does not match")
    document, stored_tensors = migrate_checkpoint(format_version, document, read_tensors(path / TENSORS_FILE))
    try:
        metadata = msgspec.convert(document, CheckpointMetadata)
    except msgspec.ValidationError as error:
        raise InputError(f"{metadata_path} does not match checkpoint format {format_version}: {error}") from None
    return Checkpoint(metadata, from_stored_names(stored_tensors))


def _compute_checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
