"""The host side of beam search: it launches steps, drops finished texts and assembles hypotheses. Imports no torch."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from winsum.modeling.runtime.shapes import round_up
from winsum.modeling.search.runtime import SearchRuntime
from winsum.modeling.search.state import (
    TRACE_AT_WORD_BOUNDARY,
    TRACE_FINISHED,
    TRACE_PACKED_ID,
    TRACE_PARENT,
    TRACE_REMAINING,
    TRACE_SCORE,
    BeamState,
    BeamStepInput,
    BeamStepOptions,
    DecoderContext,
    EncodeInput,
    ScoreInput,
    map_arrays,
)
from winsum.modeling.settings import LENGTH_CONDITIONS, SearchSettings
from winsum.modeling.text.token_ids import END_ID, FORM_COUNT, START_ID, pad_rows, pad_sources
from winsum.modeling.text.words import REPEAT_WINDOW

GPU_SYNC_INTERVAL = 4  # decoder steps between two host synchronizations
# Candidates per hypothesis in addition to beam_size, to replace those that the constraints reject.
_EXTRA_CANDIDATES = 3
_EXTRA_CANDIDATES_BEFORE_MIN_LENGTH = 12
_INITIAL_HISTORY_CAPACITY = 16  # in words; doubled when the length exceeds it


class Hypothesis(NamedTuple):
    score: float  # log-probability / length ** length_penalty
    packed_ids: list[int]  # without the end token
    truncated: bool  # stopped at max_length
    ends_at_word_boundary: bool = True  # read only if `truncated`


class BeamSearch:
    """Beam search over one batch. The constructor encodes `sources`, which are non-empty arrays of packed ids."""

    def __init__(self, runtime: SearchRuntime, sources: Sequence[np.ndarray], settings: SearchSettings) -> None:
        self._runtime = runtime
        self._settings = settings
        self._text_count = len(sources)
        self._row_count = round_up(len(sources), 1) if runtime.static_shapes else len(sources)
        sources = [*sources, *[sources[-1]] * (self._row_count - len(sources))]
        source_ids, source_lengths = pad_sources(sources, runtime.static_shapes)

        source_words = runtime.tables.index_source_words(sources, source_ids.size if runtime.static_shapes else 0)
        self._source_prefixes = source_words.prefixes
        self.word_counts = source_words.word_counts[: self._text_count]
        self.unknown_word_counts = source_words.unknown_word_counts[: self._text_count]

        length_condition = np.full((self._row_count, 2), LENGTH_CONDITIONS[settings.length], np.float32)
        guidance = np.array([settings.guidance], np.float32)
        inputs = map_arrays(runtime.to_device, EncodeInput(source_ids, source_lengths, length_condition, guidance))
        self._encoded = runtime.steps.encode_sources(inputs)
        source_index = runtime.to_device(np.arange(self._row_count))
        self._context = DecoderContext(
            self._encoded.memory, source_index, inputs.source_lengths, self._encoded.guided_bias
        )
        self._start_ids = runtime.to_device(np.full((self._row_count, 1), START_ID * FORM_COUNT))

    def find_hypotheses(self) -> list[list[Hypothesis]]:
        """Returns the finished hypotheses of each text, unsorted."""
        runtime = self._runtime
        settings = self._settings
        context = self._context
        source_prefixes = map_arrays(runtime.to_device, self._source_prefixes)
        beams = self._create_initial_beams()
        history_capacity = _INITIAL_HISTORY_CAPACITY
        no_repeat = runtime.to_device(np.array([settings.no_repeat]))
        # Cached, so that a CUDA graph receives the same tensors again and does not copy them.
        get_options = functools.cache(functools.partial(self._create_step_options, no_repeat))
        text_indices = np.arange(self._row_count)  # the text that each row decodes
        collector = _HypothesisCollector(self._row_count, settings.length_penalty)
        pending_traces = []
        for length in range(1, settings.max_length + 1):
            if length > history_capacity:
                beams = beams._replace(history=self._double_history_capacity(beams.history, history_capacity))
                history_capacity *= 2
            is_last_step = length == settings.max_length
            options = get_options(beams.scores.shape[1], length > settings.min_length, is_last_step)
            trace, beams = runtime.steps.run_beam_step(BeamStepInput(context, source_prefixes, options, beams))
            pending_traces.append(trace)
            if runtime.on_gpu and length % GPU_SYNC_INTERVAL and not is_last_step:
                continue

            traces = runtime.concatenate_on_host(pending_traces)
            start = 0
            for trace in pending_traces:
                collector.append_step(text_indices, traces[:, start : start + trace.shape[1]])
                start += trace.shape[1]
            pending_traces = []
            is_active = traces[:, -1, TRACE_REMAINING] > 0
            if not np.count_nonzero(is_active):  # faster than any() on small arrays
                break
            text_indices, context, beams = self._compact_batch(is_active, text_indices, context, beams)
        return collector.finished[: self._text_count]

    def compute_mean_log_probs(self, summaries: Sequence[list[int]]) -> list[float]:
        """Scores one summary per text: the mean log-probability of its packed ids and END_ID, without guidance.

        The lengths are known in advance, so the host synchronizes only when the batch shrinks.
        """
        runtime = self._runtime
        summaries = [*summaries, *[[]] * (self._row_count - len(summaries))]
        lengths = np.array([len(summary) + 1 for summary in summaries])
        step_count = int(lengths.max())
        targets = pad_rows([[*summary, END_ID * FORM_COUNT] for summary in summaries], step_count)
        context = self._context._replace(bias=self._encoded.unguided_bias)
        previous_ids = self._start_ids
        decoder_state = self._encoded.decoder_state
        text_indices = np.arange(self._row_count)
        log_prob_sums = np.zeros(self._row_count)
        pending_log_probs = []
        for length in range(1, step_count + 1):
            target_ids = runtime.to_device(targets[text_indices, length - 1, None])
            log_probs, decoder_state = runtime.steps.score_targets(
                ScoreInput(context, previous_ids, target_ids, decoder_state)
            )
            pending_log_probs.append(log_probs)
            next_indices = text_indices[:0]
            if length < step_count:
                is_active = lengths[text_indices] > length
                next_indices, context, (previous_ids, decoder_state) = self._compact_batch(
                    is_active, text_indices, context, (target_ids, decoder_state)
                )
            if len(next_indices) < len(text_indices):
                is_scored = np.arange(length - len(pending_log_probs), length) < lengths[text_indices, None]
                step_log_probs = runtime.concatenate_on_host(pending_log_probs)[..., 0]
                log_prob_sums[text_indices] += np.where(is_scored, step_log_probs, 0).sum(1)
                text_indices = next_indices
                pending_log_probs = []
        return (log_prob_sums / lengths)[: self._text_count].tolist()

    def _create_initial_beams(self) -> BeamState:
        """Returns one empty hypothesis per text."""
        to_device = self._runtime.to_device
        shape = (self._row_count, 1)
        return BeamState(
            scores=to_device(np.zeros(shape, np.float32)),
            packed_ids=self._start_ids,
            partial_word=to_device(np.full((*shape, 4), (0, 0, END_ID, 1))),  # an empty, complete `PartialWord`
            history=to_device(np.zeros((*shape, 2 * _INITIAL_HISTORY_CAPACITY + REPEAT_WINDOW + 1), np.int64)),
            remaining=to_device(np.full(shape, self._settings.beam_size)),
            best_finished_score=to_device(np.full(shape, -np.inf, np.float32)),
            decoder_state=self._encoded.decoder_state,
        )

    def _create_step_options(
        self, no_repeat: Any, beam_count: int, may_end: bool, is_last_step: bool
    ) -> BeamStepOptions:
        to_device = self._runtime.to_device
        beam_size = self._settings.beam_size
        vocab_size = len(self._runtime.tables.starts_word)
        top_k = min(beam_size + (_EXTRA_CANDIDATES if may_end else _EXTRA_CANDIDATES_BEFORE_MIN_LENGTH), vocab_size)
        return BeamStepOptions(
            candidate_slots=to_device(np.zeros(top_k, bool)),
            beam_slots=to_device(np.zeros(min(beam_size, beam_count * (top_k + 1)), bool)),  # + 1: the fallback token
            may_end=to_device(np.array([may_end])),
            is_last_step=to_device(np.array([is_last_step])),
            no_repeat=no_repeat,
        )

    def _compact_batch[State: tuple](
        self, is_active: np.ndarray, text_indices: np.ndarray, context: DecoderContext, state: State
    ) -> tuple[np.ndarray, DecoderContext, State]:
        """Drops inactive rows, keeping as many as pad the batch to a size from `round_up`."""
        row_count = round_up(int(np.count_nonzero(is_active)), 2)
        if self._runtime.static_shapes or row_count >= len(text_indices):
            return text_indices, context, state
        rows = np.argsort(~is_active, kind="stable")[:row_count]
        select = functools.partial(self._runtime.select_rows, rows=self._runtime.to_device(rows))
        return text_indices[rows], context.select_rows(select), map_arrays(select, state)

    def _double_history_capacity(self, history: Any, capacity: int) -> Any:
        """Left-pads `word_hashes` and `match_lengths` of the concatenated `WordHistory` with `capacity` zeros each."""
        host_history = self._runtime.concatenate_on_host([history])
        return self._runtime.to_device(np.insert(host_history, [0] * capacity + [capacity] * capacity, 0, axis=2))


class _HypothesisCollector:
    """Reconstructs the token sequences from the backpointers in each step's trace."""

    def __init__(self, text_count: int, length_penalty: float) -> None:
        self.finished: list[list[Hypothesis]] = [[] for _ in range(text_count)]
        self._length_penalty = length_penalty
        self._sequences = np.zeros((text_count, 1, 0), np.int32)  # [text_count, K, length] of the unfinished beams

    def append_step(self, text_indices: np.ndarray, trace: np.ndarray) -> None:
        """`trace` [B, 2K, 6] is `BeamStepOutput.trace` for the texts `text_indices` [B]."""
        beam_count = trace.shape[1] // 2
        backpointers = trace[..., TRACE_PARENT : TRACE_PACKED_ID + 1].astype(np.int32)  # [B, 2K, (parent, packed id)]
        parent_sequences = self._sequences[text_indices[:, None], backpointers[..., 0]]
        sequences = np.concatenate([parent_sequences, backpointers[..., 1:]], 2)
        finished = trace[:, :beam_count, TRACE_FINISHED].nonzero()
        if len(finished[0]):
            self._add_finished(text_indices[finished[0]], trace[finished], sequences[finished])
        self._sequences = np.zeros((len(self.finished), beam_count, sequences.shape[2]), np.int32)
        self._sequences[text_indices] = sequences[:, beam_count:]

    def _add_finished(self, text_indices: np.ndarray, entries: np.ndarray, sequences: np.ndarray) -> None:
        """Records n hypotheses from `text_indices` [n], trace `entries` [n, 6] and `sequences` [n, length]."""
        for text_index, entry, packed_ids in zip(
            text_indices.tolist(), entries.tolist(), sequences.tolist(), strict=True
        ):
            score = entry[TRACE_SCORE] / len(packed_ids) ** self._length_penalty
            truncated = packed_ids[-1] // FORM_COUNT != END_ID
            at_word_boundary = bool(entry[TRACE_AT_WORD_BOUNDARY])
            summary_ids = packed_ids if truncated else packed_ids[:-1]
            self.finished[text_index].append(Hypothesis(score, summary_ids, truncated, at_word_boundary))
