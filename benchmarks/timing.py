"""Shared benchmark helpers: subprocesses, interleaved timing rounds and Markdown tables."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import harmonic_mean, median

from winsum.console import write_stderr
from winsum.modeling.runtime.cpu import count_usable_cores
from winsum.settings import format_flag

THREAD_COUNT = count_usable_cores()  # overrides the default of every compared system
WINSUM_COMMAND = (sys.executable, "-m", "winsum")


@dataclass(frozen=True)
class Throughput:
    """One timed run. The ratio of the two rates shows whether the compared systems had equally long inputs."""

    examples_per_second: float
    tokens_per_second: float | None = None


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{match[1] if match else platform.processor() or platform.machine()}, {THREAD_COUNT} threads"


def read_jsonl_column(path: Path, column: str) -> list[str]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line)[column] for line in lines if line.strip()]


def write_jsonl_columns(path: Path, **columns: Sequence[str]) -> Path:
    rows = zip(*columns.values(), strict=True)
    path.write_text("".join(json.dumps(dict(zip(columns, row, strict=True))) + "\n" for row in rows))
    return path


def run_command(*command: object, thread_count: int = THREAD_COUNT, use_gpus: bool = False) -> str:
    """Returns the command's stdout and stderr, merged. Exits if its status is not 0."""
    arguments = [str(argument) for argument in command]
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(thread_count))
    environment |= {"WANDB_MODE": "offline"} | ({} if use_gpus else {"CUDA_VISIBLE_DEVICES": ""})
    process = subprocess.run(arguments, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if process.returncode:
        raise SystemExit(f"{process.stdout[-4000:]}\nExit status {process.returncode}: {' '.join(arguments)}")
    return process.stdout


def format_flags(**values: object) -> list[str]:
    return [f"{format_flag(name)}={value}" for name, value in values.items() if value is not None]


def read_metric(run_directory: Path, metric: str) -> list[float]:
    records = map(json.loads, (run_directory / "metrics.jsonl").read_text().splitlines())
    return [record[metric] for record in records if metric in record]


def read_training_throughput(run_directory: Path, warmup_record_count: int) -> Throughput:
    """The mean over the run's metrics records, excluding the first `warmup_record_count`."""
    example_rates = read_metric(run_directory, "train/examples_per_second")[warmup_record_count:]
    token_rates = read_metric(run_directory, "train/tokens_per_second")[warmup_record_count:]
    lengths = [token_rate / example_rate for token_rate, example_rate in zip(token_rates, example_rates, strict=True)]
    mean_rate = harmonic_mean(example_rates)  # the records cover equal example counts, not equal durations
    return Throughput(mean_rate, mean_rate * sum(lengths) / len(lengths))


def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


def find_fastest_batch_size(name: str, measure: Callable[[int], Throughput], batch_sizes: Sequence[int]) -> int:
    """Measures each size once. These runs are not reported, because the maximum of noisy runs is biased upwards."""
    if len(batch_sizes) == 1:
        return batch_sizes[0]
    rates = {size: measure(size).examples_per_second for size in batch_sizes}
    write_stderr(f"{name}, texts/s by batch size: " + ", ".join(f"{size}: {rate:.0f}" for size, rate in rates.items()))
    return max(rates, key=rates.__getitem__)


def measure_interleaved(
    systems: Mapping[str, Callable[[], Throughput]], round_count: int
) -> dict[str, list[Throughput]]:
    """Runs every system once per round, so that drift in the machine's speed affects all of them."""
    runs: dict[str, list[Throughput]] = {name: [] for name in systems}
    for round_number in range(1, round_count + 1):
        for name, measure in systems.items():
            runs[name].append(measure())
            write_stderr(f"round {round_number}/{round_count}, {name}: {runs[name][-1].examples_per_second:.1f}/s")
    return runs


def compute_median_rate(runs: Sequence[Throughput]) -> float:
    return median(run.examples_per_second for run in runs)


def format_table_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_table_header(*column_names: str) -> str:
    return f"{format_table_row(column_names)}\n{'|---' * len(column_names)}|"


def format_throughput_table(runs_by_system: Mapping[str, Sequence[Throughput]], unit: str) -> str:
    """A Markdown table with each system's median and individual runs."""
    rows = []
    for name, runs in runs_by_system.items():
        row = {
            "System": name,
            f"Median {unit}/s": f"{compute_median_rate(runs):,.1f}",
            "Runs": " / ".join(f"{run.examples_per_second:,.1f}" for run in runs),
        }
        if token_rates := [run.tokens_per_second for run in runs if run.tokens_per_second]:
            row["Median tokens/s"] = f"{median(token_rates):,.0f}"
            row["Tokens per example"] = f"{sum(token_rates) / sum(run.examples_per_second for run in runs):.1f}"
        rows.append(row)
    return "\n".join([format_table_header(*rows[0]), *(format_table_row(row.values()) for row in rows)])
