"""The batch job of `winsum label`."""

import itertools
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from winsum.data_tools.corpus.sources import SourceCollection
from winsum.data_tools.corpus.splitting import SplitAssignment, create_no_examples_error
from winsum.data_tools.formats.columns import ColumnSpec
from winsum.data_tools.formats.table import Row, Table
from winsum.data_tools.settings import PairSettings
from winsum.launch.batch_inference.job import BatchJob, Chunk, run_job
from winsum.launch.batch_inference.settings import LabelSettings
from winsum.launch.batch_inference.streams import Output
from winsum.trainer.distributed.chunked_work import CHUNKED_WORK_TIMEOUT
from winsum.trainer.distributed.context import DistributedContext, set_thread_count
from winsum.trainer.settings.teacher import TeacherSettings, find_prompt_columns
from winsum.trainer.teacher.inputs import ColumnIndex, build_input, format_value_lines, validate_columns
from winsum.trainer.teacher.labelling import sample_gold_pairs
from winsum.trainer.teacher.prompts import Pair
from winsum.trainer.teacher.schema import BLANK_TEXT, REFUSED, UNKNOWN_CHARACTERS, TimedReply
from winsum.trainer.teacher.teacher import LABEL_CHUNK_ROWS, Teacher, format_error_counts


class LabelJob(BatchJob):
    progress_description = "Labelling"
    result_type = TimedReply
    column_flag = "--label-column"
    chunk_rows = LABEL_CHUNK_ROWS

    def __init__(
        self, settings: LabelSettings, teacher_settings: TeacherSettings, table: Table, output: Output
    ) -> None:
        self._columns = find_prompt_columns(teacher_settings.teacher_prompt)
        validate_columns(self._columns, table.name, table.columns)
        self.reads_all_columns = bool(self._columns)
        distributed = DistributedContext(CHUNKED_WORK_TIMEOUT)
        added_columns: dict[str, type] = {settings.label_column: str}
        super().__init__(settings, table, output, distributed, added_columns, teacher_settings.teacher_rows)
        set_thread_count(None)
        self._exit_stack = ExitStack()
        self._error_counts = Counter[str | None]()
        if output.path and output.is_file:
            # The response cache persists after the job, so that a later job requests only its new texts.
            directory = output.path.resolve().with_name(f".{output.path.name}.teacher")
        else:
            directory = Path(self._exit_stack.enter_context(tempfile.TemporaryDirectory(prefix="winsum-teacher-")))
        self._teacher = Teacher(
            teacher_settings, _read_gold_pairs(settings, table, self._columns), directory, distributed
        )
        self._exit_stack.callback(self._teacher.close)

    def get_model_key(self) -> object:
        return self._teacher.cache_directory.name

    def compute_results(self, texts: list[str]) -> list[TimedReply]:
        return self._teacher.label_inputs(texts)

    def compute_chunk(self, chunk: Chunk) -> list[TimedReply]:
        return self.compute_results(self._build_inputs(chunk))

    def compute_shard(self, parts_directory: Path) -> None:
        """The response cache replaces part files, which would also store failed rows."""
        inputs = itertools.chain.from_iterable(map(self._build_inputs, self._iter_chunks()))
        self._teacher.label_shard(inputs, self._chunked_work.row_count)

    def validate_results(self) -> None:
        """Raises InputError if several rows had a text and none got a reply that depends on its content."""
        error_counts = Counter({error: count for error, count in self._error_counts.items() if error != BLANK_TEXT})
        if error_counts.total() > 1 and not error_counts.keys() & {None, REFUSED, UNKNOWN_CHARACTERS}:
            raise self._teacher.create_no_summary_error(error_counts)

    def build_cells(self, text: str, result: TimedReply) -> Row:
        self._error_counts[result.reply.error] += 1
        return dict.fromkeys(self.output_schema.added_columns, result.reply.summary)

    def format_statistics(self) -> str:
        return (
            f"Labelled {self._error_counts[None]:,} of {self._error_counts.total():,} rows to {self.output.name}"
            f"{format_error_counts(self._error_counts)}."
        )

    def close(self) -> None:
        self._exit_stack.close()

    def _build_inputs(self, chunk: Chunk) -> list[str]:
        return [build_input(format_value_lines(self._columns, row), text) for row, text in chunk]


def _read_gold_pairs(settings: LabelSettings, table: Table, columns: list[str]) -> list[Pair]:
    """Returns pairs from --examples, excluding the rows that a training run on that file would hold out."""
    if not settings.examples:
        return []
    pair_settings = PairSettings(summary_column=settings.summary_column, encoding=settings.encoding)
    sources = SourceCollection(pair_settings, (table.selected_columns[0], None), list(table.fields))
    sources.add_splits(settings.examples, "train", ["validation", "test"])
    with tempfile.TemporaryDirectory(prefix="winsum-examples-") as directory:
        splits = SplitAssignment(sources.splits, Path(directory, "spool"), list(table.fields), has_teacher=True)
        if not (pairs := sample_gold_pairs(splits, ColumnIndex(columns, sources.splits.values()))):
            raise create_no_examples_error(next(iter(sources.splits.values())))
    return pairs


def run_label_job(settings: LabelSettings, teacher_settings: TeacherSettings) -> None:
    output = Output.from_settings(settings)
    column_spec = ColumnSpec.from_text_columns(settings.text_columns, needs_summary=False)
    run_job(settings, output, column_spec, lambda table: LabelJob(settings, teacher_settings, table, output))
