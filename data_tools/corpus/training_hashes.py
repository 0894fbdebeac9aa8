"""The hashes of a run's training texts, with which `winsum evaluate` counts the rows that a model was trained on.

A hash confirms a guessed text, so the file is owner-only, and is stored in the run directory, not in the model's.
"""

import io
import itertools
import zipfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from winsum.atomic import open_atomically
from winsum.errors import InputError
from winsum.modeling.serialization.model_directory import resolve_model_directory
from winsum.modeling.text.token_ids import FORM_COUNT, RaggedIds
from winsum.modeling.text.tokenizer import Tokenizer

HASHES_FILE = "training_hashes.npz"  # uint64 hashes, keyed by the max_source_length of the hashed token ids
_TOKENIZER_KEY = "tokenizer"  # the digest of the run's tokenizer, which ties the file to the run's models
_CHUNK_ROWS = 8192


def save_training_hashes(
    run_directory: Path, sources: RaggedIds, max_source_length: int, tokenizer: Tokenizer, init_from: str | None
) -> None:
    """Stores the hashes of `sources`, and those of the run that the model `init_from` belongs to."""
    hashes = _read_hashes(resolve_model_directory(init_from).resolve().parent) if init_from else {}
    key = str(max_source_length)
    hashes[key] = np.concatenate([hashes.get(key, np.empty(0, np.uint64)), _hash_rows(sources)])
    hashes[_TOKENIZER_KEY] = _hash_tokenizer(tokenizer)
    with open_atomically(run_directory / HASHES_FILE) as file:
        np.savez(file, allow_pickle=False, **hashes)


def find_trained_rows(model_directory: Path, tokenizer: Tokenizer, texts: Sequence[str]) -> np.ndarray | None:
    """Returns a mask of the cleaned `texts` that are training texts, or None if the model is not in its run directory.

    Texts are compared as the model reads them, up to its max_source_length, ignoring letter case and spacing.
    """
    hashes = _read_hashes(model_directory.resolve().parent)
    if not np.array_equal(hashes.pop(_TOKENIZER_KEY, []), _hash_tokenizer(tokenizer)):
        return None
    masks = [np.isin(_hash_rows(tokenizer.encode_cleaned(texts, int(key))), hashes[key]) for key in hashes]
    return np.logical_or.reduce(masks)


def _read_hashes(run_directory: Path) -> dict[str, np.ndarray]:
    """Returns {} if the file is missing or belongs to another user."""
    path = run_directory / HASHES_FILE
    try:
        return dict(np.load(io.BytesIO(path.read_bytes())))
    except OSError:
        return {}
    except (EOFError, ValueError, zipfile.BadZipFile):
        raise InputError(f"{path} is corrupt; delete it") from None


def _hash_tokenizer(tokenizer: Tokenizer) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(tokenizer.serialized)], np.uint64)


def _hash_rows(rows: RaggedIds) -> np.ndarray:
    """Returns the hash [row_count] of each row's token ids, without their surface forms."""
    hashes = np.empty(len(rows), np.uint64)
    for start in range(0, len(rows), _CHUNK_ROWS):
        offsets = rows.offsets[start : start + _CHUNK_ROWS + 1]
        token_ids = (rows.packed_ids[offsets[0] : offsets[-1]] // FORM_COUNT).astype(np.int32, copy=False).data
        spans = itertools.pairwise((offsets - offsets[0]).tolist())
        hashes[start : start + _CHUNK_ROWS] = [xxhash.xxh3_64_intdigest(token_ids[first:end]) for first, end in spans]
    return hashes
