import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.factories import create_tokenizer
from winsum.modeling.batch import pad_pairs
from winsum.trainer.evaluation.metrics import tokenize_words
from winsum.trainer.stages.reward import OverlapReward

WORDS = ["great", "Great", "dog", "dogs", "love", "loved", "tea", "!", ",", "eat-it", "aget", "gate"]
TOKENIZER = create_tokenizer([" ".join(WORDS[:-2])] * 5)  # splits the last two words into several tokens
REWARD = OverlapReward(TOKENIZER.get_token_texts(), TOKENIZER.is_word_start, torch.device("cpu"))
TEXTS = st.lists(st.sampled_from(WORDS), min_size=1, max_size=7).map(" ".join)


def compute_string_reward(reference, sample):
    reference_words, sample_words = map(tokenize_words, (reference, sample))
    mean_length = 0.55 * len(reference_words) + 0.45 * len(sample_words)
    unigram_count = len(set(reference_words) & set(sample_words))
    bigram_count = len(set(itertools.pairwise(reference_words)) & set(itertools.pairwise(sample_words)))
    return unigram_count / max(1, mean_length) + 2 * bigram_count / max(1, mean_length - 1)


@settings(max_examples=60)
@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=4))
def test_reward_on_token_ids_equals_reward_on_stemmed_words(reference, samples):
    rows = TOKENIZER.encode([reference, *samples]).get_rows()
    packed_ids = torch.from_numpy(pad_pairs([np.array([99])], rows).target_ids)
    expected = [compute_string_reward(reference, sample) for sample in samples]
    assert REWARD(packed_ids[:1], packed_ids[None, 1:])[0].tolist() == pytest.approx(expected)
