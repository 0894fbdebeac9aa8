"""The ROUGE-like reward of sequence-level tuning, computed from token ids on the model's device."""

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn import functional

from winsum.modeling.batch import unpack_token_ids
from winsum.modeling.text.token_ids import FIRST_TEXT_TOKEN_ID
from winsum.trainer.evaluation.metrics import tokenize_words

_BIGRAM_WEIGHT = 2.0  # with a lower weight, ROUGE-1 rises and word order degrades
_RECALL_WEIGHT = 0.55  # ROUGE's 0.5 favours summaries shorter than the references
_HASH_MULTIPLIER = 1_000_003


class OverlapReward:
    """The weighted sum of the unigram and bigram F-measures of words. A repeated n-gram counts once.

    A word is a hash of its tokens' stems, so a word of several tokens matches only with the same segmentation,
    and a token with inner punctuation, such as "don't", counts as one word.
    """

    def __init__(self, token_texts: list[str], is_word_start: np.ndarray, device: torch.device) -> None:
        stems = [" ".join(tokenize_words(text)) for text in token_texts]
        hashes = np.array([xxhash.xxh3_64_intdigest(stem.encode()) if stem else 0 for stem in stems], np.uint64)
        hashes[:FIRST_TEXT_TOKEN_ID] = 0
        self._token_hashes = torch.tensor(hashes.view(np.int64), device=device)  # 0 for punctuation and special tokens
        self._is_word_start = torch.tensor(is_word_start, device=device)

    def __call__(self, references: Tensor, samples: Tensor) -> Tensor:
        """Padded packed ids [B, T] and [B, K, T'] -> rewards [B, K]."""
        reference_words, reference_length = self._hash_words(references[:, None])
        sample_words, sample_length = self._hash_words(samples)
        mean_length = _RECALL_WEIGHT * reference_length + (1 - _RECALL_WEIGHT) * sample_length
        unigram_count = _count_common_ngrams(reference_words, sample_words)
        bigram_count = _count_common_ngrams(_hash_bigrams(reference_words), _hash_bigrams(sample_words))
        return unigram_count / mean_length.clamp(min=1) + _BIGRAM_WEIGHT * bigram_count / (mean_length - 1).clamp(min=1)

    def _hash_words(self, packed_ids: Tensor) -> tuple[Tensor, Tensor]:
        """[..., T] -> the hashes of the words [..., T], padded with 0, and their number [...]."""
        token_ids = unpack_token_ids(packed_ids)
        token_hashes = self._token_hashes[token_ids]
        in_word = token_hashes != 0
        starts_word = in_word & (self._is_word_start[token_ids] | ~functional.pad(in_word[..., :-1], (1, 0)))
        position = torch.arange(token_ids.shape[-1], device=token_ids.device)
        offset_in_word = position - (position * starts_word).cummax(-1).values
        word_index = (starts_word.cumsum(-1) - 1).clamp(min=0)
        word_hashes = torch.zeros_like(token_hashes).scatter_add_(
            -1, word_index, token_hashes * (2 * offset_in_word + 1)
        )
        return word_hashes, starts_word.sum(-1)


def _hash_bigrams(word_hashes: Tensor) -> Tensor:
    return (word_hashes[..., :-1] * _HASH_MULTIPLIER + word_hashes[..., 1:]) * (word_hashes[..., 1:] != 0)


def _count_common_ngrams(reference: Tensor, samples: Tensor) -> Tensor:
    """Hashes [B, 1, T] and [B, K, T'] -> [B, K], the sizes of the set intersections."""
    is_repeated = (reference[..., :, None] == reference[..., None, :]).tril(-1).any(-1)
    is_in_sample = (reference[..., :, None] == samples[..., None, :]).any(-1)
    return (is_in_sample & ~is_repeated & (reference != 0)).sum(-1)
