"""Times training and summarizing on one thread, on two, and on two while a busy loop occupies one core."""

import argparse
import contextlib
import hashlib
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.timing import (
    WINSUM_COMMAND,
    Throughput,
    compute_median_rate,
    describe_machine,
    format_flags,
    format_throughput_table,
    measure_interleaved,
    read_training_throughput,
    run_command,
)
from winsum.console import write_stdout

_SUMMARIZE_SCRIPT = """
import json, sys, time, winsum
texts = [json.loads(line)["text"] for line in open(sys.argv[2])][: int(sys.argv[3])]
summarizer = winsum.Summarizer.from_pretrained(sys.argv[1])
summarizer.summarize(texts[::4])
start_time = time.perf_counter()
summaries = summarizer.summarize(texts)
sys.stdout.write(f"{summaries} {len(texts) / (time.perf_counter() - start_time)}")
"""
Workload = Callable[[int], tuple[Throughput, bytes]]  # thread count -> throughput and output


@contextlib.contextmanager
def run_busy_loop() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def time_training(data_directory: Path, step_count: int, thread_count: int) -> tuple[Throughput, bytes]:
    with tempfile.TemporaryDirectory() as directory:
        held_out_file = Path(directory, "held_out.jsonl")  # 20 rows, to keep evaluation short
        held_out_file.write_text("".join((data_directory / "validation.jsonl").read_text().splitlines(True)[:20]))
        flags = format_flags(
            data=data_directory / "train.jsonl",
            validation_data=held_out_file,
            test_data=held_out_file,
            output_dir=directory,
            max_steps=3 * step_count,
            log_every=step_count,
            threads=thread_count,
            wandb_mode="disabled",
        )
        run_command(*WINSUM_COMMAND, "train", *flags, thread_count=thread_count)
        return read_training_throughput(Path(directory), 1), Path(directory, "model/model.safetensors").read_bytes()


def time_summarizing(model: Path, data_directory: Path, text_count: int, thread_count: int) -> tuple[Throughput, bytes]:
    command = (sys.executable, "-c", _SUMMARIZE_SCRIPT, model, data_directory / "train.jsonl", text_count)
    summaries, rate = run_command(*command, thread_count=thread_count).rsplit(" ", 1)
    return Throughput(float(rate)), summaries.encode()


def compare_thread_counts(title: str, unit: str, workload: Workload, round_count: int) -> None:
    two_thread_digests = set()

    def measure_workload(thread_count: int, contended: bool = False) -> Throughput:
        with run_busy_loop() if contended else contextlib.nullcontext():
            throughput, output = workload(thread_count)
        if thread_count == 2:
            two_thread_digests.add(hashlib.sha256(output).digest())
        return throughput

    configurations = {
        "one thread": partial(measure_workload, 1),
        "two threads": partial(measure_workload, 2),
        "two threads, one core busy": partial(measure_workload, 2, contended=True),
    }
    runs = measure_interleaved(configurations, round_count)
    one_thread_rate, two_thread_rate, contended_rate = map(compute_median_rate, runs.values())
    write_stdout(f"### {title}\n\n{format_throughput_table(runs, unit)}\n")
    write_stdout(f"Speedup over one thread: {two_thread_rate / one_thread_rate:.2f}×")
    write_stdout(f"With one core busy: {contended_rate / one_thread_rate:.2f}×")
    write_stdout(f"Outputs of the two-thread runs: {'identical' if len(two_thread_digests) == 1 else 'DIFFERENT'}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="directory with train.jsonl and validation.jsonl")
    parser.add_argument("--model", type=Path, help="a trained or exported model; without it, only training is timed")
    parser.add_argument("--steps", type=int, default=60, help="warmup steps; twice as many are timed; 0 skips training")
    parser.add_argument("--texts", type=int, default=3000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    write_stdout(f"{describe_machine()}\n")
    if options.steps:
        compare_thread_counts(
            "Training", "examples", partial(time_training, options.data, options.steps), options.rounds
        )
    if options.model:
        workload = partial(time_summarizing, options.model, options.data, options.texts)
        compare_thread_counts("Summarizing", "texts", workload, options.rounds)


if __name__ == "__main__":
    main()
