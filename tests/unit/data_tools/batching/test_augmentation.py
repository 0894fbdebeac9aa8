"""Word dropout, subword dropout and span masking."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.factories import create_tokenizer
from winsum.data_tools.batching.augmentation import MASK_PACKED_ID, TokenAugmenter, mask_span
from winsum.data_tools.batching.counter_rng import CounterRng
from winsum.data_tools.corpus.synthetic import generate_reviews

TEXTS = [text for text, _ in generate_reviews(60)]
TOKENIZER = create_tokenizer(TEXTS, 500)
WORDS = st.sampled_from(["Marmalade", "DELICIOUS", "neighbour", "McParcel", "tea", "quixotic"])
PHRASES = st.lists(WORDS, min_size=1, max_size=8).map(" ".join)


def augment_texts(texts, summaries, seed, word_dropout=0.0, subword_dropout=0.0):
    sources, targets = (TOKENIZER.encode(side).get_rows() for side in (texts, summaries))
    rng = CounterRng(seed, 0, np.arange(len(texts)))
    return TokenAugmenter(TOKENIZER, word_dropout, subword_dropout)(sources, targets, rng, max(map(len, sources)))


@given(st.lists(PHRASES, min_size=1, max_size=4), st.integers(0, 1000))
def test_subword_dropout_preserves_text_and_copy_alignment(texts, seed):
    sources, targets = augment_texts(texts, texts, seed, subword_dropout=0.5)
    max_length = TOKENIZER.encode(texts).lengths.max()
    assert [TOKENIZER.decode(target) for target in targets] == texts
    assert [source.tolist() for source in sources] == [target[:max_length].tolist() for target in targets]


def test_subword_dropout_splits_only_target_tokens_present_in_source():
    _, (absent, present) = augment_texts(["tea", "the"], ["the"] * 2, 0, subword_dropout=0.999)
    assert (len(absent), len(present)) == (1, 2)


@given(st.lists(PHRASES, min_size=1, max_size=4), st.sampled_from([0.3, 0.999]), st.integers(0, 1000))
def test_word_dropout_removes_entire_words_and_keeps_at_least_one(texts, rate, seed):
    for text, source in zip(texts, augment_texts(texts, texts, seed, word_dropout=rate)[0], strict=True):
        remaining = iter(text.split())
        kept_words = TOKENIZER.decode(source).split()
        assert kept_words and all(word in remaining for word in kept_words)


def test_word_dropout_matches_its_rate():
    kept_token_count = sum(map(len, augment_texts(TEXTS, TEXTS, 0, word_dropout=0.3)[0]))
    assert kept_token_count / len(TOKENIZER.encode(TEXTS).packed_ids) == pytest.approx(0.7, abs=0.04)


@given(st.integers(1, 200), st.integers(0, 1000))
def test_mask_span_target_restores_source(length, seed):
    source, target = mask_span(np.arange(100, 100 + length), *np.random.default_rng(seed).random(3))
    mask_index = source.tolist().index(MASK_PACKED_ID)
    restored = [*source[:mask_index], *target, *source[mask_index + 1 :]]
    assert len(target) and restored == list(range(restored[0], restored[0] + len(restored)))


@given(st.lists(st.integers(0, 59), min_size=1, max_size=9), st.integers(0, 1000))
def test_augmentation_is_independent_of_batch_composition(examples, step):
    rows = TOKENIZER.encode(TEXTS)
    augmenter = TokenAugmenter(TOKENIZER, 0.2, 0.3)

    def augment_sources(indices, step):
        batch = rows.get_rows(indices)
        sources, _ = augmenter(batch, batch, CounterRng(1, step, np.array(indices)), 99)
        return [row.tolist() for row in sources]

    assert augment_sources(examples, step) == [augment_sources([example], step)[0] for example in examples]
    assert augment_sources(range(60), step) != augment_sources(range(60), step + 1)
