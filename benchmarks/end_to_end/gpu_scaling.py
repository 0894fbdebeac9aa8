"""Measures weak scaling of training over this machine's GPUs, with 512 examples per GPU."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.timing import (
    format_flags,
    format_table_header,
    format_table_row,
    read_training_throughput,
    run_command,
    write_jsonl_columns,
)
from winsum.console import write_stdout
from winsum.data_tools.corpus.synthetic import generate_reviews

EXAMPLES_PER_RANK = 512
TARGET_EFFICIENCY = 0.85
SYNTHETIC_ROW_COUNT = 60_000


def measure_training_rate(data: str | Path, run_directory: Path, world_size: int, options: argparse.Namespace) -> float:
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", f"--num_processes={world_size}"]
    flags = format_flags(
        data=data,
        output_dir=run_directory,
        batch_size=EXAMPLES_PER_RANK * world_size,
        max_steps=options.steps,
        log_every=options.steps // 2,
        eval_every=options.steps,
        eval_rows=50,
        tune_search=False,
        wandb_mode="disabled",
    )
    command = [sys.executable, *(launcher if world_size > 1 else []), "-m", "winsum", "train", *flags]
    run_command(*command, thread_count=1, use_gpus=not options.cpu_ranks)
    return read_training_throughput(run_directory, 1).examples_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="training data with at least 40,000 rows (default: synthetic reviews)")
    parser.add_argument("--steps", type=int, default=600, help="the first half captures CUDA graphs and is not timed")
    parser.add_argument("--cpu-ranks", type=int, help="use this many CPU ranks instead of the GPUs")
    options = parser.parse_args()
    if not (max_world_size := options.cpu_ranks or torch.cuda.device_count()):
        raise SystemExit("No CUDA device is available; pass --cpu-ranks to run on the CPU.")
    world_sizes = sorted({max_world_size, *(1 << exponent for exponent in range(max_world_size.bit_length()))})
    with tempfile.TemporaryDirectory() as directory:
        if not (data := options.data):
            texts, summaries = zip(*generate_reviews(SYNTHETIC_ROW_COUNT), strict=True)
            data = write_jsonl_columns(Path(directory, "reviews.jsonl"), text=texts, summary=summaries)
        rates = {size: measure_training_rate(data, Path(directory, str(size)), size, options) for size in world_sizes}
    device_name = "CPU ranks" if options.cpu_ranks else torch.cuda.get_device_name()
    write_stdout(f"{device_name}; the target efficiency is {TARGET_EFFICIENCY:.0%} on 8 ranks\n")
    write_stdout(format_table_header("Ranks", "Examples/s", "Efficiency"))
    for world_size, rate in rates.items():
        write_stdout(format_table_row([world_size, f"{rate:,.0f}", f"{rate / world_size / rates[1]:.0%}"]))


if __name__ == "__main__":
    main()
