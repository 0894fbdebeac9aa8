"""The typed inputs and outputs of the three search steps. Imports no torch.

`Array` is the runtime's array type, `torch.Tensor` or `np.ndarray`; `schema.py` instantiates the same types with `str`
to name each field. Shapes use B for texts, K for beams, S for source positions and H for `hidden_size`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from winsum.modeling.search.prefix_table import PrefixHashTable

# `DecoderState.to_tensors()`, each as [B, K, ...]. An element is None if the model does not use it.
type DecoderArrays[Array] = tuple[Array | None, ...]

# The columns of `BeamStepOutput.trace`.
TRACE_SCORE = 0  # cumulative log-probability
TRACE_PARENT = 1  # index of the beam that the candidate extends
TRACE_PACKED_ID = 2
TRACE_AT_WORD_BOUNDARY = 3  # truncating after this token splits no word
TRACE_FINISHED = 4
TRACE_REMAINING = 5  # `BeamState.remaining` after the step


class ConditioningBias[Array](NamedTuple):
    """The contribution of the document vector and the length condition to every decoder step."""

    gate: Array  # [B, 8H]
    output: Array  # [B, generator outputs]


class SourceMemory[Array](NamedTuple):
    """The encoder's projections of the sources."""

    states: Array  # [S, encoded texts, 2H]
    keys: Array | None  # [S, encoded texts, H]; None unless score is "additive"
    token_ids: Array  # [B, S]
    pointer_keys: Array | None  # [B, S, pointer size]; None without a pointer


class DecoderContext[Array](NamedTuple):
    """The decoder's inputs that are constant across steps."""

    memory: SourceMemory[Array]
    source_index: Array  # [B] each text's index on axis 1 of `memory.states` and `memory.keys`
    source_lengths: Array  # [B]
    bias: ConditioningBias[Array]

    def select_rows(self, select: Callable[[Array], Array]) -> "DecoderContext[Array]":
        """Applies `select` to each per-text array. `states` and `keys` are reached through `source_index` instead."""
        memory = self.memory
        return DecoderContext(
            SourceMemory(memory.states, memory.keys, *map_arrays(select, (memory.token_ids, memory.pointer_keys))),
            select(self.source_index),
            select(self.source_lengths),
            map_arrays(select, self.bias),
        )


class EncodeInput[Array](NamedTuple):
    source_ids: Array  # [B, S] packed ids
    source_lengths: Array  # [B]
    length_condition: Array  # [B, 2]
    guidance: Array  # [1]


class EncodeOutput[Array](NamedTuple):
    memory: SourceMemory[Array]
    guided_bias: ConditioningBias[Array]
    unguided_bias: ConditioningBias[Array]
    decoder_state: DecoderArrays[Array]  # K is 1


class BeamState[Array](NamedTuple):
    """The unfinished hypotheses between two steps. K is 1 before the first step."""

    scores: Array  # [B, K] cumulative log-probabilities
    packed_ids: Array  # [B, K] the last token
    partial_word: Array  # [B, K, 4] the fields of `PartialWord`
    history: Array  # [B, K, 2 * capacity + REPEAT_WINDOW + 1] the fields of `WordHistory`, concatenated
    remaining: Array  # [B, 1] hypotheses still to finish; 0 once the text is done
    best_finished_score: Array  # [B, 1]
    decoder_state: DecoderArrays[Array]


class BeamStepOptions[Array](NamedTuple):
    """Only the shapes of `candidate_slots` and `beam_slots` are read: they set the top-k sizes of a traced graph."""

    candidate_slots: Array  # [top-k tokens per hypothesis]
    beam_slots: Array  # [K after the step]
    may_end: Array  # [1] min_length is reached
    is_last_step: Array  # [1]
    no_repeat: Array  # [1]


class BeamStepInput[Array](NamedTuple):
    context: DecoderContext[Array]
    source_prefixes: PrefixHashTable  # keyed by `salt_hash(prefix_hash, context.source_index)`
    options: BeamStepOptions[Array]
    beams: BeamState[Array]


class BeamStepOutput[Array](NamedTuple):
    trace: Array  # [B, 2K, 6] the top K candidates, then the top K that are not the end token; see TRACE_*
    beams: BeamState[Array]


class ScoreInput[Array](NamedTuple):
    context: DecoderContext[Array]
    packed_ids: Array  # [B, 1] the previous token
    target_ids: Array  # [B, 1] packed ids
    decoder_state: DecoderArrays[Array]


class ScoreOutput[Array](NamedTuple):
    log_probs: Array  # [B, 1, 1] of `target_ids`
    decoder_state: DecoderArrays[Array]


def map_arrays[Tree: tuple](function: Callable[[Any], Any], tree: Tree) -> Tree:
    """Applies `function` to each leaf of nested tuples and named tuples. None is passed through."""
    children = [
        map_arrays(function, child) if isinstance(child, tuple) else None if child is None else function(child)
        for child in tree
    ]
    return tuple.__new__(type(tree), children)
