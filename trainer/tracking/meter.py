"""Aggregates per-step training metrics over one logging interval."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from winsum.trainer.distributed.context import DistributedContext


class BatchStatistics(NamedTuple):
    """The size of one rank's shard of one step's batch."""

    example_count: int
    source_token_count: int
    target_token_count: int
    padding_fraction: float


class TrainingMeter:
    """Buffers each step's loss and gradient norm on the device, so that an interval needs one synchronization."""

    def __init__(self, distributed: DistributedContext) -> None:
        self._distributed = distributed
        self._start_interval()

    def record_step(self, statistics: BatchStatistics, step_metrics: Tensor) -> None:
        """`step_metrics` holds the global gradient norm, this rank's summed loss, and its sums of further metrics."""
        self._step_metrics.append(step_metrics)
        self._statistics.append(statistics)

    def exclude_time(self, seconds: float) -> None:
        """Excludes `seconds` of validation or checkpointing from the throughput."""
        self._start_time += seconds

    def collect_metrics(self, metric_names: Sequence[str] = ()) -> dict[str, float]:
        """Returns the interval's metrics over all ranks and starts a new interval. Collective: every rank calls it.

        `metric_names` name the further metrics of `record_step`, which are averaged over examples.
        """
        distributed = self._distributed
        step_metrics = torch.stack(self._step_metrics).cpu().double()  # synchronizes the GPU
        gradient_norms = step_metrics[:, 0]
        local_rows = [
            [*counts, *sums] for counts, sums in zip(self._statistics, step_metrics[:, 1:].tolist(), strict=True)
        ]
        step_totals = torch.tensor(distributed.all_gather(local_rows), dtype=torch.float64).sum(0)
        example_counts, source_token_counts, target_token_counts, padding_fractions, losses, *metric_sums = (
            step_totals.T
        )
        is_finite = gradient_norms.isfinite()  # the optimizer skipped the other steps
        seconds = time.perf_counter() - self._start_time
        self._start_interval()
        on_gpu = distributed.device.type == "cuda"
        memory_bytes = torch.cuda.max_memory_allocated() if on_gpu else psutil.Process().memory_info().rss
        return {
            "loss": float(losses[is_finite].sum() / target_token_counts[is_finite].sum()),
            "gradient_norm": float(gradient_norms[is_finite].mean()),
            "examples_per_second": float(example_counts.sum()) / seconds,
            "tokens_per_second": float(source_token_counts.sum() + target_token_counts.sum()) / seconds,
            "padding_share": float(padding_fractions.mean()) / distributed.world_size,
            "memory_mb": memory_bytes / 2**20,
            **{
                name: float(sums.sum() / example_counts.sum())
                for name, sums in zip(metric_names, metric_sums, strict=True)
            },
        }

    def _start_interval(self) -> None:
        self._step_metrics: list[Tensor] = []
        self._statistics: list[BatchStatistics] = []
        self._start_time = time.perf_counter()
