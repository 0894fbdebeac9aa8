"""One step on a single process or data-parallel ranks: gradient accumulation, loss scaling, clipping, Adam and the EMA.

Nothing here reads a value from the device, so a GPU step never synchronizes with the host.
"""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.runtime import torch_internals
from winsum.modeling.runtime.cuda_graphs import CudaGraphCache, Replay, TensorDict
from winsum.modeling.runtime.executor import run_on_worker
from winsum.trainer.checkpoint.schema import StepCounters, TensorGroup
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.engine.executor import (
    MicroBatch,
    MicroBatchExecutor,
    Objective,
    create_flat_gradient,
    split_flat_gradient,
)
from winsum.trainer.settings import OptimizerSettings

_ADAM_MOMENT_GROUPS = {"exp_avg": TensorGroup.FIRST_MOMENTS, "exp_avg_sq": TensorGroup.SECOND_MOMENTS}
_EMA_UPDATE_STRIDE = 4
_INITIAL_LOSS_SCALE = 2.0**12
_MAX_LOSS_SCALE = 2.0**24
_LOSS_SCALE_GROWTH_INTERVAL = 1000  # consecutive finite steps before the scale doubles
# The fp16 loss scale is calibrated for a mean over tokens. Micro-batches return sums, so it is divided by this count.
_NOMINAL_TOKEN_COUNT = 512


class Engine:
    def __init__(
        self,
        model: Seq2SeqModel,
        settings: OptimizerSettings,
        distributed: DistributedContext,
        graph_cache: CudaGraphCache | None = None,
    ) -> None:
        self.model = model
        self.settings = settings
        self.distributed = distributed
        self.ema_model = copy.deepcopy(model).requires_grad_(False).eval()
        self.parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.uses_loss_scaling = model.dtype == torch.float16
        self.counters = StepCounters(*(torch.zeros((), device=distributed.device) for _ in StepCounters._fields))
        self.counters.loss_scale.fill_(_INITIAL_LOSS_SCALE if self.uses_loss_scaling else 1.0)
        weights = self.parameters.values()
        parameter_groups: list[dict[str, Any]] = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer: Any = torch.optim.Adam(
            parameter_groups,
            betas=(0.9, settings.beta2),
            fused=True,
            decoupled_weight_decay=settings.optimizer == "adamw",
        )
        self.executor = MicroBatchExecutor(model, graph_cache, distributed.all_gather)
        self._token_loss_scale = torch.zeros_like(self.counters.loss_scale)  # CUDA graphs read it by address
        self._graph_cache = graph_cache
        self._replay_update: Replay | None = None
        self._ema_pairs = tuple(self.ema_model.parameters()), tuple(model.parameters())
        self._initialize_data_parallelism()
        self._initialize_optimizer_state()

    def train_step(
        self, micro_batches: Sequence[MicroBatch], objective: Objective, token_weight: float, learning_rate: float
    ) -> Tensor:
        """Accumulates gradients over this rank's `micro_batches`, with `token_weight` per token, and applies them.

        Returns the global gradient norm, followed by this rank's sums of the objective's metrics. If the norm is not
        finite, all ranks skip the update.
        """
        loss_scale: Tensor | float = 1.0
        if self.uses_loss_scaling:
            loss_scale = torch.div(self.counters.loss_scale, _NOMINAL_TOKEN_COUNT, out=self._token_loss_scale)
        concurrency = self.executor.concurrency
        metric_sums = None
        for start in range(0, len(micro_batches), concurrency):
            end = start + concurrency
            result = self.executor.compute_gradients(micro_batches[start:end], objective, loss_scale)
            metric_sums = result.metric_sums.clone() if metric_sums is None else metric_sums + result.metric_sums
            # Unscale here, so that the all-reduce and the clipping see unscaled gradients.
            arguments = result.flat_gradient, token_weight / loss_scale, start == 0, end >= len(micro_batches)
            run_on_worker(partial(self._accumulate_gradient, *arguments), self.distributed.device)
        assert metric_sums is not None
        gradient_norm = run_on_worker(partial(self._update_weights, learning_rate), self.distributed.device)
        return torch.cat([gradient_norm[None], metric_sums])

    def update_ema(self, stage_step: int) -> None:
        """Updates the exponential moving average with decay min(average_decay, stage_step / (stage_step + 9))."""
        update_rate = max(1 - self.settings.average_decay, 9 / (stage_step + 9))
        stride = _EMA_UPDATE_STRIDE if update_rate <= 0.1 else 1  # at a high decay, subsampling the steps is accurate
        if stage_step % stride == 0:
            update_weights = partial(
                torch.no_grad()(torch_internals.foreach_lerp_),
                *self._ema_pairs,
                1 - (1 - update_rate) ** stride,
            )
            run_on_worker(update_weights, self.distributed.device)

    def state_dict(self) -> dict[str, Tensor]:
        """Returns unsharded checkpoint tensors, independent of wrapper and world size. All ranks must call it."""
        tensors = self.counters.to_tensors()
        tensors |= TensorGroup.WEIGHTS.add_prefix(self.model.state_dict())
        tensors |= TensorGroup.EMA_WEIGHTS.add_prefix(self.ema_model.state_dict())
        for moment_name, group in _ADAM_MOMENT_GROUPS.items():
            tensors |= group.add_prefix(
                {name: self._get_moment(weight, moment_name) for name, weight in self.parameters.items()}
            )
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Restores all but `TensorGroup.WEIGHTS`, which must be loaded into the model before the engine wraps it."""
        saved_counters = StepCounters.from_tensors(tensors)
        if not (self.uses_loss_scaling and saved_counters.loss_scale > 1):  # the precision may have changed
            saved_counters = saved_counters._replace(loss_scale=self.counters.loss_scale)
        for counter, saved_counter in zip(self.counters, saved_counters, strict=True):
            counter.copy_(saved_counter)
        self.ema_model.load_state_dict(TensorGroup.EMA_WEIGHTS.select_tensors(tensors))
        for parameter_state in self.optimizer.state.values():
            parameter_state["step"].copy_(self.counters.update_count)
        for moment_name, group in _ADAM_MOMENT_GROUPS.items():
            moments = group.select_tensors(tensors)
            for name, weight in self.parameters.items():
                self._set_moment(weight, moment_name, moments[name].to(weight.device))

    def _initialize_optimizer_state(self) -> None:
        """Adam creates its state in its first step, but that step may be skipped or follow `load_state_dict`."""
        for group in self.optimizer.param_groups:
            for weight in group["params"]:
                moments = {moment_name: torch.zeros_like(weight) for moment_name in _ADAM_MOMENT_GROUPS}
                self.optimizer.state[weight] = {"step": weight.new_zeros((), dtype=torch.float32), **moments}

    def _update_counters(self, is_finite: Tensor) -> None:
        """Counts the step. Dynamic loss scaling halves loss_scale on overflow and doubles it periodically."""
        counters = self.counters
        is_skipped = ~is_finite
        counters.update_count.add_(is_finite)
        counters.skipped_count.add_(is_skipped)
        counters.consecutive_skip_count.add_(1).mul_(is_skipped)
        if self.uses_loss_scaling:
            should_grow = counters.steps_since_rescale.add_(1).mul_(is_finite) >= _LOSS_SCALE_GROWTH_INTERVAL
            counters.steps_since_rescale.mul_(~should_grow)
            counters.loss_scale.mul_(torch.where(is_finite, 1.0 + should_grow, 0.5)).clamp_(1, _MAX_LOSS_SCALE)

    def _initialize_data_parallelism(self) -> None:
        """All gradients are views of one buffer, so that a step has one all-reduce."""
        weights = list(self.parameters.values())
        self._flat_gradient = create_flat_gradient(self.model)
        self._gradients = split_flat_gradient(self._flat_gradient, weights)
        for weight, gradient in zip(weights, self._gradients, strict=True):
            weight.grad = gradient
        self.distributed.broadcast_from_main_([*self._ema_pairs[0], *self._ema_pairs[1]])

    def _accumulate_gradient(
        self, flat_gradient: Tensor, factor: Tensor | float, is_first: bool, is_last: bool
    ) -> None:
        if is_first:
            torch.mul(flat_gradient, factor, out=self._flat_gradient)
        else:
            self._flat_gradient.add_(flat_gradient * factor)
        if is_last:
            self.distributed.all_reduce_sum_(self._flat_gradient)

    def _update_weights(self, learning_rate: float) -> Tensor:
        """Returns the gradient norm before clipping."""
        if self._graph_cache is None:
            self._set_learning_rate(learning_rate)
            return self._apply_gradients({})["gradient_norm"]
        if self._replay_update is None:
            self._replay_update = self._capture_update(self._graph_cache)
        self._graph_learning_rate.fill_(learning_rate)
        return self._replay_update()["gradient_norm"]

    def _set_learning_rate(self, learning_rate: Tensor | float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate

    @torch.no_grad()
    def _capture_update(self, graph_cache: CudaGraphCache) -> Replay:
        """The recorder's warm-up calls are real updates, so the state is restored after them."""
        self._graph_learning_rate = torch.zeros((), device=self.distributed.device)
        self._set_learning_rate(self._graph_learning_rate)
        for group in self.optimizer.param_groups:
            group["capturable"] = True
        optimizer_state = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        tensors = [self._flat_gradient, *self.counters, *self.parameters.values(), *optimizer_state]
        saved_tensors = [tensor.clone() for tensor in tensors]
        replay = graph_cache.recorder(self._apply_gradients, {})
        torch_internals.foreach_copy_(tensors, saved_tensors)
        return replay

    def _apply_gradients(self, _: TensorDict) -> TensorDict:
        """Clips the gradients, runs the optimizer and counts the step."""
        total_norm = (self._flat_gradient @ self._flat_gradient).sqrt()  # on a CPU, twice as fast as torch.norm
        clip_norm = self.settings.clip_norm
        grad_divisor = None
        if clip_norm and self.settings.clip_each_tensor:
            norms = torch_internals.foreach_norm(self._gradients)
            torch_internals.foreach_div_(self._gradients, (norms / clip_norm).clamp(min=1))
        elif clip_norm:
            grad_divisor = (total_norm / clip_norm).clamp(min=1)
        is_finite = total_norm < torch.inf
        torch_internals.step_fused_adam(self.optimizer, grad_divisor, skip=~is_finite)
        self._update_counters(is_finite)
        return {"gradient_norm": total_norm}

    def _get_moment(self, weight: Tensor, moment_name: str) -> Tensor:
        return self.optimizer.state[weight][moment_name]

    def _set_moment(self, weight: Tensor, moment_name: str, value: Tensor) -> None:
        self.optimizer.state[weight][moment_name].copy_(value)
