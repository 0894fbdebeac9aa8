"""The BiLSTM, one row and one position at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from winsum.modeling.ops.bilstm import LstmWeights


def run_bilstm(inputs: Tensor, lengths: Tensor, forward: LstmWeights, backward: LstmWeights) -> tuple[Tensor, Tensor]:
    states = []
    final_states = []
    for row, length in enumerate(lengths.tolist()):
        forward_states = _run_lstm(inputs[:length, row], forward)
        backward_states = _run_lstm(inputs[:length, row].flip(0), backward).flip(0)
        states.append(functional.pad(torch.cat([forward_states, backward_states], 1), (0, 0, 0, len(inputs) - length)))
        final_states.append(torch.cat([forward_states[-1], backward_states[0]]))
    return torch.stack(states, 1), torch.stack(final_states)


def compute_lstm_cell(gates: Tensor, cell: Tensor, candidate_scale: float = 1.0) -> tuple[Tensor, Tensor]:
    """The next hidden and cell states, from the pre-activations `gates` [4H]."""
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4)
    cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * (candidate_scale * candidate).tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _run_lstm(inputs: Tensor, weights: LstmWeights) -> Tensor:
    hidden = cell = inputs.new_zeros(weights.recurrent_weight.shape[1])
    states = []
    for vector in inputs:
        gates = weights.input_weight @ vector + weights.recurrent_weight @ hidden + weights.bias
        hidden, cell = compute_lstm_cell(gates, cell)
        states.append(hidden)
    return torch.stack(states)
