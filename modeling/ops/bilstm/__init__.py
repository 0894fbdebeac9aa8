"""One bidirectional LSTM layer."""

from typing import NamedTuple

from torch import Tensor

from winsum.modeling.ops.dispatch import Operator

BILSTM = Operator(__name__, "run_bilstm", ("onnx", "triton"))


class LstmWeights(NamedTuple):
    """One direction's weights. The gate order is input, forget, candidate, output."""

    input_weight: Tensor  # [4H, in]
    recurrent_weight: Tensor  # [4H, H]
    bias: Tensor  # [4H]


def run_bilstm(inputs: Tensor, lengths: Tensor, forward: LstmWeights, backward: LstmWeights) -> tuple[Tensor, Tensor]:
    """[S, B, in] -> the states [S, B, 2H] and each direction's final state [B, 2H], in the dtype of `inputs`.

    Positions at or beyond `lengths` [B] never affect a valid position. Their states are finite but unspecified.
    """
    return BILSTM(inputs, lengths, forward, backward)
