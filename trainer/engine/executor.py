"""Runs the forward and backward passes of micro-batches: two at a time on a multi-threaded CPU, otherwise one."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from winsum.modeling.batch import Batch, PaddedPairs
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.runtime.cuda_graphs import CudaGraphCache, TensorDict
from winsum.modeling.runtime.executor import WORKER_COUNT, can_run_concurrently, map_concurrently
from winsum.modeling.runtime.rng import reset_thread_generator, seed_thread_generator
from winsum.modeling.runtime.transfer import PackedArrays

# Returns the scalar to differentiate, and sums to log, of which the first is the NLL. Part of a CUDA graph's key.
type Objective = Callable[[Seq2SeqModel, PaddedPairs[Tensor]], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class LikelihoodObjective:
    loss: TrainingLoss
    static_shapes: bool

    def __call__(self, model: Seq2SeqModel, pairs: PaddedPairs[Tensor]) -> tuple[Tensor, Tensor]:
        objective, nll_sum = self.loss(model, Batch.from_pairs(pairs, rectangular=self.static_shapes))
        return objective, nll_sum[None]


class MicroBatch(NamedTuple):
    pairs: PackedArrays  # the fields of `PaddedPairs`
    seed: int  # of dropout and sampling


class MicroBatchResult(NamedTuple):
    metric_sums: Tensor
    flat_gradient: Tensor  # concatenated in the order of `get_trainable_parameters`


class MicroBatchExecutor:
    """Computes gradients outside DeepSpeed's wrapper, whose hooks must not run in a thread or a CUDA graph."""

    def __init__(
        self,
        model: Seq2SeqModel,
        graph_cache: CudaGraphCache | None = None,
        all_gather: Callable[[int], list[int]] = lambda value: [value],
    ) -> None:
        """`concurrency`, the number of micro-batches per `compute_gradients` call, is the minimum over `all_gather`."""
        is_concurrent = can_run_concurrently(model.device) and graph_cache is None
        self.concurrency = min(all_gather(WORKER_COUNT if is_concurrent else 1))
        self.uses_cuda_graphs = graph_cache is not None
        self._model = model
        self._graph_cache = graph_cache
        # All graphs write to one buffer; otherwise each graph would retain a copy of the gradients.
        self._graph_gradient = create_flat_gradient(model) if graph_cache else None

    def compute_gradients(
        self, micro_batches: Sequence[MicroBatch], objective: Objective, loss_scale: Tensor | float
    ) -> MicroBatchResult:
        """Sums over at most `concurrency` micro-batches. With CUDA graphs, the next call overwrites the result."""
        model = self._hook_free_model
        if model.training != self._model.training:
            model.train(self._model.training)
        run_micro_batch = functools.partial(self._run_micro_batch, model, objective, loss_scale)
        if len(micro_batches) == 1:
            return run_micro_batch(micro_batches[0])
        total, *other_results = map_concurrently(run_micro_batch, micro_batches)
        for result in other_results:
            total.metric_sums.add_(result.metric_sums)
            total.flat_gradient.numpy()[:] += result.flat_gradient.numpy()  # NumPy starts no OpenMP team
        return total

    @functools.cached_property
    def _hook_free_model(self) -> Seq2SeqModel:
        """A model that shares the parameters' storage. Created lazily, since DeepSpeed moves them when it starts."""
        model = self._model
        with torch.random.fork_rng([]):
            alias = Seq2SeqModel(model.settings, model.vocab_size, model.dtype).to(model.device)
        for alias_weight, weight in zip(alias.parameters(), model.parameters(), strict=True):
            alias_weight.requires_grad_(weight.requires_grad)
        alias.load_state_dict(model.state_dict(), assign=True)
        return alias

    def _run_micro_batch(
        self, model: Seq2SeqModel, objective: Objective, loss_scale: Tensor | float, micro_batch: MicroBatch
    ) -> MicroBatchResult:
        def run_forward_backward(inputs: TensorDict) -> TensorDict:
            loss, metric_sums = objective(model, PaddedPairs._make(micro_batch.pairs.create_views(inputs["pairs"])))
            gradients = torch.autograd.grad(loss * loss_scale, get_trainable_parameters(model))
            flat_gradient = torch.cat([gradient.flatten() for gradient in gradients], out=self._graph_gradient)
            return MicroBatchResult(metric_sums, flat_gradient)._asdict()

        inputs = {"pairs": micro_batch.pairs.copy_buffer(model.device)}
        seed_thread_generator(micro_batch.seed, model.device)
        try:
            if self._graph_cache is None:
                return MicroBatchResult(**run_forward_backward(inputs))
            variant = micro_batch.pairs.layout, model.training, objective
            return MicroBatchResult(**self._graph_cache(run_forward_backward, inputs, variant))
        finally:
            reset_thread_generator()


def get_trainable_parameters(model: Seq2SeqModel) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def create_flat_gradient(model: Seq2SeqModel) -> Tensor:
    parameters = get_trainable_parameters(model)
    return parameters[0].new_zeros(sum(weight.numel() for weight in parameters))


def split_flat_gradient(flat_gradient: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    parts = flat_gradient.split([weight.numel() for weight in parameters])
    return [part.view(weight.shape) for part, weight in zip(parts, parameters, strict=True)]
