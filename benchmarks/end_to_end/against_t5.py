"""Compares the throughput of trained models with flan-t5-small in CTranslate2 (greedy, int8)."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import ctranslate2
import torch
from transformers import AutoTokenizer

from benchmarks.timing import (
    THREAD_COUNT,
    Throughput,
    compute_median_rate,
    describe_machine,
    find_fastest_batch_size,
    format_throughput_table,
    measure_interleaved,
    measure_seconds,
    read_jsonl_column,
)
from winsum import Summarizer
from winsum.console import write_stdout

T5_MODEL = "google/flan-t5-small"
MAX_SOURCE_LENGTH = 200
SECONDS_PER_RUN = 5


class T5:
    """The model is not fine-tuned, so its output length is forced to the mean length of `summaries`."""

    def __init__(self, summaries: list[str]) -> None:
        self.tokenizer: Any = AutoTokenizer.from_pretrained(T5_MODEL)
        # Includes the end token, which takes one decoder step.
        self.length = round(mean(map(len, self.tokenizer(summaries)["input_ids"])))
        with tempfile.TemporaryDirectory() as directory:
            ctranslate2.converters.TransformersConverter(T5_MODEL).convert(directory, quantization="int8", force=True)
            self.translator = ctranslate2.Translator(
                directory, compute_type="int8", inter_threads=THREAD_COUNT, intra_threads=1
            )

    def summarize_texts(self, texts: list[str], batch_size: int) -> list[str]:
        """CTranslate2 sorts by length, and distributes batches over its threads."""
        rows = self.tokenizer(texts, truncation=True, max_length=MAX_SOURCE_LENGTH)["input_ids"]
        results = self.translator.translate_batch(
            list(map(self.tokenizer.convert_ids_to_tokens, rows)),
            max_batch_size=batch_size,
            beam_size=1,
            min_decoding_length=self.length,
            max_decoding_length=self.length,
        )
        return [self.tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]


def sample_by_length(texts: list[str], count: int) -> list[str]:
    """`count` texts with the length distribution of `texts`, so that the work per text does not depend on `count`."""
    sorted_texts = sorted(texts, key=len)
    return [sorted_texts[int((index + 0.5) * len(sorted_texts) / count)] for index in range(count)]


def measure_throughput(summarize: Callable[[list[str]], object], texts: list[str]) -> Throughput:
    return Throughput(len(texts) / measure_seconds(summarize, texts))


def calibrate_workload(summarize: Callable[[list[str]], object], texts: list[str], trial_size: int) -> list[str]:
    """Warms up `summarize`, and returns a sample of `texts` that takes `SECONDS_PER_RUN`."""
    trial_texts = sample_by_length(texts, trial_size)
    summarize(trial_texts)
    return sample_by_length(
        texts, max(trial_size, round(SECONDS_PER_RUN * measure_throughput(summarize, trial_texts).examples_per_second))
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", type=Path, nargs="+", required=True, help="directories of trained or exported models"
    )
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with text and summary")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 16, 32], help="candidates for T5")
    options = parser.parse_args()
    if min(options.rounds, *options.batch_sizes) < 1:
        parser.error("counts and sizes must be at least 1")
    if not options.data.is_file():
        parser.error(f"{options.data} is not a file")

    torch.set_num_threads(THREAD_COUNT)
    texts = read_jsonl_column(options.data, "text")
    t5 = T5(read_jsonl_column(options.data, "summary"))
    t5_texts = calibrate_workload(partial(t5.summarize_texts, batch_size=16), texts, 128)

    def measure_t5(batch_size: int) -> Throughput:
        return measure_throughput(partial(t5.summarize_texts, batch_size=batch_size), t5_texts)

    t5_batch_size = find_fastest_batch_size(T5_MODEL, measure_t5, options.batch_sizes)
    t5_label = f"{T5_MODEL} ({len(t5_texts):,} texts, batch {t5_batch_size}, {t5.length} tokens each)"
    systems: dict[str, Callable[[], Throughput]] = {t5_label: partial(measure_t5, t5_batch_size)}
    for directory in options.model:
        summarize = Summarizer.from_pretrained(directory).summarize
        systems[f"winsum {directory.name}"] = partial(
            measure_throughput, summarize, calibrate_workload(summarize, texts, 1000)
        )
        summarize_greedily = partial(summarize, beam_size=1)
        systems[f"winsum {directory.name}, greedy"] = partial(
            measure_throughput, summarize_greedily, calibrate_workload(summarize_greedily, texts, 1000)
        )
    runs = measure_interleaved(systems, options.rounds)
    write_stdout(f"{describe_machine()}\n\n{format_throughput_table(runs, 'texts')}\n")
    for name in list(runs)[1:]:
        write_stdout(
            f"{name} / {T5_MODEL}: {compute_median_rate(runs[name]) / compute_median_rate(runs[t5_label]):.1f}×"
        )


if __name__ == "__main__":
    main()
