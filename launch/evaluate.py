"""Score a model, or any system's summaries, on (text, summary) pairs. Two systems are compared with a paired test."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if not __package__:
    import checkout  # noqa: F401

from winsum.console import write_stdout
from winsum.data_tools.settings import PairSettings
from winsum.errors import InputError
from winsum.launch import process
from winsum.launch.arguments import parse_arguments, run_entry_point
from winsum.launch.batch_inference.destination import Destination
from winsum.modeling.serialization.model_directory import read_config, resolve_model_directory
from winsum.modeling.settings import SearchSettings
from winsum.modeling.text.fields import extract_main_text
from winsum.settings import Precision, build_settings, define_setting

if TYPE_CHECKING:
    from winsum.data_tools.corpus.sources import PairSource
    from winsum.trainer.evaluation.scoring import Report, RowScores

logger = logging.getLogger("winsum.launch.evaluate")  # __name__ is "__main__" when run as a script

# The start of a --row-scores file: empty, a CSV header after a UTF-8 BOM, or a JSONL row.
_ROW_SCORES_PREFIX = re.compile(rb'$|(\xef\xbb\xbfrow,|{"row":\d+,")rouge1')


@dataclass(frozen=True)
class EvaluateSettings(PairSettings):
    """Model and data"""

    model: str | None = define_setting(None, "a model directory or Hugging Face Hub name")
    predictions: list[str] | None = define_setting(
        None, "instead of --model, one or two files with a summary for each row of --data"
    )
    prediction_column: str = define_setting("prediction", "the summary column of the --predictions files")
    data: str = define_setting(None, "a file of texts and summaries, or a directory or Hub dataset with a test split")
    output: str | None = define_setting(None, "a JSON file to write the report to")
    row_scores: str | None = define_setting(None, "a .csv or .jsonl file to write per-row ROUGE to")
    precision: Precision = define_setting("auto", "numeric precision of inference")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data or bool(self.model) == bool(self.predictions):
            raise InputError("--data is required, with either --model or --predictions")
        if (file_count := len(self.predictions or [])) > 2:
            raise InputError(f"--predictions takes one file, or two to compare; got {file_count}")
        if self.row_scores and not self.row_scores.lower().endswith((".csv", ".jsonl")):
            raise InputError(f"--row-scores {self.row_scores} must end in .csv or .jsonl")


SETTINGS_GROUPS = [EvaluateSettings, SearchSettings]


def evaluate(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the report. The main rank also writes the --output and --row-scores files."""
    settings = build_settings(EvaluateSettings, values)
    report_destination = _resolve_destination("--output", settings.output, _is_evaluation_report)
    scores_destination = _resolve_destination("--row-scores", settings.row_scores, _is_row_scores_file)
    with ExitStack() as stack:
        for destination in filter(None, (report_destination, scores_destination)):
            stack.enter_context(destination.hold_lock())
        report, score_rows = _score_data(settings, SearchSettings.parse_overrides(values))
        if report_destination:
            with report_destination.open_stream() as file:
                file.write(json.dumps(report, indent=2).encode() + b"\n")
        if scores_destination:
            _write_row_scores(scores_destination, score_rows)
    return report


def _resolve_destination(flag: str, name: str | None, is_replaceable: Callable[[Path], bool]) -> Destination | None:
    """Validates the output `name` on every rank, and returns its destination on the main rank only."""
    destination = Destination.from_name(name) if name else None
    if destination and destination.is_file and destination.path.exists() and not is_replaceable(destination.path):
        raise InputError(f"{flag} {name} exists and is not the output of a previous evaluation; choose another path")
    return destination if process.is_main_rank() else None


def _is_row_scores_file(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_ROW_SCORES_PREFIX.match(file.read(40)))


def _is_evaluation_report(path: Path) -> bool:
    """True for an empty file or a report of this command; false for a data file or a training run's report."""
    if not (content := path.read_bytes()):
        return True
    try:
        report = json.loads(content)
    except ValueError:
        return False
    return isinstance(report, dict) and "baselines" in report and "training" not in report


def _write_row_scores(destination: Destination, score_rows: list[dict[str, Any]]) -> None:
    from winsum.data_tools.formats.writing import OutputSchema, write_rows

    with destination.open_stream() as file:
        is_csv = destination.path.suffix.lower() == ".csv"
        write_rows(file, "csv" if is_csv else "jsonl", OutputSchema(dict.fromkeys(score_rows[0], float)), [score_rows])


def _score_data(
    settings: EvaluateSettings, search_overrides: Mapping[str, Any]
) -> tuple["Report", list[dict[str, Any]]]:
    """Returns the report, and the scores of each usable row with its 1-based row number in --data."""
    from winsum.data_tools.corpus.sources import SourceCollection
    from winsum.data_tools.corpus.splitting import clean_example, create_no_examples_error
    from winsum.data_tools.corpus.training_hashes import find_trained_rows

    model_directory = resolve_model_directory(settings.model) if settings.model else None
    config = read_config(model_directory) if model_directory else None
    sources = SourceCollection(settings, config.columns, config.fields) if config else SourceCollection(settings)
    sources.add_splits(settings.data, "test")
    if process.is_main_rank():
        logger.info(sources.describe_sources())
    source = sources.splits["test"]
    pairs = [pair for chunk in source.iter_chunks() for pair in zip(*chunk, strict=True)]
    dropped_counts = Counter[str]()
    examples = {index: example for index, pair in enumerate(pairs) if (example := clean_example(*pair, dropped_counts))}
    if not examples:
        raise create_no_examples_error(source)
    systems = _read_systems(settings, source, [text for text, _ in pairs], list(examples))

    # Imported after the inputs are validated, so that errors in them are reported without loading torch.
    from winsum.modeling.summarizer import Summarizer
    from winsum.trainer.distributed.context import DistributedContext, set_thread_count
    from winsum.trainer.evaluation.scoring import evaluate_model, evaluate_systems, score_unseen_rows
    from winsum.trainer.report.text import build_warnings

    if model_directory:
        distributed = DistributedContext()
        set_thread_count(None)
        device = None if config and config.export_checksums else distributed.device
        summarizer = Summarizer.from_pretrained(model_directory, device, settings.precision, cuda_graphs=False)
        search = summarizer.resolve_search_settings(search_overrides)
        report, row_scores = evaluate_model(summarizer, list(examples.values()), search, distributed)
        texts = [text for text, _ in examples.values()]
        is_trained = find_trained_rows(model_directory, summarizer.bundle.tokenizer, texts)
        report |= score_unseen_rows(row_scores["model"], is_trained)
    else:
        report, row_scores = evaluate_systems(systems, list(examples.values()), fields=source.fields)
    report |= {"dropped": dict(dropped_counts), "warnings": build_warnings(report)}
    if report.get("trained_rows"):
        report["warnings"].append(_describe_trained_rows(report))
    return report, _build_score_rows(list(examples), row_scores)


def _describe_trained_rows(report: "Report") -> str:
    description = (
        f"{report['trained_rows']:,} of the {report['rows']:,} rows are in the model's training data, "
        "which inflates its scores."
    )
    if unseen := report["unseen"]:
        description += f" ROUGE-1 on the other {unseen['rows']:,} rows is {unseen['rouge1']:.1f}."
    return description


def _read_systems(
    settings: EvaluateSettings, source: "PairSource", texts: list[str], row_indices: list[int]
) -> dict[str, list[str]]:
    """Returns each --predictions file's summaries at `row_indices`, after checking its rows against `texts`."""
    from winsum.data_tools.corpus.predictions import read_predictions

    systems = {}
    for name in settings.predictions or []:
        text_column = source.columns[0] if source.columns else None
        main_texts = [extract_main_text(text, source.fields) for text in texts]
        summaries = read_predictions(Path(name).expanduser(), settings.prediction_column, main_texts, text_column)
        systems[f"{name} (again)" if name in systems else name] = [summaries[index] for index in row_indices]
    return systems


def _build_score_rows(row_indices: list[int], row_scores: "RowScores") -> list[dict[str, Any]]:
    from winsum.trainer.evaluation.metrics import ALL_ROUGE_TYPES

    columns = {"row": [index + 1 for index in row_indices]}
    for prefix, scores in zip(("", "rival_"), row_scores.values(), strict=False):
        for rouge_type, column in zip(ALL_ROUGE_TYPES, scores.round(2).T.tolist(), strict=True):
            columns[prefix + rouge_type] = column
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def main(argv: Sequence[str]) -> None:
    report = evaluate(parse_arguments("evaluate", __doc__, SETTINGS_GROUPS, argv))
    if process.is_main_rank():
        from winsum.trainer.report.text import format_report

        write_stdout(format_report(report))
        if report.get("trained_rows") is None:
            write_stdout(
                "\nAll usable rows were scored; any that are in the model's training data inflate its scores. "
                "Counting them requires a --model in a run directory that has training_hashes.npz."
            )
        elif not report["trained_rows"]:
            write_stdout("\nAll usable rows were scored; none is in the model's training data.")
        for reason, count in report["dropped"].items():
            write_stdout(f"dropped {count:,}: {reason}")


if __name__ == "__main__":
    run_entry_point(main)
