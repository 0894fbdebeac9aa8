"""Cleans and deduplicates examples, and assigns each to a split without leakage.

Texts and hashes are spooled to disk, so memory use is one byte per row.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Protocol

import msgspec
import numpy as np
import xxhash

from winsum.data_tools.corpus import schema
from winsum.data_tools.corpus.label_filter import get_rejection_reason
from winsum.data_tools.corpus.schema import ROLE_NAMES, SPLIT_NAMES
from winsum.errors import InputError
from winsum.modeling.text.cleaning import clean_text
from winsum.modeling.text.fields import extract_main_text

# A row's role is an index into `ROLE_NAMES`, or `DROPPED`.
DROPPED, TRAIN, VALIDATION, TEST, PSEUDO_LABELLED, UNLABELLED = range(-1, len(ROLE_NAMES))
HELD_OUT_FRACTION = 0.05
MAX_HELD_OUT_TEXTS = 2000  # per split
# With a teacher, gold texts are held out only if there are at least `MIN_GOLD_TEXTS_TO_HOLD_OUT`, and each split then
# gets at least `MIN_HELD_OUT_GOLD_TEXTS`. Otherwise pseudo-labelled texts are held out.
MIN_GOLD_TEXTS_TO_HOLD_OUT = 200
MIN_HELD_OUT_GOLD_TEXTS = 50
_NON_ALPHANUMERIC_ASCII = bytes(byte for byte in range(128) if not chr(byte).isalnum())
_HASH_RECORD = np.dtype([("text_hash", np.uint64), ("example_hash", np.uint64), ("row_index", np.int64)])
_BUCKET_COUNT = 64

Example = tuple[str, list[str]]  # a text and its reference summaries


class ExampleSource(Protocol):
    @property
    def name(self) -> str: ...

    def compute_fingerprint(self) -> str:
        """Returns the content hash that enters the cache key."""

    def iter_chunks(self) -> Iterator[tuple[list[str], list[list[str]]]]:
        """Yields chunks of (texts, reference summaries of each text)."""


def clean_example(text: str, references: list[str], dropped_counts: Counter[str]) -> Example | None:
    """Returns the cleaned example. If it lacks a text or a summary, updates `dropped_counts` and returns None."""
    text = clean_text(text)
    references = _clean_references(references)
    if text and references:
        return text, references
    dropped_counts[schema.DROPPED_EMPTY_SUMMARY if text else schema.DROPPED_EMPTY_TEXT] += 1
    return None


def _clean_references(references: list[str]) -> list[str]:
    return list(filter(None, map(clean_text, references)))


def _iter_cleaned_chunks(role: int, source: ExampleSource, dropped_counts: Counter[str]) -> Iterator[list[Example]]:
    """Yields non-empty chunks of valid examples. `TRAIN` and `UNLABELLED` examples may have no references."""
    has_examples = False
    for texts, reference_lists in source.iter_chunks():
        raw_examples = zip(texts, reference_lists, strict=True)
        if role in (TRAIN, UNLABELLED):
            cleaned = [(clean_text(text), _clean_references(references)) for text, references in raw_examples]
            examples = [example for example in cleaned if example[0]]
            dropped_counts += Counter({schema.DROPPED_EMPTY_TEXT: len(cleaned) - len(examples)})
        else:
            examples = [example for raw in raw_examples if (example := clean_example(*raw, dropped_counts))]
        if role == PSEUDO_LABELLED:
            reasons = [get_rejection_reason(text, references[0]) for text, references in examples]
            dropped_counts.update(
                schema.DROPPED_PSEUDO_LABEL_TEMPLATE.format(reason=reason) for reason in reasons if reason
            )
            examples = [example for example, reason in zip(examples, reasons, strict=True) if not reason]
        if examples:
            has_examples = True
            yield examples
    if not has_examples:
        if role == UNLABELLED:
            raise InputError(f"{source.name}: no row has a text")
        raise create_no_examples_error(source)


def create_no_examples_error(source: ExampleSource) -> InputError:
    return InputError(f"{source.name}: no row has both a text and a summary")


def compute_dedup_hash(text: str) -> int:
    """Returns a 64-bit hash that ignores letter case, spacing and ASCII punctuation."""
    encoded = text.casefold().encode()
    return xxhash.xxh3_64_intdigest(encoded.translate(None, _NON_ALPHANUMERIC_ASCII) or encoded)


class _HashBuckets:
    """One `_HASH_RECORD` per row, range-partitioned into files by `text_hash`, so duplicates are in the same bucket."""

    def __init__(self, bucket_files: Sequence[IO[bytes]], fields: Sequence[str]) -> None:
        self._bucket_files = bucket_files
        self._fields = fields
        self._row_count = 0

    def add_examples(self, examples: list[Example]) -> None:
        records = np.empty(len(examples), _HASH_RECORD)
        records["text_hash"] = [compute_dedup_hash(extract_main_text(text, self._fields)) for text, _ in examples]
        records["example_hash"] = [xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(example)) for example in examples]
        records["row_index"] = np.arange(self._row_count, self._row_count + len(examples))
        self._row_count += len(examples)
        bucket_indices = records["text_hash"] // np.uint64(2**64 // len(self._bucket_files))
        for index, file in enumerate(self._bucket_files):
            file.write(records[bucket_indices == index].tobytes())

    def __iter__(self) -> Iterator[np.ndarray]:
        """Yields the records of each bucket, in ascending order of the buckets' hash ranges."""
        for file in self._bucket_files:
            file.seek(0)
            yield np.frombuffer(file.read(), _HASH_RECORD)


class SplitAssignment:
    """The role of every row in `sources`, whose cleaned examples are written to `spool_path`.

    Set `has_teacher` both before and after a teacher labels the texts, so that gold rows keep their roles.
    """

    def __init__(
        self,
        sources: Mapping[str, ExampleSource],
        spool_path: Path,
        fields: Sequence[str] = (),
        has_teacher: bool = False,
    ) -> None:
        self.dropped_counts: Counter[str] = Counter()
        self.pseudo_labelled_splits: list[str] = []  # held-out splits whose references are pseudo-labels
        self._spool_path = spool_path
        self._chunk_sizes: list[int] = []  # in bytes
        with ExitStack() as stack:
            bucket_files = [stack.enter_context(TemporaryFile(dir=spool_path.parent)) for _ in range(_BUCKET_COUNT)]
            buckets = _HashBuckets(bucket_files, fields)
            self._roles = self._spool_examples(sources, buckets)
            for records in buckets:
                self._drop_leaked_rows(records)
                self._drop_duplicate_rows(records)
            self._assign_held_out_splits(buckets, sources, has_teacher)
            for records in buckets:
                self._drop_leaked_rows(records)
                self._roles[self._find_overlapping_rows(records, [UNLABELLED], [TRAIN, PSEUDO_LABELLED])] = DROPPED

    @property
    def size_in_bytes(self) -> int:
        return sum(self._chunk_sizes)

    def count_examples(self, role: int) -> int:
        return int(np.count_nonzero(self._roles == role))

    def iter_chunks(self) -> Iterator[tuple[int, list[Example]]]:
        """Yields (role, examples). The examples of each role are in input order."""
        start = 0
        with self._spool_path.open("rb") as file:
            for chunk_size in self._chunk_sizes:
                examples = msgspec.msgpack.decode(file.read(chunk_size), type=list[Example])
                roles = self._roles[start : start + len(examples)]
                start += len(examples)
                for role in range(len(ROLE_NAMES)):
                    if role_examples := [examples[index] for index in np.flatnonzero(roles == role)]:
                        yield role, role_examples

    def iter_examples(self, role: int, stride: int = 1) -> Iterator[Example]:
        if not self.count_examples(role):
            return iter(())
        chunks = (examples for chunk_role, examples in self.iter_chunks() if chunk_role == role)
        return itertools.islice(itertools.chain.from_iterable(chunks), 0, None, stride)

    def sample_examples(self, role: int, max_count: int) -> list[Example]:
        """Returns a strided sample of at most `max_count` examples."""
        return list(self.iter_examples(role, max(1, math.ceil(self.count_examples(role) / max_count))))

    def _spool_examples(self, sources: Mapping[str, ExampleSource], buckets: _HashBuckets) -> np.ndarray:
        """Returns the initial role [N] of each row: that of its source, or `UNLABELLED` if it has no references."""
        roles = bytearray()
        with self._spool_path.open("wb") as file:
            for name, source in sources.items():
                role = TRAIN if name == schema.UNSPLIT_NAME else ROLE_NAMES.index(name)
                for examples in _iter_cleaned_chunks(role, source, self.dropped_counts):
                    self._chunk_sizes.append(file.write(msgspec.msgpack.encode(examples)))
                    buckets.add_examples(examples)
                    roles += bytes(role if references else UNLABELLED for _, references in examples)
        return np.frombuffer(roles, np.int8)

    def _drop_leaked_rows(self, records: np.ndarray) -> None:
        row_indices = self._find_overlapping_rows(records, [TRAIN, PSEUDO_LABELLED, UNLABELLED], [VALIDATION, TEST])
        self._drop_rows(row_indices, schema.DROPPED_LEAKAGE)

    def _drop_duplicate_rows(self, records: np.ndarray) -> None:
        """Keeps the first occurrence. A gold text may repeat with different references."""
        for role, hash_field in ((TRAIN, "example_hash"), (PSEUDO_LABELLED, "text_hash"), (UNLABELLED, "text_hash")):
            role_records = self._filter_by_role(records, role)
            _, first_indices = np.unique(role_records[hash_field], return_index=True)
            self._drop_rows(np.delete(role_records["row_index"], first_indices), schema.DROPPED_DUPLICATE)

    def _drop_rows(self, row_indices: np.ndarray, reason: str) -> None:
        if len(row_indices):
            self.dropped_counts[reason] += len(row_indices)
            self._roles[row_indices] = DROPPED

    def _find_overlapping_rows(self, records: np.ndarray, roles: list[int], other_roles: list[int]) -> np.ndarray:
        """Returns the indices of rows with one of `roles` whose text also occurs with one of `other_roles`."""
        role_records = self._filter_by_role(records, *roles)
        other_hashes = self._filter_by_role(records, *other_roles)["text_hash"]
        is_shared = np.isin(role_records["text_hash"], other_hashes)
        return role_records["row_index"][is_shared]

    def _filter_by_role(self, records: np.ndarray, *roles: int) -> np.ndarray:
        row_indices = records["row_index"]
        has_role = np.isin(self._roles[row_indices], roles)
        return records[has_role]

    def _assign_held_out_splits(
        self, buckets: _HashBuckets, sources: Mapping[str, ExampleSource], has_teacher: bool
    ) -> None:
        """Fills each split that `sources` lacks with the smallest text hashes, so duplicates get the same split."""
        missing_roles = [role for role in (VALIDATION, TEST) if SPLIT_NAMES[role] not in sources]
        pool_role = TRAIN
        text_count, smallest_hashes = self._find_held_out_candidates(buckets, pool_role)
        if has_teacher and text_count < MIN_GOLD_TEXTS_TO_HOLD_OUT:
            if ROLE_NAMES[PSEUDO_LABELLED] not in sources:
                return
            pool_role = PSEUDO_LABELLED
            self.pseudo_labelled_splits = [SPLIT_NAMES[role] for role in missing_roles]
            text_count, smallest_hashes = self._find_held_out_candidates(buckets, pool_role)
        if text_count <= len(missing_roles) and (missing_roles or not has_teacher):
            source = next(iter(sources.values())) if pool_role == TRAIN else sources[ROLE_NAMES[PSEUDO_LABELLED]]
            if not text_count and self.count_examples(UNLABELLED) and not has_teacher:
                raise InputError(f"{create_no_examples_error(source)}; --teacher can write the summaries")
            raise InputError(
                f"{source.name}: {text_count} different texts are left to train on; "
                f"at least {len(missing_roles) + 1} are needed"
            )
        min_split_size = MIN_HELD_OUT_GOLD_TEXTS if has_teacher and pool_role == TRAIN else 1
        split_size = int(np.clip(HELD_OUT_FRACTION * text_count, min_split_size, MAX_HELD_OUT_TEXTS))
        for index, role in enumerate(missing_roles):
            split_hashes = smallest_hashes[index * split_size : (index + 1) * split_size]
            for records in buckets:
                pool_records = self._filter_by_role(records, pool_role)
                is_in_split = np.isin(pool_records["text_hash"], split_hashes)
                row_indices = pool_records["row_index"][is_in_split]
                self._roles[row_indices] = role

    def _find_held_out_candidates(self, buckets: _HashBuckets, role: int) -> tuple[int, np.ndarray]:
        """Returns the number of distinct texts of `role` that can be held out, and the smallest of their hashes."""
        text_count = 0
        smallest_hashes = np.empty(0, np.uint64)
        for records in buckets:
            text_hashes = np.unique(self._filter_by_role(records, role)["text_hash"])
            if role == PSEUDO_LABELLED:  # the teacher may have been tuned on any gold text
                text_hashes = np.setdiff1d(text_hashes, self._filter_by_role(records, TRAIN)["text_hash"])
            text_count += len(text_hashes)
            smallest_hashes = np.concatenate([smallest_hashes, text_hashes])[: 2 * MAX_HELD_OUT_TEXTS]
        return text_count, smallest_hashes
