"""The TorchScript kernels of Gaussian-window attention. All arithmetic is fp32."""

import torch
from torch import Tensor

from winsum.modeling.runtime.torchscript import ScriptKernel


def compute_scores(query: Tensor, keys: Tensor, score_vector: Tensor | None) -> Tensor:
    """`query` [n, K, d] and `keys` [n, W, d] -> [n, K, W]: a dot product, or Bahdanau's v . tanh(key + query)."""
    if score_vector is None:
        return torch.bmm(keys, query.transpose(1, 2)).transpose(1, 2)  # keeps the gradient of `keys` contiguous
    return torch.matmul(torch.tanh(keys.unsqueeze(1) + query.unsqueeze(2)), score_vector)


def _compute_log_gaussian(positions: Tensor, center: Tensor, sigma: float) -> Tensor:
    distance = positions - center
    return distance * distance * (-0.5 / (sigma * sigma))


def _compute_attention_mask(positions: Tensor, lengths: Tensor) -> Tensor:
    """Additive: 0 inside the source, at most -1e30 outside. Unlike `masked_fill`, it fuses with adjacent operators."""
    return -1e30 * (torch.relu(-positions) + torch.relu(positions - lengths + 1))


def _compute_masked_softmax(logits: Tensor, positions: Tensor, lengths: Tensor) -> Tensor:
    return torch.softmax(logits + _compute_attention_mask(positions, lengths), -1)


# One function per window type, because TorchScript's profiling executor fuses only the branch that it has run.
def _compute_guided_weights(scores: Tensor, positions: Tensor, center: Tensor, lengths: Tensor, sigma: float) -> Tensor:
    return _compute_masked_softmax(scores + _compute_log_gaussian(positions, center, sigma), positions, lengths)


def _compute_predicted_weights(
    scores: Tensor, positions: Tensor, center: Tensor, lengths: Tensor, sigma: float
) -> Tensor:
    """Luong et al. 2015, eq. 10."""
    gaussian = torch.exp(_compute_log_gaussian(positions, center, sigma))
    return _compute_masked_softmax(scores, positions, lengths) * gaussian


def _compute_notebook_weights(
    scores: Tensor, positions: Tensor, center: Tensor, lengths: Tensor, sigma: float
) -> Tensor:
    gaussian = torch.exp(_compute_log_gaussian(positions, center, sigma))
    return _compute_masked_softmax(scores * gaussian, positions, lengths)


def _locate_window(
    peak: Tensor, offsets: Tensor, last_position: Tensor, source_index: Tensor, batch_size: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The positions around `peak`, those clamped to [0, S), their indices into [S B], and the attention mask."""
    clamped = torch.min((peak + offsets).clamp(min=0), last_position)
    positions = (peak + offsets).type_as(lengths)
    return positions, clamped, clamped * batch_size + source_index, _compute_attention_mask(positions, lengths)


# By window type: attention weights from `scores` at `positions`, under a Gaussian around `center`.
WINDOW_KERNELS = {
    "guided": ScriptKernel(_compute_guided_weights),
    "predicted": ScriptKernel(_compute_predicted_weights),
    "notebook": ScriptKernel(_compute_notebook_weights),
}
locate_window = ScriptKernel(_locate_window)
