"""The batch job of `winsum summarize`."""

import math
from collections import Counter
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from winsum.data_tools.formats.columns import ColumnSpec
from winsum.data_tools.formats.table import Row, Table
from winsum.data_tools.hashing import Verbatim
from winsum.errors import InputError
from winsum.launch.batch_inference.job import BatchJob, run_job
from winsum.launch.batch_inference.settings import SummarizeSettings
from winsum.launch.batch_inference.streams import Output, get_input_path
from winsum.modeling.results import Result
from winsum.modeling.search.confidence import FLAG_DESCRIPTIONS, TEXT_TRUNCATED
from winsum.modeling.serialization.model_directory import read_config, resolve_model_directory
from winsum.modeling.serialization.schemas import format_hash_input
from winsum.modeling.summarizer import Summarizer
from winsum.trainer.distributed.chunked_work import CHUNKED_WORK_TIMEOUT
from winsum.trainer.distributed.launcher import get_launched_world_size

_SCORE_DECIMALS = 4
_MIN_CUDA_GRAPH_INPUT_BYTES = 4 << 20  # verifying and capturing the graphs takes seconds


class SummaryRecord(NamedTuple):
    """One result in a part file. The field order is a stored format."""

    candidates: list[tuple[str, float | None]]  # (text, score), best first; an empty or quoted summary has no score
    confidence: float | None
    flags: tuple[str, ...]

    @classmethod
    def from_result(cls, result: Result) -> "SummaryRecord":
        return cls(
            [
                (text, round(score, _SCORE_DECIMALS) if text and math.isfinite(score) else None)
                for text, score in result.candidates
            ],
            result.confidence and round(result.confidence, _SCORE_DECIMALS),
            tuple(result.flags),
        )


class SummarizeJob(BatchJob):
    progress_description = "Summarizing"
    result_type = SummaryRecord
    column_flag = "--prediction-column"

    def __init__(
        self,
        settings: SummarizeSettings,
        search_overrides: Mapping[str, Any],
        table: Table,
        output: Output,
        is_exported: bool,
    ) -> None:
        distributed = _create_distributed_context(is_exported)
        device = settings.device or (None if is_exported else distributed.device)
        self.settings = settings
        self.summarizer = Summarizer.from_pretrained(
            str(settings.model), device, settings.precision, _resolve_cuda_graphs(settings)
        )
        self.search_settings = self.summarizer.resolve_search_settings(search_overrides)
        self._row_count = 0
        self._blank_count = 0
        self._flag_counts = Counter[str]()
        column = settings.prediction_column
        added_columns: dict[str, type] = {column: str}
        if settings.scores:
            added_columns |= {f"{column}_score": float, f"{column}_confidence": float, f"{column}_flags": tuple}
        if self.search_settings.n_best > 1:
            added_columns[f"{column}_n_best"] = list
        if output.format == "txt" and len(added_columns) > 1:
            raise InputError("txt output has one summary per line; for --scores or --n-best use jsonl, csv or parquet")
        super().__init__(settings, table, output, distributed, added_columns)

    def get_model_key(self) -> object:
        bundle = self.summarizer.bundle
        calibration = bundle.calibration and Verbatim(format_hash_input(bundle.calibration))
        return (
            Verbatim(format_hash_input(self.search_settings)),
            bundle.max_source_length,
            Verbatim(format_hash_input(bundle.lexicon)),
            self.settings.scores and calibration,
            self.summarizer.runtime.compute_fingerprint(),
        )

    def compute_results(self, texts: list[str]) -> list[SummaryRecord]:
        outputs = self.summarizer.generate_outputs(
            texts, self.search_settings, compute_confidence=self.settings.scores, normalized=False
        )
        return [SummaryRecord.from_result(output.result) for output in outputs]

    def build_cells(self, text: str, result: SummaryRecord) -> Row:
        self._row_count += 1
        if text.strip():
            self._flag_counts.update(result.flags)
        else:
            self._blank_count += 1
        best_summary, best_score = result.candidates[0]
        cells: list[Any] = [best_summary]
        if self.settings.scores:
            cells += [best_score, result.confidence, result.flags]
        if self.search_settings.n_best > 1:
            cells.append([{"text": summary, "score": score} for summary, score in result.candidates if summary])
        return dict(zip(self.output_schema.added_columns, cells, strict=True))

    def format_statistics(self) -> str:
        if self.settings.text is not None:
            flags = ", ".join(FLAG_DESCRIPTIONS[flag] for flag in self._flag_counts)
            return f"Flagged: {flags}." if flags else ""
        max_source_length = self.summarizer.bundle.max_source_length
        descriptions = FLAG_DESCRIPTIONS | {TEXT_TRUNCATED: f"truncated to the model's {max_source_length:,} tokens"}
        flags = ", ".join(f"{self._flag_counts[flag]:,} {description}" for flag, description in descriptions.items())
        return f"Summarized {self._row_count:,} rows to {self.output.name}: {self._blank_count:,} blank, {flags}."


def _create_distributed_context(is_exported: bool) -> Any:
    """An exported model on one rank gets a stub, because DistributedContext requires torch."""
    if is_exported and get_launched_world_size() <= 1:
        return SimpleNamespace(world_size=1, rank=0, is_main=True, device=None)
    import torch  # noqa: F401 (imported first, so that the error in a minimal installation names torch)

    from winsum.trainer.distributed.context import DistributedContext

    return DistributedContext(CHUNKED_WORK_TIMEOUT)


def _resolve_cuda_graphs(settings: SummarizeSettings) -> bool | None:
    """Returns --cuda-graphs if it is set, False for a small input, and otherwise None, which selects by device."""
    if settings.cuda_graphs is not None:
        return settings.cuda_graphs
    path = get_input_path(settings)
    is_small_input = settings.text is not None or (path and path.stat().st_size < _MIN_CUDA_GRAPH_INPUT_BYTES)
    return False if is_small_input else None


def run_summarize_job(settings: SummarizeSettings, search_overrides: Mapping[str, Any]) -> None:
    """`search_overrides` contains only the search settings that the user set; the model supplies the others."""
    output = Output.from_settings(settings)
    has_extra_columns = settings.scores or search_overrides.get("n_best", 1) > 1
    if settings.text is not None and not (output.path or settings.output_format or has_extra_columns):
        output = Output("txt", None, keep_newlines=True)
    config = read_config(resolve_model_directory(str(settings.model)))
    column_spec = ColumnSpec.from_text_columns(
        settings.text_columns, config.fields, needs_summary=False, preferred=config.columns
    )
    run_job(
        settings,
        output,
        column_spec,
        lambda table: SummarizeJob(settings, search_overrides, table, output, bool(config.export_checksums)),
        settings.text,
    )
