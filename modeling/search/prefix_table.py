"""A hash table of word prefixes, which serves as a trie for constrained decoding. Imports no torch.

A word or prefix is represented by the 64-bit polynomial rolling hash of its token ids. Tables are built in NumPy.
Lookups use only operators that NumPy, torch and ONNX share, so they run on all three.
"""

from typing import Any, NamedTuple

import numpy as np

_HASH_BASE = 0x2545F4914F6CDD1D
# The modular inverse as a signed int64, since int64 arithmetic wraps modulo 2 ** 64.
_HASH_BASE_INVERSE = (pow(_HASH_BASE, -1, 1 << 64) + (1 << 63)) % (1 << 64) - (1 << 63)
_SOURCE_SALT = 0x5851F42D4C957F2D
# The probe length is rounded up to a multiple of this. Larger buckets are rare, so most tables have the same shape.
_PROBE_LENGTH_MULTIPLE = 8


def extend_hash(prefix_hash: Any, token_ids: Any) -> Any:
    """Returns the hash of the prefix followed by one token. The empty prefix has hash 0."""
    return prefix_hash * _HASH_BASE + (token_ids + 1)


def salt_hash(prefix_hash: Any, source_index: Any) -> Any:
    """Returns the key of `prefix_hash` in a table that is shared by all sources of a batch."""
    return prefix_hash + source_index * _SOURCE_SALT


class HashedWords(NamedTuple):
    """N tokens, segmented into W words."""

    token_ids: np.ndarray  # [N]
    word_index: np.ndarray  # [N] index of the word that contains the token
    prefix_hashes: np.ndarray  # [N] hash of that word up to and including the token
    is_word_end: np.ndarray  # [N]
    word_hashes: np.ndarray  # [W]

    @classmethod
    def from_tokens(cls, token_ids: np.ndarray, is_word_start: np.ndarray) -> "HashedWords":
        """Vectorizes `extend_hash` with prefix sums. Both arguments are [N], and is_word_start[0] must be true."""
        powers, inverse_powers = np.full((2, len(token_ids)), [[_HASH_BASE], [_HASH_BASE_INVERSE]]).cumprod(1)
        word_index = is_word_start.cumsum() - 1
        is_word_end = np.append(is_word_start[1:], True)
        terms = (token_ids + 1) * inverse_powers
        sums = terms.cumsum()
        prefix_hashes = (sums - (sums - terms)[is_word_start][word_index]) * powers
        return cls(token_ids, word_index, prefix_hashes, is_word_end, prefix_hashes[is_word_end])


class PrefixMatch(NamedTuple):
    """The result of a lookup. Each field has the shape of the keys, and is 0 for a key that is not in the table."""

    exists: Any
    is_word: Any  # the prefix is a complete word
    unique_word_hash: Any  # hash of the only word with this prefix; 0 if there are several
    next_token_id: Any  # a token that extends the prefix; 0 if there is none
    is_marked: Any  # `marked` was true for at least one occurrence of the prefix


class PrefixHashTable(NamedTuple):
    """A hash table whose buckets are stored contiguously. Slot 0 is all zeros, and is the result of a miss."""

    keys: Any  # [slots]
    entries: Any  # [slots, 4] the fields of `PrefixMatch` after `exists`
    bucket_starts: Any  # [buckets] first slot of each bucket
    bucket_count: Any  # [1]
    probe_offsets: Any  # [probe_length] 0, 1, ..., covering the largest bucket

    @classmethod
    def from_words(
        cls, words: HashedWords, marked: np.ndarray, source_index: np.ndarray | int = 0, capacity: int = 0
    ) -> "PrefixHashTable":
        """Inserts every prefix of `words`. `marked` and `source_index` are [N], one value per token.

        Tables with the same `capacity`, in tokens, have the same shapes. The default fits the distinct prefixes.
        """
        keys = salt_hash(words.prefix_hashes, source_index)
        key_order = keys.argsort()
        keys = keys[key_order]
        group_starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))

        word_hashes = words.word_hashes[words.word_index]
        next_token_ids = np.append(words.token_ids[1:], 0) * ~words.is_word_end
        values = np.stack([words.is_word_end, word_hashes, next_token_ids, marked, ~word_hashes], 1)
        values = np.maximum.reduceat(values[key_order], group_starts)
        values[:, 1] *= values[:, 1] == ~values[:, 4]  # ~max(~hash) is min(hash); the word is unique if min == max

        capacity = capacity or len(group_starts)
        bucket_count = 2 * capacity + 1
        bucket_index = keys[group_starts] % bucket_count
        bucket_order = bucket_index.argsort()
        bucket_sizes = np.bincount(bucket_index, minlength=bucket_count)
        probe_offsets = np.arange(-(-bucket_sizes.max() // _PROBE_LENGTH_MULTIPLE) * _PROBE_LENGTH_MULTIPLE)

        slot_keys = np.zeros(1 + capacity + len(probe_offsets), np.int64)
        entries = np.zeros((len(slot_keys), 4), np.int64)
        slot_keys[1 : 1 + len(bucket_order)] = keys[group_starts[bucket_order]]
        entries[1 : 1 + len(bucket_order)] = values[bucket_order, :4]
        bucket_starts = 1 + bucket_sizes.cumsum() - bucket_sizes
        return cls(slot_keys, entries, bucket_starts, np.array([bucket_count]), probe_offsets)

    def lookup_keys(self, keys: Any) -> PrefixMatch:
        """`keys` is an int64 array or tensor of any shape."""
        probed_slots = self.bucket_starts[keys % self.bucket_count][..., None] + self.probe_offsets
        slot = ((self.keys[probed_slots] == keys[..., None]) * probed_slots).sum(-1)
        entries = self.entries[slot]
        return PrefixMatch(slot > 0, entries[..., 0] > 0, entries[..., 1], entries[..., 2], entries[..., 3] > 0)
