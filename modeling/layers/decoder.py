"""The parameters of the input-feeding LSTM decoder. `ops/decoder/reference.py` has its equations."""

import torch
from torch import nn

from winsum.modeling.layers.attention import Attention
from winsum.modeling.layers.initialization import create_weight
from winsum.modeling.ops.decoder.types import DecoderWeights
from winsum.modeling.settings import ModelSettings


class Decoder(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        size = 2 * settings.hidden_size
        self.input_weight = create_weight(4 * size, settings.embedding_size)
        self.weights = nn.ParameterList(create_weight(4 * size, 2 * size) for _ in range(settings.decoder_layers))
        self.biases = nn.ParameterList(torch.zeros(4 * size) for _ in range(settings.decoder_layers))
        self.attention = Attention(settings)

    def collect_weights(self, dtype: torch.dtype) -> DecoderWeights:
        query_weight, query_bias = self.attention.build_query_projection()
        return DecoderWeights(
            settings=self.settings,
            dtype=dtype,
            training=self.training,
            layer_weights=list(self.weights),
            layer_biases=list(self.biases),
            query_sizes=self.attention.query_sizes,
            query_weight=query_weight,
            query_bias=query_bias,
            score_vector=self.attention.score_vector,
            position_vector=self.attention.position_vector,
            coverage_weight=self.attention.coverage_weight,
        )
