"""The BiLSTM as one ONNX `LSTM` node, which skips padding by itself."""

import torch
from torch import Tensor

from winsum.modeling.ops.bilstm import LstmWeights

_ONNX_GATE_ORDER = (0, 3, 1, 2)  # input, output, forget, candidate


def find_unsupported_reason(*_: object) -> str | None:
    return None if torch.compiler.is_exporting() else "no export is in progress"


def run_bilstm(inputs: Tensor, lengths: Tensor, forward: LstmWeights, backward: LstmWeights) -> tuple[Tensor, Tensor]:
    hidden_size = forward.recurrent_weight.shape[1]
    source_length, batch_size, _ = inputs.shape
    input_weight, recurrent_weight, bias = (
        torch.cat([torch.stack(pair).chunk(4, 1)[gate] for gate in _ONNX_GATE_ORDER], 1)
        for pair in zip(forward, backward, strict=True)
    )
    input_and_recurrent_bias = torch.cat([bias, torch.zeros_like(bias)], 1)
    states, final_states = torch.onnx.ops.symbolic_multi_out(
        "LSTM",
        [inputs, input_weight, recurrent_weight, input_and_recurrent_bias, lengths.int()],
        {"direction": "bidirectional", "hidden_size": hidden_size},
        dtypes=[inputs.dtype] * 2,
        shapes=[(source_length, 2, batch_size, hidden_size), (2, batch_size, hidden_size)],
    )
    return states.transpose(1, 2).flatten(2), final_states.transpose(0, 1).flatten(1)
