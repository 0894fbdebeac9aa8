"""One autoregressive step of the model, for beam search, sampling and scheduled sampling."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from winsum.modeling.batch import unpack_token_ids
from winsum.modeling.layers.generator import OutputLogits, PointerGenerator
from winsum.modeling.ops.decoder import create_decoder_step
from winsum.modeling.ops.decoder.types import AttentionContext, DecoderState, EncoderOutput
from winsum.modeling.ops.linear import prepare_linear
from winsum.modeling.runtime.shapes import take_first_rows

if TYPE_CHECKING:
    from winsum.modeling.layers.seq2seq import Seq2SeqModel


class StepDecoder:
    """Maps the last token to the distribution of the next. Construct and call it without gradients."""

    def __init__(self, model: "Seq2SeqModel", int8: bool = False) -> None:
        self.model = model
        self.generator = PointerGenerator(model.generator, model.embedding.token_weight, model.dtype, int8)
        self._project_inputs = prepare_linear(model.decoder.input_weight, None, model.dtype, prepack=True)
        self._step = create_decoder_step(model.decoder.collect_weights(model.dtype), int8)

    def create_initial_state(self, encoder_output: EncoderOutput) -> DecoderState:
        return DecoderState.from_encoder_output(encoder_output, self.model.settings)

    def bind_attention(self, encoder_output: EncoderOutput, beam_count: int = 1) -> AttentionContext:
        return self._step.bind_attention(encoder_output, beam_count)

    def __call__(
        self, attention: AttentionContext, state: DecoderState, packed_ids: Tensor
    ) -> tuple[DecoderState, Tensor, Tensor]:
        """The state after `packed_ids` [n], P(next token) [n, V] and the logits of its surface form [n, 4]."""
        state, logits = self.compute_logits(attention, state, packed_ids)
        source_token_ids = take_first_rows(attention.token_ids, packed_ids.shape[0])
        return state, self.generator.compute_probabilities(logits, source_token_ids), logits.form

    def compute_logits(
        self, attention: AttentionContext, state: DecoderState, packed_ids: Tensor
    ) -> tuple[DecoderState, OutputLogits]:
        encoder_output = attention.encoder_output
        embedded = self.model.embedding(packed_ids, self.model.dtype)
        gate_inputs = self._project_inputs(embedded).unflatten(0, (-1, attention.beam_count))
        gate_inputs = gate_inputs + take_first_rows(encoder_output.gate_bias, gate_inputs.shape[0])[:, None]
        state, alignment = self._step(attention, state, unpack_token_ids(packed_ids), gate_inputs.flatten(0, 1))
        output_bias = take_first_rows(attention.repeat_for_beams(encoder_output.output_bias), packed_ids.shape[0])
        features = torch.cat([state.hidden[-1], state.context], 1)
        return state, self.generator(features, alignment.pointer_logits.squeeze(1), output_bias)
