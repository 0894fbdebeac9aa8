"""Lookup tables for constrained decoding, derived from the tokenizer and the lexicon. Imports no torch."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from winsum.modeling.search.prefix_table import HashedWords, PrefixHashTable
from winsum.modeling.text.lexicon import Lexicon
from winsum.modeling.text.token_ids import FIRST_TEXT_TOKEN_ID, FORM_COUNT
from winsum.modeling.text.tokenizer import Tokenizer
from winsum.modeling.text.words import HONORIFICS, is_unspaced

_DIGIT_PATTERN = re.compile(r"\d|<0x3\d>")
_FREQUENT_WORD_COUNT = 1000


class SourceWords(NamedTuple):
    """The words of a batch of sources."""

    prefixes: PrefixHashTable  # marks the words that their source repeats at a distance of 1 or 2
    word_counts: list[int]  # per source, without punctuation
    unknown_word_counts: list[int]  # per source, words that are not in the lexicon


class ConstraintTables(NamedTuple):
    """Boolean token properties [vocab_size] and word tables, as NumPy arrays or as tensors."""

    starts_word: Any
    is_space: Any  # a lone space token, which character or byte tokens continue
    is_alphanumeric: Any  # a word that starts with this token is not punctuation; true for space and byte tokens too
    is_digit: Any
    is_unspaced: Any  # in a script that is written without spaces
    ends_sentence: Any
    honorific_hashes: Any  # word hashes
    function_word_hashes: Any  # word hashes, including the honorifics
    lexicon: PrefixHashTable | None  # words allowed for any source, with the frequent ones marked; None allows all

    @classmethod
    def from_tokenizer(cls, tokenizer: Tokenizer, lexicon: Lexicon) -> "ConstraintTables":
        properties = [
            (
                token_id >= FIRST_TEXT_TOKEN_ID and not text,
                token_id >= FIRST_TEXT_TOKEN_ID and (not text or text[0].isalnum() or text.startswith("<0x")),
                bool(_DIGIT_PATTERN.match(text)),
                bool(is_unspaced(text)),
                text != "" and text[-1] in tokenizer.sentence_terminators,
            )
            for token_id, text in enumerate(tokenizer.get_token_texts())
        ]
        is_space, is_alphanumeric, is_digit, unspaced, ends_sentence = np.array(properties).T.copy()

        def hash_words(words: Sequence[str]) -> HashedWords:
            token_ids = tokenizer.encode_words(words).astype(np.int64) // FORM_COUNT
            return HashedWords.from_tokens(token_ids, np.append(True, tokenizer.is_word_start[token_ids[1:]]))

        # If a word's tokens depend on the adjacent punctuation, words cannot be enumerated, so all are allowed.
        lexicon_table = None
        if (lexicon_words := lexicon.words + lexicon.names) and tokenizer.has_context_free_words:
            words = hash_words(lexicon_words)
            is_frequent_word = words.is_word_end & (words.word_index < _FREQUENT_WORD_COUNT)
            lexicon_table = PrefixHashTable.from_words(words, marked=is_frequent_word)
        return cls(
            starts_word=tokenizer.is_word_start,
            is_space=is_space,
            is_alphanumeric=is_alphanumeric,
            is_digit=is_digit,
            is_unspaced=unspaced,
            ends_sentence=ends_sentence,
            honorific_hashes=hash_words([*HONORIFICS]).word_hashes,
            function_word_hashes=hash_words([*HONORIFICS, *lexicon.function_words]).word_hashes,
            lexicon=lexicon_table,
        )

    def index_source_words(self, sources: Sequence[np.ndarray], capacity: int) -> SourceWords:
        """Indexes the words of `sources`, which are packed ids. `capacity` is as in `PrefixHashTable.from_words`."""
        token_ids = np.concatenate(sources).astype(np.int64) // FORM_COUNT
        source_of_token = np.repeat(np.arange(len(sources)), list(map(len, sources)))
        is_word_start = self.starts_word[token_ids] | np.append(True, source_of_token[1:] != source_of_token[:-1])
        words = HashedWords.from_tokens(token_ids, is_word_start)
        source_of_word = source_of_token[is_word_start]
        hashes = words.word_hashes

        # The summary may repeat a word that the source repeats: "Bora Bora", "step by step", "Johnson & Johnson".
        continues_sentence = ~self.ends_sentence[token_ids[words.is_word_end]]
        is_repeated = np.zeros(len(hashes), bool)
        is_repeated[1:] = (hashes[1:] == hashes[:-1]) & (source_of_word[1:] == source_of_word[:-1])
        is_repeated[2:] |= (
            (hashes[2:] == hashes[:-2]) & (source_of_word[2:] == source_of_word[:-2]) & continues_sentence[1:-1]
        )

        is_counted = (self.starts_word & self.is_alphanumeric)[token_ids[is_word_start]]
        is_unknown = np.zeros_like(is_counted)
        if self.lexicon is not None:
            is_unknown = is_counted & ~self.lexicon.lookup_keys(hashes).is_word
        return SourceWords(
            prefixes=PrefixHashTable.from_words(words, is_repeated[words.word_index], source_of_token, capacity),
            word_counts=np.bincount(source_of_word[is_counted], minlength=len(sources)).tolist(),
            unknown_word_counts=np.bincount(source_of_word[is_unknown], minlength=len(sources)).tolist(),
        )
