"""Constrained decoding: only complete words of the source or the lexicon, and no repetition.

Everything is computed on the device, without host synchronization.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from winsum.modeling.ops.vocab_ops import topk_indices
from winsum.modeling.runtime.precision import upcast_to_fp32
from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.search.prefix_table import PrefixMatch, extend_hash
from winsum.modeling.search.repetition import WordHistory
from winsum.modeling.search.state import BeamStepOptions
from winsum.modeling.text.token_ids import END_ID, FIRST_TEXT_TOKEN_ID

# Violations, by increasing severity. A hypothesis keeps only its candidates of the lowest severity.
_NO_VIOLATION, _EARLY_END, _REPETITION, _INVALID_WORD = range(4)
_VIOLATION_PENALTY = 10.0  # subtracted from the log-probability of a kept candidate that violates a constraint
_MAX_CONSECUTIVE_PUNCTUATION = 8
_MAX_CONSECUTIVE_PUNCTUATION_BEFORE_MIN_LENGTH = 4
_MIN_PROBABILITY = 1e-30


class PartialWord(NamedTuple):
    """The word being generated. Fields are int64: [n, 1] for n hypotheses, and [n, C] for their candidates."""

    prefix_hash: Tensor
    first_token_id: Tensor  # the first token that is not a lone space
    fallback_token_id: Tensor  # a next token that is always valid: END_ID if the word is complete
    may_repeat: Tensor  # 1 if the word is exempt from the REPEAT_WINDOW check


class Candidates(NamedTuple):
    """C candidate tokens for each of n hypotheses."""

    token_ids: Tensor  # [n, C]
    log_probs: Tensor  # [n, C] including penalties; -inf for a rejected candidate
    starts_word: Tensor  # [n, C]
    at_word_boundary: Tensor  # [n, C] truncating after the candidate splits no word of the source
    partial_words: Tensor  # [n, C, 4] the `PartialWord` after each candidate
    history: Tensor  # [n, ...] the `WordHistory` for candidates that continue the current word
    extended_history: Tensor  # [n, ...] the same for candidates that start a new word

    def gather_word_state(self, parent_rows: Tensor, candidate_index: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `BeamState.partial_word` and `BeamState.history` for the selected candidates.

        Both arguments are [B, K]: `parent_rows` indexes the n hypotheses, `candidate_index` the n * C candidates.
        """
        starts_word = self.starts_word.flatten()[candidate_index][..., None]
        history = torch.where(starts_word, self.extended_history[parent_rows], self.history[parent_rows])
        return self.partial_words.flatten(0, 1)[candidate_index], history


def score_candidates(
    probabilities: Tensor,
    word: PartialWord,
    history: WordHistory,
    lookup_in_source: Callable[[Tensor], PrefixMatch],
    tables: ConstraintTables,
    options: BeamStepOptions[Tensor],
) -> Candidates:
    """Applies the constraints to the top-k tokens of `probabilities` [n, vocab_size] and to the fallback token.

    `lookup_in_source` looks up prefix hashes [n, C] in each hypothesis's source.
    """
    top_token_ids = topk_indices(probabilities, options.candidate_slots.shape[0])
    token_ids = torch.cat([top_token_ids, word.fallback_token_id], 1)
    is_end = token_ids == END_ID
    starts_word = tables.starts_word[token_ids]
    prefix_hash = extend_hash(word.prefix_hash * ~starts_word, token_ids)

    # Lexical constraint: a candidate must give a known prefix, and may start a word only after a complete one.
    all_true = torch.ones_like(starts_word)
    in_source = lookup_in_source(prefix_hash)
    if tables.lexicon is None:
        in_lexicon = in_source._replace(exists=all_true, is_word=all_true, is_marked=all_true)
    else:
        in_lexicon = tables.lexicon.lookup_keys(prefix_hash)
    continues_in_source = in_source.next_token_id > 0
    next_token_id = torch.where(continues_in_source, in_source.next_token_id, in_lexicon.next_token_id)
    is_known_prefix = (in_source.exists | in_lexicon.exists) & (token_ids >= FIRST_TEXT_TOKEN_ID)
    is_valid = (is_end | is_known_prefix) & ((word.fallback_token_id == END_ID) | ~starts_word)
    is_valid = is_valid & torch.cat([top_token_ids != word.fallback_token_id, all_true[:, :1]], 1)  # deduplicate

    # Repetition blocking. For a candidate that starts a word, the current word is part of the history.
    extended_history = history.append_word(word.prefix_hash, word.first_token_id, word.may_repeat > 0, tables)
    first_token_id = torch.where(starts_word | tables.is_space[word.first_token_id], token_ids, word.first_token_id)
    # Numbers are exempt, because blocking one of their tokens would change their value.
    is_number = tables.is_digit[torch.where(tables.is_space[first_token_id], next_token_id, first_token_id)]
    is_blockable = tables.is_alphanumeric[first_token_id] & ~is_number
    # A word is blocked at the token that determines it uniquely: "in" may follow "in" as a prefix of "India".
    unique_word_hash = torch.where(
        in_source.exists, in_source.unique_word_hash, in_lexicon.unique_word_hash * ~in_lexicon.is_word
    )
    queried_hashes = torch.cat([prefix_hash, unique_word_hash], 1)
    blocked_at_start = extended_history.find_blocked_words(queried_hashes, options.no_repeat).unflatten(1, (2, -1))
    blocked_mid_word = history.find_blocked_words(queried_hashes, options.no_repeat).unflatten(1, (2, -1))
    is_blocked = (blocked_at_start & starts_word[:, None]) | (blocked_mid_word & ~starts_word[:, None])
    prefix_is_blocked, completion_is_blocked = (is_blocked & is_blockable[:, None]).unbind(1)
    is_repetition = (prefix_is_blocked & ~continues_in_source) | completion_is_blocked

    at_punctuation_limit = extended_history.punctuation_count >= torch.where(
        options.may_end, _MAX_CONSECUTIVE_PUNCTUATION, _MAX_CONSECUTIVE_PUNCTUATION_BEFORE_MIN_LENGTH
    )
    repeats_terminator = (prefix_hash == word.prefix_hash) & tables.ends_sentence[token_ids]  # "..." is one word
    starts_punctuation = starts_word & ~tables.is_alphanumeric[token_ids]
    is_repetition = is_repetition | ((at_punctuation_limit | repeats_terminator) & starts_punctuation)

    # An infrequent lexicon word that is a prefix of a source word is an incomplete copy: "marsh" of "marshmallows".
    is_complete = in_source.is_word | (in_lexicon.is_word & (in_lexicon.is_marked | ~in_source.exists))
    is_complete = is_complete & ~(prefix_is_blocked & continues_in_source)
    next_word = PartialWord(
        prefix_hash,
        first_token_id,
        fallback_token_id=torch.where(is_complete, END_ID, next_token_id),
        may_repeat=(in_source.is_marked | tables.is_unspaced[first_token_id]).long(),
    )

    end_violation = torch.where(options.may_end, _NO_VIOLATION, _EARLY_END)
    violation = torch.where(is_valid, torch.where(is_end, end_violation, _REPETITION * is_repetition), _INVALID_WORD)
    return Candidates(
        token_ids,
        _penalize_violations(probabilities.gather(1, token_ids), violation, is_valid),
        starts_word,
        at_word_boundary=is_complete & ~continues_in_source,
        partial_words=torch.stack([*next_word], -1),
        history=history.to_tensor(),
        extended_history=extended_history.to_tensor(),
    )


def _penalize_violations(probabilities: Tensor, violation: Tensor, is_valid: Tensor) -> Tensor:
    """Returns log-probabilities, with -inf for all but each row's least severe valid candidates. All are [n, C]."""
    probabilities = upcast_to_fp32(probabilities)
    # Unlike clamp, where() also replaces the NaN of a diverged model.
    log_probs = torch.where(probabilities > _MIN_PROBABILITY, probabilities, _MIN_PROBABILITY).log()
    is_rejected = ~is_valid | (violation > violation.amin(1, keepdim=True))
    return (log_probs - _VIOLATION_PENALTY * (violation > _NO_VIOLATION)).masked_fill(is_rejected, -torch.inf)
