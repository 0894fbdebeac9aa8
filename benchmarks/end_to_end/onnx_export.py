"""Compares an export with its torch model: time to the first summary, single-text latency, and agreement."""

import argparse
import itertools
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.timing import describe_machine, format_table_header, format_table_row, read_jsonl_column, run_command
from winsum import Summarizer
from winsum.console import write_stdout

_ROUND_COUNT = 3
_LATENCY_TEXT_COUNT = 100
_LATENCY_SCRIPT = """
import sys, time, winsum
summarizer = winsum.Summarizer.from_pretrained(sys.argv[1])
for text in sys.argv[2:]:
    summarizer.summarize(text)
    sys.stdout.write(f"{time.time()} ")
"""


def measure_latencies(python: Path, model_directory: Path, texts: list[str]) -> tuple[float, float]:
    """Seconds from the start of a new process to its first summary, and the median seconds per later summary."""
    start_time = time.time()
    end_times = list(map(float, run_command(python, "-P", "-c", _LATENCY_SCRIPT, model_directory, *texts).split()))
    return end_times[0] - start_time, median(later - earlier for earlier, later in itertools.pairwise(end_times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--export", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with text")
    parser.add_argument("--python", type=Path, default=sys.executable, help="interpreter that runs the export")
    options = parser.parse_args()
    texts = read_jsonl_column(options.data, "text")
    interpreters = {options.model: Path(sys.executable), options.export: options.python}
    torch_summarizer = Summarizer.from_pretrained(options.model, precision="fp32")
    onnx_summarizer = Summarizer.from_pretrained(options.export)
    write_stdout(f"{describe_machine()}\n\n{format_table_header('Model', 'First summary (s)', 'One text (ms)')}")
    rounds = [
        [measure_latencies(python, model, texts[:_LATENCY_TEXT_COUNT]) for model, python in interpreters.items()]
        for _ in range(_ROUND_COUNT)
    ]
    for model, runs in zip(interpreters, zip(*rounds, strict=True), strict=True):
        startup_seconds, latency_seconds = map(median, zip(*runs, strict=True))
        write_stdout(format_table_row([model.name, f"{startup_seconds:.2f}", f"{1000 * latency_seconds:.1f}"]))
    for name, overrides in {"Saved search settings": {}, "Greedy": {"beam_size": 1}}.items():
        expected = torch_summarizer.summarize(texts, **overrides)
        match_count = sum(map(str.__eq__, expected, onnx_summarizer.summarize(texts, **overrides)))
        write_stdout(f"{name}: identical summaries for {match_count:,} of {len(texts):,} texts")


if __name__ == "__main__":
    main()
