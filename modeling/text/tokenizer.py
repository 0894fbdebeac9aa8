"""Tokenization of text to packed IDs, and detokenization."""

import itertools
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import numpy as np
import sentencepiece

from winsum.modeling.text.casing import (
    CASE_COUNT,
    TITLE_MARKER,
    UPPER,
    UPPER_END_MARKER,
    UPPER_START_MARKER,
    apply_case_markers,
    split_by_case,
)
from winsum.modeling.text.cleaning import clean_text
from winsum.modeling.text.token_ids import FIRST_TEXT_TOKEN_ID, FORM_COUNT, NO_SPACE_OFFSET, RaggedIds
from winsum.modeling.text.words import SENTENCE_TERMINATORS, SUBWORD_PATTERN, split_words

MAX_TOKEN_LENGTH = 16  # in characters
PAD_TOKEN = "<pad:4>"  # identifies a vocabulary of model format 4 or later
LINE_BREAK_MARKER = "\x05"  # represents "\n" in tokens
NO_SPACE_MARKER = "\x04"  # cancels the preceding space; a word-level vocabulary has no bare space token
_MAX_CACHE_ENTRIES = 1 << 17
_MAX_CACHE_KEY_LENGTH = 40
_CASE_TEMPLATES = [b"%b", f"{TITLE_MARKER}%b".encode(), f"{UPPER_START_MARKER}%b{UPPER_END_MARKER}".encode()]
PackedIds = tuple[int, ...]


class _MemoCache[Key: Sized, Value](dict[Key, Value]):
    """A bounded memoization cache. Most words recur, and a dict lookup is much faster than tokenizing them again."""

    def __init__(self, compute_value: Callable[[Key], Value]) -> None:
        self._compute_value = compute_value

    def __missing__(self, key: Key) -> Value:
        value = self._compute_value(key)
        if len(key) <= _MAX_CACHE_KEY_LENGTH:
            if len(self) >= _MAX_CACHE_ENTRIES:
                self.clear()
            self[key] = value
        return value


def add_word_prefix(word: str) -> str:
    """Prepends the space that marks a word's first token for SentencePiece."""
    return " " + word.replace("\n", LINE_BREAK_MARKER)


class Tokenizer:
    """SentencePiece on each lowercased word, with byte fallback for unseen characters.

    Letter case and spacing are stored in the packed ID's surface form, not in the token ID. Load saved tokenizers
    with `serialization.migrations.deserialize_tokenizer`, which also handles old formats.
    """

    has_context_free_words = True  # a word's token IDs do not depend on the adjacent characters
    sentence_terminators = SENTENCE_TERMINATORS
    clean_text = staticmethod(clean_text)
    split_words = staticmethod(split_words)
    _add_word_prefix = staticmethod(add_word_prefix)
    _word_pattern = SUBWORD_PATTERN  # `join_words` separates two words that one match would span

    def __init__(self, serialized: bytes) -> None:
        self.serialized = serialized
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=serialized)
        self.tokens: list[str] = self._processor.id_to_piece(list(range(self._processor.vocab_size())))
        self.is_word_start = np.array([self._starts_word(token) for token in self.tokens])  # [V]
        self.is_word_start[:FIRST_TEXT_TOKEN_ID] = True
        self._token_bytes = [
            bytes.fromhex(token[3:5])
            if self._processor.is_byte(token_id)
            else token.encode() * (token_id >= FIRST_TEXT_TOKEN_ID)
            for token_id, token in enumerate(self.tokens)
        ]
        self._decoded_words = _MemoCache(self._detokenize_word)
        self._encoded_words = _MemoCache(self._encode_word)
        self._encoded_chunks = _MemoCache(self._encode_chunk)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.serialized,)

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, texts: Sequence[str], max_length: int | None = None) -> RaggedIds:
        """Cleans and encodes `texts`, truncating each at the last word boundary within `max_length` tokens."""
        return self.encode_cleaned([self.clean_text(text) for text in texts], max_length)

    def encode_cleaned(self, texts: Sequence[str], max_length: int | None = None) -> RaggedIds:
        """Like `encode`, for texts that `clean_text` has already processed."""
        max_characters = None if max_length is None else (max_length + 2) * MAX_TOKEN_LENGTH
        rows = [self._encode_text(text, max_characters) for text in texts]
        truncated = np.array([max_length is not None and len(row) > max_length for row in rows], bool)
        for index in np.flatnonzero(truncated):
            del rows[index][self._find_truncation_index(rows[index], max_length or 0) :]
        offsets = np.cumsum([0, *map(len, rows)])
        return RaggedIds(np.fromiter(itertools.chain.from_iterable(rows), np.int32, offsets[-1]), offsets, truncated)

    def encode_words(self, words: Sequence[str]) -> np.ndarray:
        """Returns the concatenated packed IDs of `words`, which are not segmented again."""
        return np.fromiter(itertools.chain.from_iterable(map(self._encoded_words.__getitem__, words)), np.int32)

    def _find_truncation_index(self, packed_ids: list[int], max_length: int) -> int:
        boundaries = (end for end in range(max_length, 0, -1) if self.is_word_start[packed_ids[end] // FORM_COUNT])
        return next(boundaries, max_length)

    def _encode_text(self, text: str, max_characters: int | None) -> list[int]:
        chunks = text[:max_characters].replace("\n", " \n ").split(" ")
        return list(itertools.chain.from_iterable(map(self._encoded_chunks.__getitem__, chunks)))

    def _encode_chunk(self, chunk: str) -> PackedIds:
        """Encodes the text between two spaces. Every word after the first gets `NO_SPACE_OFFSET`."""
        packed_ids: list[int] = []
        for first_id, *other_ids in map(self._encoded_words.__getitem__, self.split_words(chunk)):
            packed_ids += [first_id + NO_SPACE_OFFSET * bool(packed_ids), *other_ids]
        return tuple(packed_ids)

    def _encode_word(self, word: str) -> PackedIds:
        packed_ids: list[int] = []
        for part, case in split_by_case(word):
            first_id, *other_ids = self._processor.encode(part if packed_ids else self._add_word_prefix(part))
            if not (packed_ids or self.is_word_start[first_id]):
                # Byte fallback tokens never start a word, so prepend the space token.
                first_id = max(self._processor.piece_to_id(["▁", f"▁{NO_SPACE_MARKER}"]))
                other_ids = self._processor.encode(part)
            packed_ids.append(first_id * FORM_COUNT + case)
            packed_ids += [token_id * FORM_COUNT + case * (case == UPPER) for token_id in other_ids]
        return tuple(packed_ids)

    def decode(self, packed_ids: Iterable[int]) -> str:
        return self.detokenize_ids(packed_ids).strip()

    def detokenize_ids(self, packed_ids: Iterable[int]) -> str:
        """Like `decode`, but keeps the leading space so that results can be concatenated."""
        return self.join_words(self.detokenize_words(packed_ids))

    def join_words(self, words: Iterable[str]) -> str:
        """Joins the output of `detokenize_words`, inserting a space where two words would otherwise merge."""
        text = ""
        penultimate_start = last_start = 0  # offsets in `text` of its last two words
        for word in words:
            if word == " \n" or text.endswith("\n"):
                word = word.lstrip(" ")
            elif text and word[:1] != " ":
                matches = self._word_pattern.finditer(text + word, penultimate_start)
                if any(match.start() < len(text) < match.end() for match in matches):
                    word = " " + word
            penultimate_start = last_start
            last_start = len(text)
            text += word
        return text

    def regroup_words(self, words: list[str]) -> list[str]:
        """Merges the entries of `detokenize_words` that are parts of one word, which only older formats produce."""
        return words

    def detokenize_words(self, packed_ids: Iterable[int]) -> list[str]:
        """Returns each word's text, with a leading space unless its surface form has `NO_SPACE_OFFSET`."""
        words: list[list[int]] = []
        for packed_id in map(int, packed_ids):
            if self.is_word_start[packed_id // FORM_COUNT] or not words:
                words.append([])
            words[-1].append(packed_id)
        return [self._decoded_words[tuple(word)] for word in words]

    def _detokenize_word(self, packed_ids: PackedIds) -> str:
        word = self._decode_with_case(packed_ids).lstrip(" ").replace(LINE_BREAK_MARKER, "\n")
        token_id, surface_form = divmod(packed_ids[0], FORM_COUNT)
        return " " + word if self.is_word_start[token_id] and surface_form < NO_SPACE_OFFSET else word

    def _decode_with_case(self, packed_ids: PackedIds) -> str:
        parts: list[tuple[int, bytes]] = []
        for packed_id in packed_ids:
            case = packed_id % CASE_COUNT
            part = self._token_bytes[packed_id // FORM_COUNT]
            if parts and b"\x80" <= part < b"\xc0":  # a UTF-8 continuation byte takes the case of its lead byte
                case, prefix = parts.pop()
                part = prefix + part
            parts.append((case, part))
        marked_bytes = b"".join(_CASE_TEMPLATES[case] % part for case, part in parts)
        # "▁" is replaced after decoding because byte tokens can also encode it. Invalid UTF-8 is dropped.
        marked_text = marked_bytes.decode(errors="ignore").replace("▁", " ").replace(f" {NO_SPACE_MARKER}", "")
        return apply_case_markers(marked_text)

    def _starts_word(self, token: str) -> bool:
        return token[0] == "▁"

    def get_token_texts(self) -> list[str]:
        """Returns each token without its word prefix and markers, as a word-vector file would list it."""
        return [token.lstrip(f"▁{NO_SPACE_MARKER}").replace(LINE_BREAK_MARKER, "\n") for token in self.tokens]

    def compute_token_splits(self) -> np.ndarray:
        """Returns [V, 2]: the IDs of the most frequent pair of tokens that concatenate to each token, or zeros."""
        token_ids = {token: token_id for token_id, token in enumerate(self.tokens)}
        split_ids = np.zeros((len(self), 2), np.int32)
        for token, token_id in token_ids.items():
            # Never split off the bare word prefix, which cannot represent the title case.
            splits = [(token[:index], token[index:]) for index in range(1 + token.startswith("▁"), len(token))]
            if splits := [(left, right) for left, right in splits if left in token_ids and right in token_ids]:
                # BPE assigns IDs to merged tokens by descending frequency, and to single characters after them.
                best_split = min(splits, key=lambda split: max(token_ids[part] * (len(part) > 1) for part in split))
                split_ids[token_id] = [token_ids[part] for part in best_split]
        return split_ids
