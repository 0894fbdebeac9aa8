"""Enables CUDA graphs if a replay equals eager execution."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from winsum.errors import InputError
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.ops.dispatch import enable_triton
from winsum.modeling.runtime.cuda_graphs import RECORDERS, CudaGraphCache
from winsum.modeling.startup.isolated_check import Failures, ModelSpec, assert_close_in_norm, run_isolated_check

logger = logging.getLogger(__name__)
Trial = Callable[[Seq2SeqModel, CudaGraphCache | None], list[Tensor]]  # must capture, then replay on other inputs


def create_verified_graph_cache(
    requested: bool | None,
    model: Seq2SeqModel,
    trial: Trial,
    triton_operator_names: Collection[str] = (),
    all_gather: Callable[[Any], list[Any]] = lambda value: [value],
    log_failure: bool = True,
) -> CudaGraphCache | None:
    """A graph cache if the device supports graphs and `trial` passes on every rank, else None."""
    create_recorder = RECORDERS.get(model.device.type)
    if requested and not create_recorder:
        raise InputError(f"--cuda-graphs needs a GPU, but the device is {model.device}")
    if requested is False or not create_recorder:
        return None
    arguments = create_recorder, trial, sorted(triton_operator_names)
    failures = run_isolated_check(_compare_replay_with_eager, ["graphs"], ModelSpec.from_model(model), *arguments)
    if failures := next(filter(None, all_gather(failures)), {}):
        if log_failure:
            logger.warning("CUDA graphs are disabled, because their check failed: %s", failures["graphs"])
        return None
    return CudaGraphCache(create_recorder(model.device))


def _compare_replay_with_eager(
    model: Seq2SeqModel, create_recorder: Any, trial: Trial, triton_operator_names: list[str]
) -> Failures:
    with enable_triton(triton_operator_names):
        eager_outputs = trial(model, None)
        replayed_outputs = trial(model, CudaGraphCache(create_recorder(model.device)))
    for eager, replayed in zip(eager_outputs, replayed_outputs, strict=True):
        assert_close_in_norm(replayed, eager, model.dtype, "CUDA graph output differs from eager output")
    return {}
