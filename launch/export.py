"""Export a model to ONNX, so that it runs without torch, and verify the export against the model."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

if not __package__:
    import checkout  # noqa: F401

from winsum.atomic import create_directory_atomically
from winsum.console import write_stdout
from winsum.data_tools.settings import PairSettings
from winsum.errors import InputError
from winsum.launch.arguments import parse_arguments, run_entry_point
from winsum.modeling.search.schema import GRAPH_FILENAMES, TABLES_FILENAME
from winsum.modeling.serialization.model_directory import (
    CONFIG_FILE,
    WEIGHTS_FILE,
    read_config,
    resolve_model_directory,
)
from winsum.settings import build_settings, define_setting

if TYPE_CHECKING:
    from winsum.data_tools.corpus.splitting import Example
    from winsum.modeling.serialization.bundle import ModelBundle
    from winsum.modeling.summarizer import Summarizer

logger = logging.getLogger("winsum.launch.export")  # __name__ is "__main__" when this file runs as a script

_MAX_VERIFIED_ROWS = 200  # rows of --data on which the export is compared with the torch model
# Rows of --data on which int8 is compared with fp32, and the largest drops that --precision auto accepts.
_MIN_EVALUATION_ROWS = 200
_MAX_EVALUATION_ROWS = 2000
_MAX_ROUGE1_DROP = 0.1
_MAX_LOG_PROB_DROP = 0.01


@dataclass(frozen=True)
class ExportSettings(PairSettings):
    """Model and output"""

    model: str = define_setting(None, "a model directory such as DIR/model, or a name on the Hugging Face Hub")
    output: str = define_setting(None, "the output directory; an existing export in it is replaced")
    data: str | None = define_setting(
        None, "texts and summaries for verification, or a directory with a validation split"
    )
    precision: Literal["auto", "fp32", "int8"] = define_setting(
        "auto", "auto selects int8 if it does not lower the scores on --data"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model or not self.output:
            raise InputError("--model and --output are required, such as DIR/model and DIR/portable")


class _Metrics(NamedTuple):
    rouge1: float
    mean_log_prob: float  # of the generated summaries under the fp32 weights


def _validate_output_directory(directory: Path) -> None:
    is_empty = not directory.exists() or (directory.is_dir() and not any(directory.iterdir()))
    if not is_empty and not _is_export(directory):
        raise InputError(f"--output {directory} exists and is not an earlier export; delete it, or choose another name")


def _is_export(directory: Path) -> bool:
    """If `CONFIG_FILE` is missing or corrupt, two file names that only exports use identify one."""
    try:
        return bool(read_config(directory).export_checksums)
    except InputError:
        file_count = sum((directory / name).is_file() for name in (*GRAPH_FILENAMES.values(), TABLES_FILENAME))
        return file_count >= 2 and not (directory / WEIGHTS_FILE).exists()


def _read_examples(settings: ExportSettings, bundle: "ModelBundle") -> "list[Example]":
    from winsum.data_tools.corpus.sources import SourceCollection

    if not settings.data:
        return []
    sources = SourceCollection(settings, bundle.columns, bundle.fields)
    sources.add_splits(settings.data, "validation")
    logger.info(sources.describe_sources())
    return sources.splits["validation"].read_first_examples(_MAX_EVALUATION_ROWS)


def _evaluate_export(summarizer: "Summarizer", examples: "list[Example]") -> _Metrics:
    from winsum.trainer.evaluation.metrics import compute_rouge

    outputs = summarizer.generate_outputs([text for text, _ in examples], summarizer.bundle.search_settings)
    summaries = [output.summary for output in outputs]
    rouge_scores = compute_rouge(summaries, [references for _, references in examples], ["rouge1"])
    return _Metrics(float(rouge_scores.mean()), sum(output.mean_log_prob or 0 for output in outputs) / len(outputs))


def _write_export(settings: ExportSettings, staging_directory: Path) -> str:
    """Writes and verifies the export in `staging_directory`. Returns the selected precision."""
    # Imported here, so that --help and invalid flags do not wait for torch.
    from winsum.modeling.export_check import generate_random_texts, verify_export
    from winsum.modeling.onnx.export import Exporter
    from winsum.modeling.serialization.weights import load_bundle
    from winsum.modeling.summarizer import Summarizer

    model_directory = resolve_model_directory(settings.model)
    bundle = load_bundle(model_directory)
    bundle.model.requires_grad_(False)
    examples = _read_examples(settings, bundle)
    logger.info("Tracing the search; this takes up to a minute or two.")
    exporter = Exporter(bundle, model_directory)
    int8 = settings.precision == "int8"
    shutil.rmtree(staging_directory, ignore_errors=True)
    with create_directory_atomically(staging_directory) as directory:
        exporter.write_directory(directory, int8=False)
        fp32_summarizer = Summarizer.from_pretrained(directory)
        texts = [text for text, _ in examples[:_MAX_VERIFIED_ROWS]] + generate_random_texts(bundle)
        agreement = verify_export(bundle, fp32_summarizer, texts)
        write_stdout(f"In fp32 the export matches the torch model on {agreement:.1%} of the verified texts.")
        if len(examples) >= _MIN_EVALUATION_ROWS and settings.precision != "fp32":
            fp32_metrics = _evaluate_export(fp32_summarizer, examples)
            exporter.write_directory(directory, int8=True)
            int8_metrics = _evaluate_export(Summarizer.from_pretrained(directory), examples)
            write_stdout(
                f"ROUGE-1 on {len(examples):,} rows: "
                f"{fp32_metrics.rouge1:.2f} in fp32, {int8_metrics.rouge1:.2f} in int8."
            )
            int8 |= (
                fp32_metrics.rouge1 - int8_metrics.rouge1 <= _MAX_ROUGE1_DROP
                and fp32_metrics.mean_log_prob - int8_metrics.mean_log_prob <= _MAX_LOG_PROB_DROP
            )
            if not int8:
                exporter.write_directory(directory, int8=False)
        elif int8:
            exporter.write_directory(directory, int8=True)
            int8_summarizer = Summarizer.from_pretrained(directory)
            int8_summarizer.generate_outputs(generate_random_texts(bundle, 4), bundle.search_settings)  # smoke test
        elif settings.precision == "auto":
            write_stdout(f"Pass --data with at least {_MIN_EVALUATION_ROWS} rows to evaluate int8, which is faster.")
    return "int8" if int8 else "fp32"


def main(argv: Sequence[str]) -> None:
    settings = build_settings(ExportSettings, parse_arguments("export", __doc__, [ExportSettings], argv))
    output_directory = Path(settings.output).expanduser().resolve()
    _validate_output_directory(output_directory)
    staging_directory = output_directory.with_name(f".{output_directory.name}.new")
    precision = _write_export(settings, staging_directory)
    # Files are moved individually, config.json last, so that unrelated files in output_directory are preserved.
    output_directory.mkdir(exist_ok=True)
    for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == CONFIG_FILE):
        path.replace(output_directory / path.name)
    staging_directory.rmdir()
    write_stdout(f"Exported in {precision} to {settings.output}")


if __name__ == "__main__":
    run_entry_point(main)
