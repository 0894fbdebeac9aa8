"""Measures the time and peak memory of startup, and of preparing and summarizing large files."""

import argparse
import csv
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.timing import (
    WINSUM_COMMAND,
    describe_machine,
    format_flags,
    format_table_header,
    format_table_row,
    read_jsonl_column,
)
from winsum.console import write_stdout

_STARTUP_ROUND_COUNT = 5
_IN_MEMORY_SCRIPT = """
import csv, sys, time, winsum
texts = [row["text"] for row in csv.DictReader(open(sys.argv[2], encoding="utf-8", newline=""))]
summarizer = winsum.Summarizer.from_pretrained(sys.argv[1])
start_time = time.perf_counter()
summarizer.summarize(texts)
sys.stdout.write(str(time.perf_counter() - start_time))
"""


def measure_command(*command: object) -> tuple[float, float]:
    """Returns the wall-clock seconds and the peak resident megabytes of `command`."""
    start_time = time.perf_counter()
    process = subprocess.Popen([str(argument) for argument in command], stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        raise SystemExit(f"Exit status {os.waitstatus_to_exitcode(wait_status)}: {command}")
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024


def write_repeated_rows(data: Path, row_count: int, directory: Path) -> Path:
    """Writes a CSV file that cycles through `data`. Each text gets its row index, so deduplication keeps all rows."""
    pairs = zip(read_jsonl_column(data, "text"), read_jsonl_column(data, "summary"), strict=True)
    repeated_pairs = itertools.islice(itertools.cycle(pairs), row_count)
    path = directory / f"{row_count}.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("text", "summary"))
        writer.writerows((f"{text} {index}", summary) for index, (text, summary) in enumerate(repeated_pairs))
    return path


def write_result(name: str, row_count: int, seconds: float, megabytes: float | None = None) -> None:
    rate = f"{row_count / seconds:,.0f}" if row_count else ""
    write_stdout(format_table_row([name, f"{seconds:.2f}", rate, f"{megabytes:,.0f}" if megabytes else ""]))


def report_startup(model: str) -> None:
    commands = {
        "`winsum --help`": (*WINSUM_COMMAND, "--help"),
        "`winsum train --help`": (*WINSUM_COMMAND, "train", "--help"),
        "`import torch`": (sys.executable, "-c", "import torch"),
        "`winsum summarize` on one text": (*WINSUM_COMMAND, "summarize", "--model", model, "Lovely strong tea."),
    }
    rounds = [[measure_command(*command) for command in commands.values()] for _ in range(_STARTUP_ROUND_COUNT)]
    for name, runs in zip(commands, zip(*rounds, strict=True), strict=True):
        write_result(name, 0, *map(median, zip(*runs, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with text and summary")
    parser.add_argument("--model", help="required for the startup and summarize measurements")
    parser.add_argument("--prepare", type=int, nargs="*", default=[570_000, 5_700_000], help="row counts")
    parser.add_argument("--summarize", type=int, nargs="*", default=[100_000, 1_000_000], help="row counts")
    options = parser.parse_args()
    write_stdout(f"{describe_machine()}\n\n{format_table_header('Workload', 'Seconds', 'Rows/s', 'Peak MB')}")
    if options.model:
        report_startup(options.model)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        for row_count in options.prepare:
            flags = format_flags(data=write_repeated_rows(options.data, row_count, directory), cache_dir=directory)
            measurement = measure_command(*WINSUM_COMMAND, "prepare", *flags)
            write_result(f"`winsum prepare`, {row_count:,} rows", row_count, *measurement)
        for index, row_count in enumerate(options.summarize if options.model else []):
            path = write_repeated_rows(options.data, row_count, directory)
            if not index:
                seconds = float(subprocess.check_output([sys.executable, "-c", _IN_MEMORY_SCRIPT, options.model, path]))
                write_result(f"`Summarizer.summarize`, {row_count:,} texts in memory", row_count, seconds)
            flags = format_flags(model=options.model, input=path, output=directory / "output.jsonl")
            measurement = measure_command(*WINSUM_COMMAND, "summarize", *flags)
            write_result(f"`winsum summarize`, {row_count:,} rows", row_count, *measurement)


if __name__ == "__main__":
    main()
