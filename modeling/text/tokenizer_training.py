"""Training a SentencePiece vocabulary, and extending one to a new script."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Container, Iterable

import sentencepiece

from winsum.errors import InputError
from winsum.modeling.text.casing import CASE_MARKERS, split_by_case
from winsum.modeling.text.token_ids import END_ID, FIRST_TEXT_TOKEN_ID, PAD_ID, START_ID, UNKNOWN_ID
from winsum.modeling.text.tokenizer import (
    LINE_BREAK_MARKER,
    MAX_TOKEN_LENGTH,
    NO_SPACE_MARKER,
    PAD_TOKEN,
    Tokenizer,
    add_word_prefix,
)

_MIN_ROW_COUNT = 2  # even a summary's word may be a secret if only one row has it
_MAX_WORD_LENGTH = 100
_NEW_SCRIPT_FRACTION = 0.01  # the vocabulary is extended if a larger fraction of the words needs byte fallback
_BYTE_TOKEN_COUNT = 256


def train_tokenizer(
    rows: Iterable[set[str]], vocab_size: int, word_level: bool = False, private_words: Container[str] = ()
) -> Tokenizer:
    """Trains BPE, or a word-level vocabulary, on each row's unique words. `vocab_size` is an upper bound.

    The lowercase `private_words` contribute only their characters.
    """
    return Tokenizer(_train_sentencepiece(_count_words(rows, word_level, private_words), vocab_size, word_level))


def extend_tokenizer(
    tokenizer: Tokenizer, rows: Iterable[set[str]], max_new_tokens: int, private_words: Container[str] = ()
) -> Tokenizer:
    """Adds tokens for the characters that `tokenizer` lacks, if they are frequent. Existing token IDs are preserved."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    counts = _count_words(rows, word_level=False, private_words=private_words)
    alphabet = set("".join(token for token in tokenizer.tokens if len(token) == 1) + " ▁")
    unseen_counts = Counter(
        {part: count for part, count in counts.items() if not alphabet.issuperset(part.replace(LINE_BREAK_MARKER, ""))}
    )
    proto = ModelProto.FromString(tokenizer.serialized)
    is_bpe = proto.trainer_spec.model_type == proto.trainer_spec.BPE
    if unseen_counts.total() <= _NEW_SCRIPT_FRACTION * counts.total() or not is_bpe:
        return tokenizer
    min_score = min(entry.score for entry in proto.pieces)
    existing_tokens = set(tokenizer.tokens)
    vocab_size = max_new_tokens + len(set("".join(unseen_counts))) + _BYTE_TOKEN_COUNT + FIRST_TEXT_TOKEN_ID
    for entry in ModelProto.FromString(_train_sentencepiece(unseen_counts, vocab_size, word_level=False)).pieces:
        # A token of known characters only would change the segmentation of text that the model was trained on.
        if entry.type == entry.NORMAL and entry.piece not in existing_tokens and not alphabet.issuperset(entry.piece):
            proto.pieces.add(piece=entry.piece, score=min_score - 1 + entry.score)
    return type(tokenizer)(proto.SerializeToString())


def _count_words(rows: Iterable[set[str]], word_level: bool, private_words: Container[str]) -> Counter[str]:
    """Counts the rows that contain each lowercased word.

    For `private_words` and words below `_MIN_ROW_COUNT`, only the characters are counted.
    """
    counts = Counter[str]()
    parts_by_word: dict[str, list[str]] = {}
    for words in rows:
        for word in words.difference(parts_by_word):
            first_part, *other_parts = (part[:_MAX_WORD_LENGTH] for part, _ in split_by_case(word))
            if word.lower() not in private_words:
                parts_by_word[word] = [add_word_prefix(first_part), *([] if word_level else other_parts)]
            elif word_level:
                parts_by_word[word] = []
            else:
                parts_by_word[word] = [add_word_prefix(first_part[0]), *first_part[1:], *"".join(other_parts)]
        counts.update(set(itertools.chain.from_iterable(map(parts_by_word.__getitem__, words))))
    character_counts = Counter[str]()
    for part in [part for part, count in counts.items() if count < _MIN_ROW_COUNT]:
        del counts[part]
        prefix_length = 1 + part.startswith(" ")
        if not word_level and len(part) != prefix_length:
            character_counts.update({part[:prefix_length], *part[prefix_length:]})
    return counts + Counter(
        {character: count for character, count in character_counts.items() if count >= _MIN_ROW_COUNT}
    )


def _train_sentencepiece(counts: Counter[str], vocab_size: int, word_level: bool) -> bytes:
    """Returns the serialized SentencePiece model."""
    output = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            # The first line guarantees a space token, however small the corpus is.
            sentence_iterator=iter([" .\t1", *(f"{part}\t{count}" for part, count in sorted(counts.items()))]),
            input_format="tsv",
            model_writer=output,
            model_type="word" if word_level else "bpe",
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=1.0 if vocab_size > 2 * len(set("".join(counts))) else 0.9995,
            max_sentencepiece_length=MAX_TOKEN_LENGTH,
            user_defined_symbols=[*CASE_MARKERS, f"▁{LINE_BREAK_MARKER}", *[f"▁{NO_SPACE_MARKER}"] * word_level],
            split_by_unicode_script=False,
            split_by_number=False,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            pad_id=PAD_ID,
            pad_piece=PAD_TOKEN,
            unk_id=UNKNOWN_ID,
            bos_id=START_ID,
            eos_id=END_ID,
            minloglevel=2,
        )
    except RuntimeError as error:
        if match := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise InputError(f"--vocab-size {vocab_size} is too small: this data needs at least {match[1]}") from None
        raise
    return output.getvalue()
