"""The files of a model directory, resolving a model's name to its directory, and `config.json`. Imports no torch."""

import hashlib
import re
from pathlib import Path

import msgspec

from winsum.errors import InputError
from winsum.modeling.serialization.migrations import migrate_config
from winsum.modeling.serialization.schemas import FORMAT_VERSION_KEY, MODEL_FORMAT_VERSION, ModelConfig

RUN_MODEL_DIRECTORY = "model"  # relative to a run's output directory
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
TOKENIZER_FILE = "tokenizer.model"
LEXICON_FILE = "lexicon.json"
MODEL_CARD_FILE = "README.md"
# Only files that match these patterns are uploaded to the Hub or downloaded from it.
_COMMON_FILES = (CONFIG_FILE, TOKENIZER_FILE, LEXICON_FILE, MODEL_CARD_FILE)
TRAINED_FILES = (*_COMMON_FILES, WEIGHTS_FILE)
EXPORTED_FILES = (*_COMMON_FILES, "*.onnx", "vocabulary.npz", "requirements.txt", "Dockerfile")
REPO_ID_PATTERN = r"\w[\w.-]*/\w[\w.-]*"


def resolve_model_directory(name: str | Path) -> Path:
    """Resolves a model directory, a run's output directory, or a Hugging Face Hub repository, which is downloaded."""
    directory = Path(name).expanduser()
    if directory.is_dir():
        nested_directory = directory / RUN_MODEL_DIRECTORY
        return nested_directory if (nested_directory / CONFIG_FILE).is_file() else directory
    if isinstance(name, Path) or not re.fullmatch(REPO_ID_PATTERN, name) or directory.parent.exists():
        raise InputError(f"{name} is not a model directory")
    try:
        import huggingface_hub  # optional in an exported model's environment

        return Path(huggingface_hub.snapshot_download(name, allow_patterns=[*TRAINED_FILES, *EXPORTED_FILES]))
    except Exception as error:  # the Hub client's exceptions have no common base class
        reason = str(error).strip().splitlines()[0]
        raise InputError(f"{name} is not a directory, and the Hugging Face Hub download failed: {reason}") from None


def read_verified_file(path: Path, expected_sha256: str) -> bytes:
    content = path.read_bytes() if path.is_file() else b""
    if hashlib.sha256(content).hexdigest() != expected_sha256:
        raise InputError(f"{path} is missing, corrupt or from another model")
    return content


def read_config(directory: Path) -> ModelConfig:
    """Reads, validates and migrates `config.json`. `format_version` keeps the stored value."""
    path = directory / CONFIG_FILE
    if not path.is_file():
        raise InputError(f"{directory} is not a model directory: it has no {CONFIG_FILE}")
    try:
        content = msgspec.json.decode(path.read_bytes(), type=dict)
        version = content.get(FORMAT_VERSION_KEY)
        if not isinstance(version, int) or version <= MODEL_FORMAT_VERSION:
            return migrate_config(msgspec.convert(content, ModelConfig))
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is corrupt or not a winsum model: {error}") from None
    raise InputError(
        f"{directory} has format version {version}, from a newer winsum; "
        f"this release supports up to {MODEL_FORMAT_VERSION}"
    )
