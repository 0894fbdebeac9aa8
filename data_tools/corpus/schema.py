"""The stored format of the data cache: file names, the metadata schema and the inputs of the cache key.

Every string here is stored in, or hashed into, existing caches, checkpoints and reports. Identifiers can be renamed,
but the strings cannot.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from winsum.data_tools.hashing import hash_literal
from winsum.data_tools.settings import DataSettings

CACHE_VERSION = 4  # not part of the cache key, so a run resumes across versions with its checkpoint's tokenizer
CACHE_DIRECTORY_TEMPLATE = "{key}-{version}"
LOCK_FILE_TEMPLATE = ".{key}.lock"

CHECKSUMS_FILE = "checksums.json"
METADATA_FILE = "facts.json"
TOKENIZER_FILE = "tokenizer.model"
EXTENDED_TOKENIZER_FILE = "extended.model"
LEXICON_FILE = "lexicon.json"
HELD_OUT_FILES = {"validation": "validation.jsonl", "test": "test.jsonl"}  # each line is [text, [reference, ...]]
# A ragged array is two files of int32: the concatenated packed ids, and the row lengths.
PACKED_IDS_FILE_TEMPLATE = "{array}.codes"
LENGTHS_FILE_TEMPLATE = "{array}.lengths"
SOURCES_ARRAY = "sources"
SUMMARIES_ARRAY = "summaries"
UNLABELLED_ARRAY = "unlabelled"

# Keys of `CorpusMetadata.row_counts`, and the source names that `compute_cache_key` hashes.
SPLIT_NAMES = ("train", "validation", "test")
ROLE_NAMES = (*SPLIT_NAMES, "model-labelled", "unlabelled")
UNSPLIT_NAME = "all"  # a source without predefined splits

# Keys of `CorpusMetadata.dropped_counts`.
DROPPED_EMPTY_TEXT = "empty text"
DROPPED_EMPTY_SUMMARY = "empty summary"
DROPPED_DUPLICATE = "repeats an earlier row"
DROPPED_LEAKAGE = "text is in validation or test"
DROPPED_PSEUDO_LABEL_TEMPLATE = "the teacher's summary {reason}"
# The values of {reason}. The teacher's response cache and metadata store them too.
REJECTED_NO_WORDS = "has no word"
REJECTED_SPECIAL_TOKEN = "holds a special token"
REJECTED_REPETITION = "runs in a loop"
REJECTED_TOO_LONG = "is as long as its text"

# Keys of `CorpusMetadata.truncated_counts`, by array.
TRUNCATED_TEMPLATES = {
    SOURCES_ARRAY: "training texts over {max_length} tokens",
    SUMMARIES_ARRAY: "training summaries over {max_length} tokens",
}


class CorpusMetadata(msgspec.Struct, kw_only=True, frozen=True):
    """The content of `METADATA_FILE`, and the `data` section of report.json."""

    is_synthetic: bool = msgspec.field(name="synthetic")
    row_counts: dict[str, int] = msgspec.field(name="rows")
    gold_pair_count: int = msgspec.field(name="peoples_pairs")
    pseudo_labelled_splits: list[str] = msgspec.field(name="from_teacher")
    dropped_counts: dict[str, int] = msgspec.field(name="dropped")
    truncated_counts: dict[str, int] = msgspec.field(name="cut")
    has_new_script: bool = msgspec.field(name="new_script")
    vocab_size: int = msgspec.field(name="vocab_size")
    max_source_length: int = msgspec.field(name="max_source_length")
    max_summary_length: int = msgspec.field(name="max_summary_length")

    def to_dict(self) -> dict[str, Any]:
        """Returns the fields under their stored names."""
        return dict(msgspec.to_builtins(self))


def compute_cache_key(settings: DataSettings, fingerprints: Mapping[str, str], serialized_tokenizer: bytes) -> str:
    """`fingerprints` is keyed by source name. `serialized_tokenizer` is empty if the corpus trains a new tokenizer."""
    tokenization = [settings.vocabulary, settings.vocab_size, settings.max_source_length, settings.max_summary_length]
    return hash_literal([tokenization, sorted(fingerprints.items())], serialized_tokenizer)


def compute_source_fingerprint(
    content_hash: str,
    selected_columns: Sequence[list[str]],
    *,
    encoding: str,
    header_row: int | None,
    ignores_quotes: bool,
    join_lists: bool,
    fields: dict[str, str],
) -> str:
    """Hashes a source's content, each table's `selected_columns`, and the parsing options that are not the default."""
    options = [
        ("encoding", encoding != "utf-8" and encoding),
        ("header_row", header_row),
        ("quoting", ignores_quotes),
        ("join_lists", join_lists),
        ("fields", fields),
    ]
    return hash_literal([content_hash, list(selected_columns), *((name, value) for name, value in options if value)])
