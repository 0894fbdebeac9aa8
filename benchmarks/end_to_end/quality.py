"""Trains one model per seed and reports the metrics of docs/quality.md. Other flags go to `winsum train`.

Runs are kept in --work-dir, so the same command resumes after an interruption.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.end_to_end.judges import Judges
from benchmarks.timing import (
    THREAD_COUNT,
    WINSUM_COMMAND,
    format_flags,
    format_table_header,
    format_table_row,
    run_command,
    write_jsonl_columns,
)
from winsum import Result, Summarizer
from winsum.console import write_stdout
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.settings import DataSettings


def compute_sense_gap(sense_scores: np.ndarray, results: list[Result]) -> float:
    """The mean sense of the more confident half of the rows minus that of the less confident half."""
    order = np.argsort([result.confidence or 0.0 for result in results[: len(sense_scores)]])
    lower_half, upper_half = np.array_split(sense_scores[order], 2)
    return upper_half.mean() - lower_half.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", required=True)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--judged", type=int, default=300, help="number of test rows for the sense metric")
    parser.add_argument("--reviews", action="store_true", help="also measure flipped sentiment, on all test rows")
    parser.add_argument("--work-dir", type=Path, help="default: runs/quality/ and the name of --data")
    options, training_flags = parser.parse_known_args()
    work_directory = options.work_dir or Path("runs/quality", Path(options.data).name)
    run_directories = [work_directory / f"seed-{seed}" for seed in range(options.seeds)]

    def train_model(seed: int) -> None:
        thread_count = max(1, THREAD_COUNT // options.seeds)
        flags = format_flags(
            data=options.data, output_dir=run_directories[seed], seed=seed, wandb_mode="disabled", threads=thread_count
        )
        run_command(*WINSUM_COMMAND, "train", *flags, *training_flags)

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        list(pool.map(train_model, range(options.seeds)))
    rows = CorpusBuilder(DataSettings(data=options.data)).prepare_corpus().read_held_out_rows("test")
    texts = [text for text, _ in rows]
    references = [summaries[0] for _, summaries in rows]
    results = [Summarizer.from_pretrained(directory).generate(texts) for directory in run_directories]
    predictions = [[result.candidates[0].text for result in seed_results] for seed_results in results]
    judges = Judges()
    reference_sense, *sense_scores = judges.compute_sense(texts[: options.judged], [references, *predictions])
    flip_rates = [np.nan] * options.seeds
    if options.reviews:
        flip_rates = judges.compute_flip_rates(texts, references, predictions)

    metrics_by_row = {}
    for seed, directory in enumerate(run_directories):
        report = json.loads((directory / "report.json").read_bytes())
        metrics_by_row[directory.name] = {
            "ROUGE-1": report["model"]["rouge1"],
            "ROUGE-2": report["model"]["rouge2"],
            "Sense": sense_scores[seed].mean(),
            "Repeats %": 100 * report["model"]["repeats"],
            "Flipped %": 100 * flip_rates[seed],
            "Words": report["model"]["words"],
            "Sense gap by confidence": compute_sense_gap(sense_scores[seed], results[seed]),
            "Calibration error": report["confidence"]["error"],
        }
        write_jsonl_columns(directory / "predictions.jsonl", prediction=predictions[seed])
    columns = list(metrics_by_row["seed-0"])
    metrics_by_row["mean"] = {name: np.mean([row[name] for row in metrics_by_row.values()]) for name in columns}
    metrics_by_row["references"] = {
        "Sense": reference_sense.mean(),
        "Repeats %": 100 * report["references"]["repeats"],
        "Words": report["references"]["words"],
    }
    write_stdout(format_table_header("", *columns))
    for label, row in metrics_by_row.items():
        write_stdout(format_table_row([label, *(f"{row[name]:.2f}" if name in row else "" for name in columns)]))


if __name__ == "__main__":
    main()
