"""Rows of packed token ids as the tensors that the model reads.

Dimension names in all of `modeling`: B sources, S source positions, R target rows, T decoder steps, K hypotheses per
source, N decoder inputs (the rows of all steps, concatenated), n rows in one step, M scored tokens, W window positions,
V vocabulary size, C sampled tokens, E embedding size, H encoder hidden size, D = 2H decoder size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from winsum.modeling.runtime.shapes import round_up
from winsum.modeling.runtime.transfer import PackedArrays
from winsum.modeling.text.token_ids import END_ID, FORM_COUNT, PAD_ID, START_ID, pad_rows, pad_sources

PAD_PACKED_ID = PAD_ID * FORM_COUNT


def unpack_token_ids(packed_ids: Tensor) -> Tensor:
    return torch.div(packed_ids, FORM_COUNT, rounding_mode="trunc")  # one ONNX node, where `//` exports as seven


def pad_source_tensors(sources: Sequence[np.ndarray], static_shapes: bool = False) -> tuple[Tensor, Tensor]:
    """Packed ids [B, S] and lengths [B]."""
    packed_ids, lengths = pad_sources(sources, static_shapes)
    return torch.from_numpy(packed_ids), torch.from_numpy(lengths)


class PaddedPairs[Array](NamedTuple):
    """Sources, each with R / B consecutive targets."""

    source_ids: Array  # [B, S] packed ids
    source_lengths: Array  # [B]
    length_condition: Array  # [B, 2], see `LENGTH_CONDITIONS`
    target_ids: Array  # [R, T] packed ids, with the end token unless the target is truncated
    weights: Array  # [R] of the targets' losses
    sampled_token_ids: Array  # [C] the support of a sampled softmax, or [0] for the full softmax
    sample_weights: Array  # [C] inverse sampling probabilities


def pad_pairs(
    sources: Sequence[np.ndarray],
    targets: Sequence[np.ndarray],
    weights: np.ndarray | None = None,
    static_shapes: bool = False,
    length_condition: np.ndarray | None = None,
    vocab_sample: tuple[np.ndarray, np.ndarray] | None = None,
    min_step_count: int = 1,
) -> PaddedPairs[np.ndarray]:
    """A target that ends in `UNFINISHED_PACKED_ID`, which equals the padding, gets no end token.

    With `static_shapes`, all dimensions are rounded up coarsely, so that few CUDA graphs cover all batches.
    """
    if length_condition is None:
        length_condition = np.zeros((len(sources), 2))
    if weights is None:
        weights = np.ones(len(targets))
    if padding := static_shapes * (round_up(len(sources), 4, 8) - len(sources)):
        target_padding = padding * len(targets) // len(sources)
        sources = [*sources, *[sources[0]] * padding]
        targets = [*targets, *[targets[0]] * target_padding]
        weights = np.pad(weights, (0, target_padding))
        length_condition = np.pad(length_condition, ((0, padding), (0, 0)))
    lengths = np.array([len(target) for target in targets])
    step_count = max(min_step_count, int(lengths.max()) + 1)
    target_ids = pad_rows(targets, round_up(step_count, 2, 8) if static_shapes else step_count)
    finished_rows = np.flatnonzero((target_ids != PAD_PACKED_ID).sum(1) == lengths)
    target_ids[finished_rows, lengths[finished_rows]] = END_ID * FORM_COUNT
    sampled_token_ids, sample_weights = vocab_sample or (np.zeros(0, np.int64), np.zeros(0))
    return PaddedPairs(
        *pad_sources(sources, static_shapes),
        length_condition.astype(np.float32),
        target_ids,
        weights.astype(np.float32),
        sampled_token_ids,
        sample_weights.astype(np.float32),
    )


class Batch(NamedTuple):
    """The decoder's inputs and targets in step-major order, in one of two layouts.

    Ragged: rows are sorted by descending target length and leave the decoder when they end, which saves a CPU's time.
    Rectangular: every row takes every step, so shapes are static and no gradient needs a scatter.
    """

    source_ids: Tensor  # [B, S] packed ids
    source_lengths: Tensor  # [B]
    length_condition: Tensor  # [B, 2]
    sampled_token_ids: Tensor  # [C]
    sample_weights: Tensor  # [C]
    input_ids: Tensor  # [N] packed ids
    target_ids: Tensor  # [M] packed ids
    loss_weights: Tensor  # [M], 0 for padding
    metric_mask: Tensor  # [M] 1 for the tokens of each source's first target, whose likelihood is reported
    step_sizes: tuple[int, ...]  # the number of rows in each decoder step
    # The indices of the ragged layout; None in the rectangular layout, where N = M = T R.
    target_order: Tensor | None = None  # [R] each target row's index before sorting
    input_rows: Tensor | None = None  # [N] indices into R
    scored_positions: Tensor | None = None  # [M] indices into N
    scored_rows: Tensor | None = None  # [M] indices into R

    @classmethod
    def from_rows(
        cls,
        sources: Sequence[np.ndarray],
        targets: Sequence[np.ndarray],
        weights: np.ndarray | None = None,
        static_shapes: bool = False,
        length_condition: np.ndarray | None = None,
        vocab_sample: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> "Batch":
        """Takes the arguments of `pad_pairs`."""
        pairs = pad_pairs(sources, targets, weights, static_shapes, length_condition, vocab_sample)
        return cls.from_pairs(PaddedPairs._make(map(torch.from_numpy, pairs)), rectangular=static_shapes)

    @classmethod
    def from_pairs(cls, pairs: PaddedPairs[Tensor], rectangular: bool) -> "Batch":
        """The rectangular layout is built on the device of `pairs` without synchronizing; the ragged one on a CPU."""
        row_count, step_count = pairs.target_ids.shape
        targets_per_source = row_count // len(pairs.source_ids)
        token_mask = pairs.target_ids != PAD_PACKED_ID
        input_ids = functional.pad(pairs.target_ids[:, :-1], (1, 0), value=START_ID * FORM_COUNT)
        loss_weights = token_mask * pairs.weights[:, None]
        metric_mask = (loss_weights != 0).float()
        metric_mask.view(-1, targets_per_source, step_count)[:, 1:] = 0
        source_tensors = pairs[:3]
        vocab_sample = pairs.sampled_token_ids, pairs.sample_weights
        token_tensors = input_ids, pairs.target_ids, loss_weights, metric_mask
        if rectangular:
            inputs, targets, weights, mask = (tensor.T.flatten() for tensor in token_tensors)
            return cls(*source_tensors, *vocab_sample, inputs, targets, weights, mask, (row_count,) * step_count)

        order, steps, rows, scored, step_sizes = _compute_ragged_indices(token_mask.sum(1).numpy())
        if targets_per_source == 1:
            source_tensors = pairs.source_ids[order], pairs.source_lengths[order], pairs.length_condition[order]
        flat_indices = order[rows] * step_count + steps
        targets, weights, mask = (tensor.flatten()[flat_indices[scored]] for tensor in token_tensors[1:])
        inputs = input_ids.flatten()[flat_indices]
        indices = order, rows, scored, rows[scored]
        return cls(*source_tensors, *vocab_sample, inputs, targets, weights, mask, step_sizes, *indices)

    def repeat_for_inputs(self, tensor: Tensor) -> Tensor:
        """[R, ...] -> [N, ...]."""
        return self._repeat_rows(tensor, self.input_rows)

    def repeat_for_scored(self, tensor: Tensor) -> Tensor:
        """[R, ...] -> [M, ...]."""
        return self._repeat_rows(tensor, self.scored_rows)

    def select_scored(self, tensor: Tensor) -> Tensor:
        """[N, ...] -> [M, ...]."""
        return tensor if self.scored_positions is None else tensor.index_select(0, self.scored_positions)

    def sum_by_target(self, values: Tensor) -> Tensor:
        """[M] -> [R] sums weighted by `loss_weights`, in the order of `PaddedPairs.target_ids`."""
        weighted_values = values * self.loss_weights
        if self.target_order is None:
            return weighted_values.view(len(self.step_sizes), -1).sum(0)
        return values.new_zeros(len(self.target_order)).index_add_(
            0, self.target_order[self.scored_rows], weighted_values
        )

    def to(self, device: torch.device) -> "Batch":
        if device == self.source_ids.device:
            return self
        tensors = {name: value for name, value in self._asdict().items() if isinstance(value, Tensor)}
        packed = PackedArrays.from_arrays([tensor.numpy() for tensor in tensors.values()])
        views = packed.create_views(packed.copy_buffer(device))
        return self._replace(**dict(zip(tensors, views, strict=True)))  # type: ignore[arg-type]

    def _repeat_rows(self, tensor: Tensor, rows: Tensor | None) -> Tensor:
        if rows is None:
            return tensor.expand(len(self.step_sizes), *tensor.shape).flatten(0, 1)
        return tensor.index_select(0, rows)


def _compute_ragged_indices(lengths: np.ndarray) -> tuple[Tensor, Tensor, Tensor, Tensor, tuple[int, ...]]:
    """`target_order`, the step and row of each input, `scored_positions` and `step_sizes`, rounded to bucket sizes."""
    order = np.argsort(-lengths, kind="stable")
    token_mask = np.arange(lengths.max())[:, None] < lengths[order]
    step_sizes = tuple(min(round_up(int(count), 8, 8), len(order)) for count in token_mask.sum(1))
    steps, rows = np.nonzero(np.arange(len(order)) < np.array(step_sizes)[:, None])
    scored_count = min(round_up(int(token_mask.sum()), 16, 16), len(steps))
    scored = np.sort(np.argsort(~token_mask[steps, rows], kind="stable")[:scored_count])
    return torch.tensor(order), torch.tensor(steps), torch.tensor(rows), torch.tensor(scored), step_sizes
