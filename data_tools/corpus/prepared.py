"""Reads and writes a cache entry: the tokenizer, memory-mapped packed ids, and the held-out examples."""

import contextlib
import functools
import json
import math
from collections import Counter
from pathlib import Path
from typing import IO

import msgspec
import numpy as np

from winsum.data_tools.corpus import schema
from winsum.data_tools.corpus.splitting import (
    PSEUDO_LABELLED,
    TEST,
    TRAIN,
    UNLABELLED,
    VALIDATION,
    Example,
    SplitAssignment,
)
from winsum.data_tools.settings import DataSettings
from winsum.modeling.serialization.migrations import deserialize_tokenizer
from winsum.modeling.serialization.schemas import decode_lexicon, encode_lexicon
from winsum.modeling.text.lexicon import Lexicon
from winsum.modeling.text.private_words import find_private_words
from winsum.modeling.text.token_ids import FORM_COUNT, RaggedIds
from winsum.modeling.text.tokenizer import Tokenizer
from winsum.modeling.text.tokenizer_training import extend_tokenizer, train_tokenizer
from winsum.modeling.text.words import extract_pair_words

SAMPLE_BYTES = 16 << 20  # size of the strided sample that determines the vocabulary and the default length limits
MAX_DEFAULT_SOURCE_LENGTH = 800
MAX_DEFAULT_SUMMARY_LENGTH = 256
_MIN_SAMPLED_PAIRS = 1000
_MAX_COUNTED_TOKENS = 1 << 24


class Corpus:
    """A cache entry. In `sources` and `summaries`, `gold_pair_count` gold rows precede the pseudo-labelled ones."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.metadata = msgspec.json.decode(self._read_file(schema.METADATA_FILE), type=schema.CorpusMetadata)
        self.max_source_length = self.metadata.max_source_length
        self.max_summary_length = self.metadata.max_summary_length
        self.gold_pair_count = self.metadata.gold_pair_count
        self.tokenizer = deserialize_tokenizer(self._read_file(schema.TOKENIZER_FILE))
        self.lexicon = decode_lexicon(self._read_file(schema.LEXICON_FILE))
        # A pretrained tokenizer with added tokens, if the texts use a script that it does not cover.
        self.extended_tokenizer: Tokenizer | None = None
        if self.metadata.has_new_script:
            self.extended_tokenizer = deserialize_tokenizer(self._read_file(schema.EXTENDED_TOKENIZER_FILE))

    @functools.cached_property
    def sources(self) -> RaggedIds:
        return self._map_array(schema.SOURCES_ARRAY)

    @functools.cached_property
    def summaries(self) -> RaggedIds:
        return self._map_array(schema.SUMMARIES_ARRAY)

    @functools.cached_property
    def unlabelled(self) -> RaggedIds:
        return self._map_array(schema.UNLABELLED_ARRAY)

    def count_summary_tokens(self) -> np.ndarray:
        """Returns the frequency [V] of each token id in a strided sample of the training summaries."""
        packed_ids = self.summaries.packed_ids
        stride = 1 + len(packed_ids) // _MAX_COUNTED_TOKENS
        return np.bincount(packed_ids[::stride] // FORM_COUNT, minlength=len(self.tokenizer))

    def read_held_out_rows(self, split: str, max_rows: int | None = None) -> list[Example]:
        """Returns the cleaned examples of "validation" or "test", or a strided sample of at most `max_rows`."""
        stride = math.ceil(self.metadata.row_counts[split] / max_rows) if max_rows else 1
        with (self.directory / schema.HELD_OUT_FILES[split]).open("rb") as file:
            return [msgspec.json.decode(line, type=Example) for index, line in enumerate(file) if index % stride == 0]

    def describe_contents(self) -> str:
        """Returns a report of the row counts, the vocabulary size, and the dropped and truncated rows."""
        metadata = self.metadata
        row_counts = ", ".join(f"{count:,} {role_name}" for role_name, count in metadata.row_counts.items())
        lines = [f"Data: {row_counts} rows; vocabulary of {metadata.vocab_size:,} tokens"]
        if metadata.is_synthetic:
            lines.append("  These reviews are synthetic: their scores say nothing about real text. Pass --data.")
        if metadata.pseudo_labelled_splits:
            lines.append(f"  The {' and '.join(metadata.pseudo_labelled_splits)} rows are model-labelled too.")
        lines += [f"  dropped {count:,}: {reason}" for reason, count in metadata.dropped_counts.items()]
        lines += [f"  truncated {count:,}: {reason}" for reason, count in metadata.truncated_counts.items()]
        return "\n".join(lines)

    def _read_file(self, file_name: str) -> bytes:
        return (self.directory / file_name).read_bytes()

    def _map_array(self, array: str) -> RaggedIds:
        lengths = np.fromfile(self.directory / schema.LENGTHS_FILE_TEMPLATE.format(array=array), np.int32)
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        if not offsets[-1]:  # an empty file cannot be memory-mapped
            return RaggedIds(np.zeros(0, np.int32), offsets)
        packed_ids = np.memmap(self.directory / schema.PACKED_IDS_FILE_TEMPLATE.format(array=array), np.int32, "r")
        return RaggedIds(np.asarray(packed_ids), offsets)


def write_corpus(
    directory: Path, assignment: SplitAssignment, settings: DataSettings, pretrained_tokenizer: Tokenizer | None
) -> None:
    """Writes the files that `Corpus` reads. Trains a tokenizer if `pretrained_tokenizer` is None."""
    pairs, unlabelled_texts = _sample_training_data(assignment)
    texts = [text for text, _ in pairs]
    summaries = [summary for _, summary in pairs]
    vocab_size = settings.vocab_size or _choose_vocab_size(texts + summaries + unlabelled_texts)
    pair_words = extract_pair_words(pairs)
    row_words = pair_words + extract_pair_words((text, "") for text in unlabelled_texts)
    private_words = find_private_words(texts + unlabelled_texts, row_words)
    word_sets = ({*text_words, *summary_words} for text_words, summary_words in row_words)
    if pretrained_tokenizer:
        tokenizer = pretrained_tokenizer
        extended_tokenizer = extend_tokenizer(tokenizer, word_sets, vocab_size, private_words)
    else:
        tokenizer = train_tokenizer(word_sets, vocab_size, settings.vocabulary == "word", private_words)
        extended_tokenizer = tokenizer
    has_new_script = extended_tokenizer is not tokenizer
    if has_new_script:
        (directory / schema.EXTENDED_TOKENIZER_FILE).write_bytes(extended_tokenizer.serialized)
    (directory / schema.TOKENIZER_FILE).write_bytes(tokenizer.serialized)
    lexicon = Lexicon.from_pairs(pairs, pair_words, private_words)
    (directory / schema.LEXICON_FILE).write_bytes(encode_lexicon(lexicon))
    max_source_length = settings.max_source_length or _choose_max_length(
        tokenizer, texts, 0.95, 200, MAX_DEFAULT_SOURCE_LENGTH
    )
    max_summary_length = settings.max_summary_length or _choose_max_length(
        tokenizer, summaries, 0.995, 16, MAX_DEFAULT_SUMMARY_LENGTH
    )
    gold_pair_count, truncated_counts = _write_examples(
        directory, assignment, tokenizer, max_source_length, max_summary_length
    )
    metadata = schema.CorpusMetadata(
        is_synthetic=settings.is_synthetic,
        row_counts={
            name: count
            for role, name in enumerate(schema.ROLE_NAMES)
            if (count := assignment.count_examples(role)) or name in schema.SPLIT_NAMES
        },
        gold_pair_count=gold_pair_count,
        pseudo_labelled_splits=assignment.pseudo_labelled_splits,
        dropped_counts=dict(assignment.dropped_counts),
        truncated_counts=dict(truncated_counts),
        has_new_script=has_new_script,
        vocab_size=len(tokenizer),
        max_source_length=max_source_length,
        max_summary_length=max_summary_length,
    )
    (directory / schema.METADATA_FILE).write_text(json.dumps(metadata.to_dict()))


def _sample_training_data(assignment: SplitAssignment) -> tuple[list[tuple[str, str]], list[str]]:
    """Returns (text, first reference) pairs with distinct texts, and unlabelled texts: about `SAMPLE_BYTES` in all."""
    stride = math.ceil(assignment.size_in_bytes / SAMPLE_BYTES)
    summary_by_text: dict[str, str] = {}
    for role in (PSEUDO_LABELLED, TRAIN):
        # A large unlabelled set must not reduce the sample of pairs below `_MIN_SAMPLED_PAIRS`.
        role_stride = max(1, min(stride, assignment.count_examples(role) // _MIN_SAMPLED_PAIRS))
        summary_by_text |= {text: references[0] for text, references in assignment.iter_examples(role, role_stride)}
    return list(summary_by_text.items()), [text for text, _ in assignment.iter_examples(UNLABELLED, stride)]


def _choose_vocab_size(texts: list[str]) -> int:
    """Scales with sqrt(character count), adds the alphabet of non-ASCII texts, and rounds up to a multiple of 64."""
    character_count = sum(map(len, texts))
    alphabet_size = len(set().union(*(text for text in texts if not text.isascii())))
    return math.ceil((int(np.clip(1.3 * character_count**0.5, 1000, 8000)) + alphabet_size) / 64) * 64


def _choose_max_length(
    tokenizer: Tokenizer, texts: list[str], quantile: float, lower_bound: int, upper_bound: int
) -> int:
    lengths = tokenizer.encode_cleaned(texts[:: math.ceil(len(texts) / 5000)], upper_bound).lengths
    return int(np.clip(math.ceil(np.quantile(lengths, quantile)), lower_bound, upper_bound))


def _write_examples(
    directory: Path, assignment: SplitAssignment, tokenizer: Tokenizer, max_source_length: int, max_summary_length: int
) -> tuple[int, Counter[str]]:
    """Tokenizes the training examples and copies the held-out ones. Returns the gold pair and truncation counts."""
    gold_pair_count = 0
    truncated_counts = Counter[str]()
    max_lengths = {schema.SOURCES_ARRAY: max_source_length, schema.SUMMARIES_ARRAY: max_summary_length}
    with contextlib.ExitStack() as stack:

        def open_output(file_name: str) -> IO[bytes]:
            return stack.enter_context((directory / file_name).open("wb"))

        arrays = (*max_lengths, schema.UNLABELLED_ARRAY)
        id_files = {array: open_output(schema.PACKED_IDS_FILE_TEMPLATE.format(array=array)) for array in arrays}
        length_files = {array: open_output(schema.LENGTHS_FILE_TEMPLATE.format(array=array)) for array in arrays}
        held_out_files = {split: open_output(file_name) for split, file_name in schema.HELD_OUT_FILES.items()}

        def append_rows(array: str, rows: RaggedIds) -> None:
            id_files[array].write(rows.packed_ids.astype(np.int32).data)
            length_files[array].write(rows.lengths.astype(np.int32).data)

        for role, examples in assignment.iter_chunks():
            if role in (VALIDATION, TEST):
                held_out_files[schema.SPLIT_NAMES[role]].write(msgspec.json.Encoder().encode_lines(examples))
            elif role == UNLABELLED:
                rows = tokenizer.encode_cleaned([text for text, _ in examples], max_source_length)
                append_rows(schema.UNLABELLED_ARRAY, rows)
            else:
                pairs = [(text, summary) for text, references in examples for summary in references]
                if role == TRAIN:
                    gold_pair_count += len(pairs)
                for (array, max_length), texts in zip(max_lengths.items(), zip(*pairs, strict=True), strict=True):
                    rows = tokenizer.encode_cleaned(texts, max_length)
                    if truncated_count := int(rows.truncated.sum()):
                        reason = schema.TRUNCATED_TEMPLATES[array].format(max_length=max_length)
                        truncated_counts[reason] += truncated_count
                    append_rows(array, rows.mark_unfinished_rows() if array == schema.SUMMARIES_ARRAY else rows)
    return gold_pair_count, truncated_counts
