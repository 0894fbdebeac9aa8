"""The BiLSTM encoder."""

import torch
from torch import Tensor, nn

from winsum.modeling.layers.initialization import create_weight
from winsum.modeling.ops.bilstm import LstmWeights, run_bilstm
from winsum.modeling.ops.dropout import apply_dropout
from winsum.modeling.settings import ModelSettings


class LstmDirection(nn.Module):
    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        self.input_weight = create_weight(4 * hidden_size, input_size)
        self.recurrent_weight = create_weight(4 * hidden_size, hidden_size)
        self.bias = nn.Parameter(torch.zeros(4 * hidden_size))

    def collect_weights(self) -> LstmWeights:
        return LstmWeights(self.input_weight, self.recurrent_weight, self.bias)


class Encoder(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        input_sizes = [settings.embedding_size] + [2 * settings.hidden_size] * (settings.encoder_layers - 1)
        self.forward_layers = nn.ModuleList(LstmDirection(size, settings.hidden_size) for size in input_sizes)
        self.backward_layers = nn.ModuleList(LstmDirection(size, settings.hidden_size) for size in input_sizes)
        self.dropout = settings.dropout

    def forward(self, embedded: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """[S, B, E] -> the top layer's states [S, B, D] and final states [B, D]."""
        states = embedded
        for forward, backward in zip(self.forward_layers, self.backward_layers, strict=True):
            assert isinstance(forward, LstmDirection) and isinstance(backward, LstmDirection)
            states = apply_dropout(states, self.dropout, self.training)
            states, final_state = run_bilstm(states, lengths, forward.collect_weights(), backward.collect_weights())
        return states, final_state
