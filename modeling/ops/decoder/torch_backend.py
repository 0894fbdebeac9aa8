"""The decoder on torch operators and TorchScript kernels. Teacher forcing and search share one step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from winsum.modeling.ops.decoder.attention import BoundAttention, GlobalAttention, LocalAttention
from winsum.modeling.ops.decoder.types import Alignment, DecoderOutput, DecoderState, DecoderWeights, EncoderOutput
from winsum.modeling.ops.dropout import apply_dropout
from winsum.modeling.ops.linear import prepare_linear
from winsum.modeling.runtime.precision import upcast_to_fp32
from winsum.modeling.runtime.torchscript import ScriptKernel
from winsum.modeling.settings import ModelSettings


def _compute_lstm_cell(gates: Tensor, bias: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """The next hidden and cell states. The candidate is tanh(x / 2) = 2 sigmoid(x) - 1."""
    input_gate, forget_gate, candidate, output_gate = torch.sigmoid(gates + bias).chunk(4, 1)
    cell = torch.addcmul(forget_gate * cell - input_gate, input_gate, candidate, value=2)
    # output_gate * tanh(cell), through sigmoid, which is several times as fast as tanh on a CPU
    return torch.addcmul(-output_gate, output_gate, torch.sigmoid(cell + cell), value=2).type_as(gates), cell


compute_lstm_cell = ScriptKernel(_compute_lstm_cell)


class TorchDecoderStep:
    def __init__(self, weights: DecoderWeights, int8: bool = False) -> None:
        self._weights = weights
        self._layers = [prepare_linear(weight, None, weights.dtype, True, int8) for weight in weights.layer_weights]
        self._project_queries = None
        if weights.query_weight is not None:
            self._project_queries = prepare_linear(weights.query_weight, weights.query_bias, weights.dtype, True, int8)

    def bind_attention(self, encoder_output: EncoderOutput, beam_count: int = 1) -> BoundAttention:
        is_local = self._weights.settings.window in ("guided", "predicted")
        return (LocalAttention if is_local else GlobalAttention)(self._weights, encoder_output, beam_count)

    def __call__(
        self, attention: BoundAttention, state: DecoderState, token_ids: Tensor, gate_inputs: Tensor
    ) -> tuple[DecoderState, Alignment]:
        weights = self._weights
        layer_input = state.context
        hidden = []
        cells = []
        for index, layer in enumerate(self._layers):
            if index:
                layer_input = apply_dropout(layer_input, weights.settings.dropout, weights.training)
            gates = layer(torch.cat([layer_input, state.hidden[index]], 1))
            bias = weights.layer_biases[index] if index else gate_inputs
            layer_input, cell = compute_lstm_cell(gates, bias, state.cells[index])
            hidden.append(layer_input)
            cells.append(cell)
        queries = cell[:, :0] if self._project_queries is None else upcast_to_fp32(self._project_queries(hidden[-1]))
        alignment, copy_state = attention(hidden[-1], queries, state.copy_state, token_ids)
        return DecoderState(alignment.context, copy_state, tuple(hidden), tuple(cells)), alignment


create_decoder_step = TorchDecoderStep


def arrange_pointer_keys(settings: ModelSettings, pointer_keys: Tensor) -> Tensor:
    return upcast_to_fp32(pointer_keys.transpose(0, 1).contiguous())


def decode_sequence(
    weights: DecoderWeights,
    encoder_output: EncoderOutput,
    token_ids: Tensor,
    gate_inputs: Tensor,
    step_sizes: Sequence[int],
    return_alignments: bool = False,
) -> DecoderOutput:
    step = TorchDecoderStep(weights)
    attention = step.bind_attention(encoder_output)
    state = DecoderState.from_encoder_output(encoder_output, weights.settings)
    outputs = []
    alignments = []
    for step_token_ids, step_inputs in zip(token_ids.split(step_sizes), gate_inputs.split(step_sizes), strict=True):
        previous = state.take_first_rows(len(step_inputs))
        state, alignment = step(attention, previous, step_token_ids, step_inputs)
        outputs.append((state.hidden[-1], state.context, alignment.pointer_logits, previous.copy_state.coverage))
        alignments.append(alignment)
    hidden, context, pointer_logits, coverage = map(torch.cat, zip(*outputs, strict=True))
    return DecoderOutput(
        torch.cat([hidden, context], 1),
        pointer_logits.squeeze(1),
        coverage.squeeze(1),
        alignments if return_alignments else [],
    )
