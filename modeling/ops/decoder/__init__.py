"""The input-feeding LSTM decoder with attention, as a teacher-forced sequence and as a single step.

The candidate gate is tanh(x / 2), not tanh(x): it equals 2 sigmoid(x) - 1, so one sigmoid serves all four gates.
Saved weights depend on that.
"""

from collections.abc import Sequence

from torch import Tensor

from winsum.modeling.ops.decoder.types import DecoderOutput, DecoderStep, DecoderWeights, EncoderOutput
from winsum.modeling.ops.dispatch import Operator
from winsum.modeling.settings import ModelSettings

DECODER_SEQUENCE = Operator(__name__, "decode_sequence")
POINTER_KEYS = Operator(__name__, "arrange_pointer_keys")
DECODER_STEP = Operator(__name__, "create_decoder_step")


def decode_sequence(
    weights: DecoderWeights,
    encoder_output: EncoderOutput,
    token_ids: Tensor,
    gate_inputs: Tensor,
    step_sizes: Sequence[int],
    return_alignments: bool = False,
) -> DecoderOutput:
    """Teacher forcing. Step t consumes the next `step_sizes[t]` entries of `token_ids` [N] and `gate_inputs` [N, 4D].

    `gate_inputs` is the projected input embedding plus the first layer's conditioning bias. Every source has
    equally many rows; with one each, they are in the order of the sources.
    """
    return DECODER_SEQUENCE(weights, encoder_output, token_ids, gate_inputs, step_sizes, return_alignments)


def create_decoder_step(weights: DecoderWeights, int8: bool = False) -> DecoderStep:
    """Casts the weights once, for sampling and beam search. Call it and its result without gradients."""
    return DECODER_STEP(weights, int8)


def arrange_pointer_keys(settings: ModelSettings, pointer_keys: Tensor) -> Tensor:
    """[S, B, P] -> [B, S, P], in the memory layout and dtype that the backend reads fastest."""
    return POINTER_KEYS(settings, pointer_keys)
