"""Compares training and decoding throughput with eole at equal model sizes, through each system's command line."""

import argparse
import itertools
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from benchmarks.end_to_end import eole_peer
from benchmarks.end_to_end.eole_peer import Eole, TokenIds
from benchmarks.timing import (
    WINSUM_COMMAND,
    Throughput,
    compute_median_rate,
    describe_machine,
    find_fastest_batch_size,
    format_flags,
    format_throughput_table,
    measure_interleaved,
    measure_seconds,
    read_jsonl_column,
    read_metric,
    read_training_throughput,
    run_command,
    write_jsonl_columns,
)
from winsum.console import write_stderr, write_stdout
from winsum.modeling.serialization.weights import load_bundle
from winsum.modeling.text.token_ids import FORM_COUNT
from winsum.modeling.text.tokenizer import Tokenizer

SHAPES_FILE = Path(__file__).parents[1] / "peer_shapes.yaml"
BEAM_SIZE = 4
OUTPUT_LENGTH = 6
SOFTMAX_SAMPLE_SIZE = 2000
MAX_RELATIVE_LOSS_INCREASE = 0.01
# In units of --steps. eole repeats fixed batches; winsum samples its batches, so it needs more steps to warm up.
WARMUP_INTERVAL_COUNT = 5
TIMED_INTERVAL_COUNT = 6

RunsBySystem = dict[str, list[Throughput]]
DecodeFunction = Callable[[Path, str, int, int, int], None]


class Winsum:
    """Runs winsum through the same interface as `Eole`."""

    def __init__(self, directory: Path, data_directory: Path, step_count: int) -> None:
        self.directory = directory
        self.data_directory = data_directory
        self.step_count = step_count
        self.seeds = itertools.count(1)  # one per run, so that the median covers different batches
        self.run_directory = directory
        directory.mkdir()

    def time_training(self, precision: str, sample_size: int = 0) -> Throughput:
        self.train_model(precision, (WARMUP_INTERVAL_COUNT + TIMED_INTERVAL_COUNT) * self.step_count, sample_size)
        return read_training_throughput(self.run_directory, WARMUP_INTERVAL_COUNT)

    def measure_validation_loss(self, precision: str, step_count: int, sample_size: int) -> float:
        """Trains with a fixed seed. The validation loss always uses the full softmax."""
        self.train_model(precision, step_count, sample_size, seed=0, eval_rows=1000)
        return read_metric(self.run_directory, "validation/loss")[-1]

    def train_model(self, precision: str, step_count: int, sample_size: int = 0, **settings: int) -> None:
        seed = next(self.seeds)
        self.run_directory = self.directory / f"run-{seed}"
        flags = format_flags(
            config=SHAPES_FILE,
            data=self.data_directory,
            output_dir=self.run_directory,
            max_steps=step_count,
            precision=precision,
            sampled_softmax=sample_size,
            log_every=self.step_count,
            eval_every=1_000_000,
            tune_search="false",
            **{"seed": seed, "eval_rows": 50} | settings,
        )
        run_command(*WINSUM_COMMAND, "train", *flags)

    def decode_file(self, source: Path, precision: str, batch_size: int, beam_size: int, length: int) -> None:
        output = self.directory / "predictions.jsonl"
        output.unlink(missing_ok=True)
        flags = format_flags(
            model=self.run_directory / "model",
            input=source,
            output=output,
            precision=precision,
            batch_size=batch_size,
            beam_size=beam_size,
            min_length=length,
            max_length=length,
        )
        run_command(*WINSUM_COMMAND, "summarize", *flags)


def encode_token_ids(tokenizer: Tokenizer, texts: list[str], max_length: int) -> list[TokenIds]:
    """winsum's tokenization and truncation, without the surface forms of its packed ids."""
    return [(row // FORM_COUNT).tolist() for row in tokenizer.encode(texts, max_length).get_rows()]


def compare_training(winsum: Winsum, eole: Eole, options: argparse.Namespace) -> RunsBySystem:
    systems = {}
    for precision in options.precisions:
        systems[f"winsum {precision}"] = partial(winsum.time_training, precision)
        systems[f"sampled {precision}"] = partial(winsum.time_training, precision, SOFTMAX_SAMPLE_SIZE)
        systems[f"eole {precision}"] = partial(eole.time_training, precision)
        if precision == "bf16":  # eole has two bf16 modes, and the ratios use the faster one
            systems["eole bf16 (no autocast)"] = partial(eole.time_training, precision, autocast=False)
    return measure_interleaved(systems, options.rounds)


def compare_sampled_softmax(winsum: Winsum, runs: RunsBySystem, options: argparse.Namespace) -> dict[str, float]:
    """Reports the speedup over eole, and the validation loss relative to the full softmax."""
    ratio = find_best_rate(runs, "sampled") / find_best_rate(runs, "eole")
    measure_loss = partial(winsum.measure_validation_loss, options.precisions[0], options.loss_steps)
    full_loss = measure_loss(0)
    sampled_loss = measure_loss(SOFTMAX_SAMPLE_SIZE)
    comparison = "within" if sampled_loss <= full_loss * (1 + MAX_RELATIVE_LOSS_INCREASE) else "NOT within"
    write_stdout(
        f"With --sampled-softmax {SOFTMAX_SAMPLE_SIZE}: {ratio:.2f}×. After {options.loss_steps} steps its validation "
        f"loss is {sampled_loss:.3f} against {full_loss:.3f}, which is {comparison} {MAX_RELATIVE_LOSS_INCREASE:.0%}."
    )
    return {"ratio": ratio, "loss": sampled_loss, "full_loss": full_loss}


def time_decoding(
    decode_file: DecodeFunction, one_text_file: Path, full_file: Path, text_count: int, precision: str, batch_size: int
) -> Throughput:
    """Excludes the startup time by subtracting a run on `one_text_file`."""
    arguments = (precision, batch_size, BEAM_SIZE, OUTPUT_LENGTH)
    startup_seconds = measure_seconds(decode_file, one_text_file, *arguments)
    total_seconds = measure_seconds(decode_file, full_file, *arguments)
    if total_seconds <= startup_seconds:
        raise SystemExit(f"Decoding {text_count} texts took no longer than startup; increase --texts.")
    return Throughput((text_count - 1) / (total_seconds - startup_seconds))


def compare_decoding(
    winsum: Winsum, eole: Eole, texts: list[str], rows: list[TokenIds], options: argparse.Namespace
) -> RunsBySystem:
    inputs: dict[str, tuple[DecodeFunction, Path, Path]] = {
        "winsum": (
            winsum.decode_file,
            write_jsonl_columns(winsum.directory / "one.jsonl", text=texts[:1]),
            write_jsonl_columns(winsum.directory / "all.jsonl", text=texts),
        ),
        "eole": (
            eole.decode_file,
            eole_peer.write_token_ids(eole.directory / "one.src", rows[:1]),
            eole_peer.write_token_ids(eole.directory / "all.src", rows),
        ),
    }
    systems = {}
    # winsum's "auto" uses int8 if the CPU supports it. eole's int8 decoding fails on this model.
    for precision, system in [("auto", "winsum"), *itertools.product(options.precisions, inputs)]:
        measure = partial(time_decoding, *inputs[system], len(texts), precision)
        batch_size = find_fastest_batch_size(f"{system} {precision}", measure, options.batch_sizes)
        systems[f"{system} {precision} (batch {batch_size})"] = partial(measure, batch_size)
    return measure_interleaved(systems, options.rounds)


def find_best_rate(runs_by_system: RunsBySystem, name_prefix: str) -> float:
    return max(compute_median_rate(runs) for name, runs in runs_by_system.items() if name.startswith(name_prefix))


def report_comparison(title: str, unit: str, runs: RunsBySystem, precisions: Sequence[str]) -> dict[str, Any]:
    """Writes one comparison to stdout, and returns its entry for the JSON results."""
    ratios = {
        name: find_best_rate(runs, f"winsum {name}") / find_best_rate(runs, f"eole {name}") for name in precisions
    }
    ratios["best against best"] = find_best_rate(runs, "winsum") / find_best_rate(runs, "eole")
    write_stdout(f"\n### {title}\n\n{format_throughput_table(runs, unit)}\n")
    write_stdout("winsum / eole: " + ", ".join(f"{name} {ratio:.2f}×" for name, ratio in ratios.items()))
    return {
        "medians": {name: compute_median_rate(system_runs) for name, system_runs in runs.items()},
        "runs": {name: list(map(asdict, system_runs)) for name, system_runs in runs.items()},
        "ratios": ratios,
    }


def run_comparisons(
    options: argparse.Namespace, shapes: Mapping[str, Any], eole_executable: Path, temporary_directory: Path
) -> dict[str, Any]:
    texts = read_jsonl_column(options.data / "train.jsonl", "text")
    summaries = read_jsonl_column(options.data / "train.jsonl", "summary")
    write_stderr("Training winsum's tokenizer, which both systems use")
    winsum = Winsum(temporary_directory / "winsum", options.data, options.steps)
    winsum.train_model(options.precisions[0], 2)
    tokenizer = load_bundle(winsum.run_directory / "model").tokenizer
    encode_texts = partial(encode_token_ids, tokenizer, max_length=shapes["max_source_length"])
    shapes = {**shapes, "vocab_size": len(tokenizer)}  # a small corpus yields fewer tokens than requested
    pairs = zip(encode_texts(texts), encode_texts(summaries), strict=True)
    eole = Eole(eole_executable, temporary_directory / "eole", shapes, pairs, options.steps)

    results: dict[str, Any] = {"machine": describe_machine(), "eole": eole_peer.VERSION, "shapes": shapes}
    write_stdout(f"winsum and eole {eole_peer.VERSION} on {options.data.resolve().name}: {describe_machine()}")
    if options.only == "decode":
        eole.train_model(options.precisions[0], 2)  # with a forced output length, the weights do not affect the time
    else:
        runs = compare_training(winsum, eole, options)
        title = "Training (tokens are source plus target)"
        results["train"] = report_comparison(title, "examples", runs, options.precisions)
        results["sampled"] = compare_sampled_softmax(winsum, runs, options)
        results["eole_epoch_seconds"] = epoch_seconds = len(texts) / find_best_rate(runs, "eole")
        write_stdout(f"\nOne eole epoch of {len(texts):,} examples at its best rate: {epoch_seconds:.0f} s")
    if options.only != "train":
        texts = (read_jsonl_column(options.data / "validation.jsonl", "text") + texts)[: options.texts]
        runs = compare_decoding(winsum, eole, texts, encode_texts(texts), options)
        title = f"Decoding {len(texts):,} texts (beam {BEAM_SIZE}, {OUTPUT_LENGTH} tokens each)"
        results["decode"] = report_comparison(title, "texts", runs, options.precisions)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="directory with train, validation and test.jsonl")
    parser.add_argument("--work-dir", type=Path, default=Path("runs/benchmark"), help="directory for eole and results")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=24, help=f"timed eole steps; winsum runs {TIMED_INTERVAL_COUNT}×")
    parser.add_argument("--loss-steps", type=int, default=400, help="training steps of the sampled softmax loss check")
    parser.add_argument("--texts", type=int, default=6000, help="texts to decode per run")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64, 128, 256], help="decoding candidates")
    parser.add_argument("--precisions", nargs="+", choices=["bf16", "fp32"], default=["bf16", "fp32"])
    parser.add_argument("--only", choices=["train", "decode"])
    options = parser.parse_args()
    if min(options.rounds, options.steps, options.loss_steps, options.texts, *options.batch_sizes) < 1:
        parser.error("counts and sizes must be at least 1")
    for file_name in ("train.jsonl", "validation.jsonl"):
        if not (options.data / file_name).is_file():
            parser.error(f"--data {options.data} has no {file_name}")

    work_directory = options.work_dir.resolve()
    eole_executable = eole_peer.install_eole(work_directory / "eole-venv")
    shapes = yaml.safe_load(SHAPES_FILE.read_text())
    with tempfile.TemporaryDirectory(dir=work_directory) as temporary_directory:
        results = run_comparisons(options, shapes, eole_executable, Path(temporary_directory))
    path = options.work_dir / f"against_eole{f'_{options.only}' if options.only else ''}.json"
    path.write_text(json.dumps(results, indent=2) + "\n")
    write_stderr(f"Wrote {path}")


if __name__ == "__main__":
    main()
