"""Word-level n-gram blocking. Words are hashes, and word lists are left-padded with 0."""

from typing import NamedTuple

import torch
from torch import Tensor

from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.text.words import REPEAT_WINDOW


class WordHistory(NamedTuple):
    """The completed words of n hypotheses."""

    word_hashes: Tensor  # [n, capacity] without punctuation
    match_lengths: Tensor  # [n, capacity] length of the history's suffix that also occurs directly before each word
    recent_hashes: Tensor  # [n, REPEAT_WINDOW] the current sentence's last words; 0 for one that may be repeated
    punctuation_count: Tensor  # [n, 1] since the last word

    @classmethod
    def from_tensor(cls, concatenated: Tensor) -> "WordHistory":
        """The inverse of `to_tensor`."""
        word_hashes, match_lengths = concatenated[:, : -REPEAT_WINDOW - 1].unflatten(1, (2, -1)).unbind(1)
        return cls(word_hashes, match_lengths, concatenated[:, -REPEAT_WINDOW - 1 : -1], concatenated[:, -1:])

    def to_tensor(self) -> Tensor:
        """Returns [n, 2 * capacity + REPEAT_WINDOW + 1]."""
        return torch.cat(self, 1)

    def append_word(
        self, word_hash: Tensor, first_token_id: Tensor, may_repeat: Tensor, tables: ConstraintTables
    ) -> "WordHistory":
        """Returns the history after one word or punctuation mark. The tensor arguments are [n, 1].

        `may_repeat` exempts the word from the REPEAT_WINDOW check, but not from n-gram blocking.
        """
        is_word = tables.is_alphanumeric[first_token_id]
        previous_hash = self.word_hashes[:, -1:]
        word_hashes = torch.where(is_word, torch.cat([self.word_hashes[:, 1:], word_hash], 1), self.word_hashes)
        match_lengths = torch.where(
            is_word, (self.word_hashes == word_hash) * (self.match_lengths + 1), self.match_lengths
        )
        # A function word is blocked only directly after itself, so it leaves the window after one position.
        retained_hash = self.recent_hashes[:, -1:] * _is_not_in(previous_hash, tables.function_word_hashes)
        ends_sentence = tables.ends_sentence[first_token_id] & _is_not_in(previous_hash, tables.honorific_hashes)
        recent_hashes = torch.where(
            is_word,
            torch.cat([self.recent_hashes[:, 1:-1], retained_hash, word_hash * ~may_repeat], 1),
            self.recent_hashes * ~ends_sentence,
        )
        return WordHistory(word_hashes, match_lengths, recent_hashes, (self.punctuation_count + 1) * ~is_word)

    def find_blocked_words(self, word_hashes: Tensor, no_repeat: Tensor) -> Tensor:
        """Returns which of `word_hashes` [n, C] would repeat a recent word or an n-gram of `no_repeat` words."""
        ngram_completions = self.word_hashes * (self.match_lengths >= no_repeat - 1)
        blocked_hashes = torch.cat([ngram_completions, self.recent_hashes], 1) * (no_repeat > 0)
        return (word_hashes[..., None] == blocked_hashes[:, None]).any(-1) & (word_hashes != 0)


def _is_not_in(word_hash: Tensor, word_hashes: Tensor) -> Tensor:
    """Maps `word_hash` [n, 1] and the set `word_hashes` [W] to [n, 1]."""
    return ~(word_hash == word_hashes).any(-1, keepdim=True)
