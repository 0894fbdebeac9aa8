"""Write an HTML page with the attention weights and copy probability of each word in a text's summary."""

import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if not __package__:
    import checkout  # noqa: F401

from winsum.console import write_stdout
from winsum.data_tools.formats.columns import ColumnSpec
from winsum.errors import InputError
from winsum.launch.arguments import parse_arguments, run_entry_point
from winsum.launch.batch_inference.destination import Destination
from winsum.launch.batch_inference.streams import SingleTextTable
from winsum.modeling.serialization.model_directory import RUN_MODEL_DIRECTORY, resolve_model_directory
from winsum.modeling.settings import SearchSettings
from winsum.settings import build_settings, define_setting
from winsum.trainer import layout

if TYPE_CHECKING:
    from winsum.modeling.explanation import Explanation

logger = logging.getLogger("winsum.launch.explain")  # __name__ is "__main__" when run as a script

_REPORT_KEYS_WITH_TEXTS = ("least_confident", "openings")  # these quote test rows and their summaries


@dataclass(frozen=True)
class ExplainSettings:
    """Input and output"""

    model: str | None = define_setting(None, "a model directory such as DIR/model, or a Hugging Face Hub name")
    text: str | None = define_setting(None, "the text to summarize; also accepted positionally or on standard input")
    output: str = define_setting("explanation.html", "the HTML file to write")

    def __post_init__(self) -> None:
        if not self.model:
            raise InputError("--model is required: a model directory written by training, such as DIR/model")
        if Path(self.output).suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--output {self.output} must end in .html")
        Destination.from_name(self.output)  # rejects the path of a training run's report


def main(argv: Sequence[str]) -> None:
    values = parse_arguments("explain", __doc__, (ExplainSettings, SearchSettings), argv, positional="text")
    settings = build_settings(ExplainSettings, values)
    search_overrides = SearchSettings.parse_overrides(values)
    text = _read_standard_input() if settings.text is None else settings.text

    # Imported after parsing, so that --help and invalid flags do not load torch.
    from winsum.modeling.explanation import explain_summaries
    from winsum.modeling.serialization.weights import load_bundle
    from winsum.trainer.report.page import write_page

    model_directory = resolve_model_directory(str(settings.model)).resolve()
    bundle = load_bundle(model_directory)
    table = SingleTextTable(text, ColumnSpec.from_text_columns([], bundle.fields, needs_summary=False))
    explanations = explain_summaries(bundle, [table.get_text(*row) for row in table.iter_rows()], **search_overrides)
    # With any other directory name, the parent directory may not be this model's run directory.
    if model_directory.name == RUN_MODEL_DIRECTORY:
        _write_run_page(Path(settings.output), explanations, model_directory.parent)
    else:
        write_page(Path(settings.output), explanations)
    write_stdout(explanations[0].summary)
    logger.info("wrote %s", settings.output)


def _read_standard_input() -> str:
    if sys.stdin.isatty():
        raise InputError("--text is required: pass the text to explain as an argument or on standard input")
    try:
        return sys.stdin.buffer.read().decode()
    except UnicodeDecodeError:
        raise InputError("standard input is not UTF-8 text") from None


def _write_run_page(path: Path, explanations: Sequence["Explanation"], run_directory: Path) -> None:
    """Writes the page with the run's learning curves and, if the run has finished, its scores, but none of its rows."""
    from jinja2 import UndefinedError

    from winsum.trainer.report.page import write_page

    report_file = run_directory / layout.REPORT_FILE
    metrics_file = run_directory / layout.METRICS_FILE
    if report_file.is_file():
        try:
            report = dict(json.loads(report_file.read_bytes())) | dict.fromkeys(_REPORT_KEYS_WITH_TEXTS, ())
            write_page(path, explanations, report=report, metrics_file=metrics_file)
        except (ValueError, TypeError, UndefinedError) as error:  # invalid JSON, or a required key is missing
            logger.warning("%s is corrupt, so the page omits the scores: %s", report_file, error)
        else:
            return
    write_page(path, explanations, metrics_file=metrics_file)


if __name__ == "__main__":
    run_entry_point(main)
