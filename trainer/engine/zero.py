"""The engine for DeepSpeed ZeRO stages 1 and 2."""

import contextlib
import logging
import os
import sys
import sysconfig
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from winsum.errors import InputError
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.runtime.cuda_graphs import CudaGraphCache
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.engine.engine import Engine
from winsum.trainer.engine.executor import get_trainable_parameters, split_flat_gradient
from winsum.trainer.settings import OptimizerSettings


class ZeroEngine(Engine):
    def __init__(
        self,
        model: Seq2SeqModel,
        settings: OptimizerSettings,
        distributed: DistributedContext,
        graph_cache: CudaGraphCache | None,
        deepspeed_config: dict[str, Any],
    ) -> None:
        self._deepspeed_config = deepspeed_config
        super().__init__(model, settings, distributed, graph_cache)

    def _initialize_data_parallelism(self) -> None:
        device = self.distributed.device
        os.environ.setdefault("DS_ACCELERATOR", device.type)
        # DeepSpeed looks for ninja on PATH, which lacks it if the virtual environment is not activated.
        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")
        with contextlib.redirect_stdout(sys.stderr):
            import deepspeed

            deepspeed.utils.logger.setLevel(logging.ERROR)
            if device.type == "cpu":
                # The shared-memory collectives are compiled on first use, and a killed build blocks every later start.
                sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # type: ignore[attr-defined]
            if not dist.is_initialized():
                _initialize_single_rank_group(device)
            try:
                self.deepspeed_engine = deepspeed.initialize(
                    model=_GradientInjector(self.model), optimizer=self.optimizer, config=self._deepspeed_config
                )[0]
            except (AssertionError, ValueError) as error:
                raise InputError(f"DeepSpeed rejected its config: {' '.join(str(error).split())}") from None

    def _accumulate_gradient(
        self, flat_gradient: Tensor, factor: Tensor | float, is_first: bool, is_last: bool
    ) -> None:
        self.deepspeed_engine.set_gradient_accumulation_boundary(is_last)
        gradient = flat_gradient * (factor * self.distributed.world_size)  # DeepSpeed averages over ranks
        self.deepspeed_engine.backward(self.deepspeed_engine(gradient))

    def _update_weights(self, learning_rate: float) -> Tensor:
        self._set_learning_rate(learning_rate)
        self.deepspeed_engine.step()
        zero_optimizer = self.deepspeed_engine.optimizer
        total_norm = torch.inf if zero_optimizer.overflow else zero_optimizer._global_grad_norm
        total_norm = torch.as_tensor(total_norm, device=self.distributed.device).float()
        self._update_counters(total_norm < torch.inf)
        return total_norm

    def _initialize_optimizer_state(self) -> None:
        super()._initialize_optimizer_state()
        # Links each parameter to its shard of the moments, for get_full_hp_param and set_full_hp_param.
        self.deepspeed_engine.optimizer._lazy_init_hp_params_optimizer_state()

    def _get_moment(self, weight: Tensor, moment_name: str) -> Tensor:
        return weight.get_full_hp_param(moment_name)  # type: ignore[attr-defined]

    def _set_moment(self, weight: Tensor, moment_name: str, value: Tensor) -> None:
        weight.set_full_hp_param(value, moment_name)  # type: ignore[attr-defined]


class _GradientInjector(nn.Module):
    """The module that DeepSpeed wraps. The backward pass of its output yields a gradient that is already computed."""

    def __init__(self, model: Seq2SeqModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, flat_gradient: Tensor) -> Tensor:
        return _PrecomputedGradient.apply(flat_gradient, *get_trainable_parameters(self.model))


class _PrecomputedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat_gradient: Tensor, *weights: Tensor) -> Tensor:
        ctx.flat_gradient = flat_gradient
        ctx.weights = weights
        return flat_gradient.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, *split_flat_gradient(ctx.flat_gradient * grad_output, ctx.weights)


def _initialize_single_rank_group(device: torch.device) -> None:
    """DeepSpeed requires a process group even without a launcher."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
