"""The device side of beam search, as three pure functions of tensors. `state.py` has their shapes.

They keep no state, never synchronize with the host, and take every size from a shape. The same code therefore runs
eagerly, is captured in CUDA graphs, and is exported to ONNX.
"""

import torch
from torch import Tensor

from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.layers.step_decoder import StepDecoder
from winsum.modeling.ops.decoder.types import AttentionContext, DecoderState, EncoderOutput
from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.search.constraints import PartialWord, score_candidates
from winsum.modeling.search.prefix_table import PrefixMatch, salt_hash
from winsum.modeling.search.repetition import WordHistory
from winsum.modeling.search.state import (
    BeamState,
    BeamStepInput,
    BeamStepOutput,
    ConditioningBias,
    DecoderArrays,
    DecoderContext,
    EncodeInput,
    EncodeOutput,
    ScoreInput,
    ScoreOutput,
    SourceMemory,
)
from winsum.modeling.text.token_ids import END_ID


class TorchSteps:
    """Implements `SearchSteps`. Construct and call it with gradients disabled; `tables` holds tensors."""

    def __init__(self, model: Seq2SeqModel, tables: ConstraintTables, int8: bool = False) -> None:
        self._model = model
        self._tables = tables
        self._step_decoder = StepDecoder(model, int8)

    def encode_sources(self, inputs: EncodeInput[Tensor]) -> EncodeOutput[Tensor]:
        """Runs the encoder, and computes the initial decoder state and the biases with and without guidance."""
        model = self._model
        encoded = model.encode(inputs.source_ids, inputs.source_lengths, inputs.length_condition)
        document_vector = encoded.document_vector
        if model.document_encoder is not None:
            document_vector = model.document_encoder.apply_guidance(document_vector, inputs.guidance)
        return EncodeOutput(
            SourceMemory(
                states=encoded.states,
                keys=encoded.keys if model.settings.score == "additive" else None,
                token_ids=encoded.token_ids,
                pointer_keys=encoded.pointer_keys if model.settings.pointer else None,
            ),
            guided_bias=ConditioningBias(*model.compute_conditioning_biases(document_vector, inputs.length_condition)),
            unguided_bias=ConditioningBias(encoded.gate_bias, encoded.output_bias),
            decoder_state=_add_beam_axis(self._step_decoder.create_initial_state(encoded)),
        )

    def run_beam_step(self, inputs: BeamStepInput[Tensor]) -> BeamStepOutput[Tensor]:
        """Extends every hypothesis by one token, and keeps the top K candidates of each text.

        A text is done when beam_size hypotheses have finished and no unfinished one scores above the best of them.
        The second condition matters for a peaked distribution, where low-probability beams finish before the best.
        """
        context, source_prefixes, options, beams = inputs
        text_count, beam_count = beams.scores.shape
        next_beam_count = options.beam_slots.shape[0]
        attention, state = self._bind_decoder_inputs(context, beams.decoder_state, beam_count)
        state, probabilities, form_logits = self._step_decoder(attention, state, beams.packed_ids.flatten())

        def lookup_in_source(prefix_hashes: Tensor) -> PrefixMatch:
            keys = salt_hash(prefix_hashes.unflatten(0, (text_count, beam_count)), context.source_index[:, None, None])
            return source_prefixes.lookup_keys(keys.flatten(0, 1))

        candidates = score_candidates(
            probabilities,
            PartialWord(*beams.partial_word.flatten(0, 1).split(1, 1)),
            WordHistory.from_tensor(beams.history.flatten(0, 1)),
            lookup_in_source,
            self._tables,
            options,
        )

        # Select 2K candidates per text: the top K, which may finish, then the top K without END_ID, which continue.
        candidates_per_beam = candidates.token_ids.shape[1]
        candidate_ids = candidates.token_ids.flatten()
        candidate_scores = (beams.scores.reshape(-1, 1) + candidates.log_probs).view(text_count, -1)
        top_scores, top_index = candidate_scores.topk(next_beam_count)
        is_end = candidate_ids.view(text_count, -1) == END_ID
        next_scores, next_index = candidate_scores.masked_fill(is_end, -torch.inf).topk(next_beam_count)
        index_in_text = torch.cat([top_index, next_index], 1)
        parent_beam = torch.div(index_in_text, candidates_per_beam, rounding_mode="trunc")
        row_offset = torch.arange(text_count, device=index_in_text.device)[:, None] * beam_count
        parent_rows = parent_beam + row_offset
        candidate_index = index_in_text + row_offset * candidates_per_beam
        token_ids = candidate_ids[candidate_index]
        packed_ids = self._step_decoder.generator.pack_with_best_form(
            form_logits[parent_rows.flatten()], token_ids.flatten()
        ).view_as(token_ids)

        # At max_length a hypothesis finishes without END_ID, since scoring that token would take one more step.
        is_active = beams.remaining > 0
        is_finished = (token_ids[:, :next_beam_count] == END_ID) | options.is_last_step
        is_finished = is_finished & (top_scores > -torch.inf) & is_active
        best_finished_score = torch.maximum(
            beams.best_finished_score, top_scores.masked_fill(~is_finished, -torch.inf).amax(1, keepdim=True)
        )
        best_unfinished_score = next_scores[:, :1]
        can_improve = is_active & (best_unfinished_score > best_finished_score)
        remaining = torch.maximum(beams.remaining - is_finished.sum(1, keepdim=True), can_improve.long())
        remaining = remaining * (best_unfinished_score > -torch.inf)

        trace_columns = (  # in the order of TRACE_*
            torch.cat([top_scores, next_scores], 1),
            parent_beam,
            packed_ids,
            candidates.at_word_boundary.flatten()[candidate_index],
            torch.cat([is_finished, is_finished], 1),
            remaining.expand_as(packed_ids),
        )
        trace = torch.stack([column.to(next_scores.dtype) for column in trace_columns], -1)

        next_rows = parent_rows[:, next_beam_count:]
        partial_word, history = candidates.gather_word_state(next_rows, candidate_index[:, next_beam_count:])
        next_beams = BeamState(
            scores=next_scores,
            packed_ids=packed_ids[:, next_beam_count:],
            partial_word=partial_word,
            history=history,
            remaining=remaining,
            best_finished_score=best_finished_score,
            decoder_state=_reorder_beams(state, next_rows),
        )
        return BeamStepOutput(trace, next_beams)

    def score_targets(self, inputs: ScoreInput[Tensor]) -> ScoreOutput[Tensor]:
        """Runs one teacher-forced step, and returns the log-probability of each target's token and surface form."""
        attention, state = self._bind_decoder_inputs(inputs.context, inputs.decoder_state, inputs.packed_ids.shape[1])
        state, logits = self._step_decoder.compute_logits(attention, state, inputs.packed_ids.flatten())
        token_log_probs, form_log_probs, _ = self._step_decoder.generator.compute_log_probs(
            logits, attention.token_ids, inputs.target_ids.flatten()
        )
        return ScoreOutput((token_log_probs + form_log_probs)[:, None, None], _add_beam_axis(state))

    def _bind_decoder_inputs(
        self, context: DecoderContext[Tensor], decoder_state: DecoderArrays[Tensor], beam_count: int
    ) -> tuple[AttentionContext, DecoderState]:
        """Converts to the decoder's types, which have B * K rows and a zero-width tensor in place of None."""
        tensors = [None if array is None else array.flatten(0, 1) for array in decoder_state]
        assert tensors[0] is not None  # the attention context, which every model has
        empty = tensors[0][:, None, :0]
        memory = context.memory
        encoder_output = EncoderOutput(
            states=memory.states,
            keys=memory.states if memory.keys is None else memory.keys,
            source_index=context.source_index,
            lengths=context.source_lengths,
            token_ids=memory.token_ids,
            pointer_keys=empty if memory.pointer_keys is None else memory.pointer_keys,
            final_state=empty,
            document_vector=empty,
            gate_bias=context.bias.gate,
            output_bias=context.bias.output,
        )
        state = DecoderState.from_tensors([empty if tensor is None else tensor for tensor in tensors])
        return self._step_decoder.bind_attention(encoder_output, beam_count), state


def _add_beam_axis(state: DecoderState) -> DecoderArrays[Tensor]:
    """Reshapes each tensor from [B, ...] to [B, 1, ...]. Zero-width tensors become None."""
    return tuple(tensor[:, None] if tensor.shape[-1] else None for tensor in state.to_tensors())


def _reorder_beams(state: DecoderState, rows: Tensor) -> DecoderArrays[Tensor]:
    """Gathers `rows` [B, K] of each tensor, giving [B, K, ...]. Zero-width tensors become None."""
    flat_rows = rows.flatten()
    return tuple(
        tensor.index_select(0, flat_rows).unflatten(0, rows.shape) if tensor.shape[-1] else None
        for tensor in state.to_tensors()
    )
