"""The parameters of the attention score, the window position and the pointer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from winsum.modeling.layers.initialization import create_weight
from winsum.modeling.ops.decoder.types import COPY_CUE_COUNT, POINTER_SIZE
from winsum.modeling.ops.linear import apply_linear
from winsum.modeling.settings import ModelSettings

NOTEBOOK_POSITION_SIZE = 128
_INITIAL_CUE_WEIGHTS = (1.0, 0.6, 0.4, -0.6)  # favor continuing a copied span, and penalize copying a token twice
_CUE_SCALE = 2  # multiplies `cue_weight` and `cue_bias`, and with them their effective learning rate


class Attention(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        size = 2 * settings.hidden_size
        position_size = {"predicted": size, "notebook": NOTEBOOK_POSITION_SIZE}.get(settings.window, 0)
        query_size = {"general": size, "additive": settings.hidden_size, "dot": 0}[settings.score]
        # W_a (or W_2), the pointer query and W_p all multiply h_t, so they are one matrix.
        projection_sizes = [query_size, POINTER_SIZE * settings.pointer, position_size]
        self.query_sizes = [*projection_sizes, COPY_CUE_COUNT * settings.pointer]
        self.query_weight = create_weight(sum(projection_sizes), size) if sum(projection_sizes) else None
        self.key_weight = create_weight(query_size, size) if settings.score == "additive" else None
        self.score_vector = create_weight(1, query_size) if settings.score == "additive" else None
        self.position_vector = create_weight(1, position_size) if position_size else None
        self.pointer_key_weight = create_weight(POINTER_SIZE, size) if settings.pointer else None
        self.cue_weight = nn.Parameter(torch.zeros(COPY_CUE_COUNT, size)) if settings.pointer else None
        self.cue_bias = nn.Parameter(torch.tensor(_INITIAL_CUE_WEIGHTS) / _CUE_SCALE) if settings.pointer else None
        self.coverage_weight = nn.Parameter(torch.zeros(1)) if settings.coverage else None

    def build_query_projection(self) -> tuple[Tensor | None, Tensor | None]:
        """The weight [sum(query_sizes), D] and the bias that project h_t to all queries and the cue weights."""
        if self.query_weight is None or self.cue_weight is None or self.cue_bias is None:
            return self.query_weight, None
        weight = torch.cat([self.query_weight, _CUE_SCALE * self.cue_weight])
        return weight, functional.pad(_CUE_SCALE * self.cue_bias, (len(self.query_weight), 0))

    def project_keys(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """[S, B, D] -> the attention keys [S, B, d] and the pointer keys [S, B, POINTER_SIZE or 0]."""
        keys = states if self.key_weight is None else apply_linear(states, self.key_weight)
        pointer_keys = (
            states[..., :0] if self.pointer_key_weight is None else apply_linear(states, self.pointer_key_weight)
        )
        return keys, pointer_keys
