"""The base class and driver of a job that adds columns to every row of a file or a pipe. Imports no torch."""

import itertools
import logging
import shutil
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from pathlib import Path
from typing import IO, Any, ClassVar

from winsum.data_tools.formats import table as table_module
from winsum.data_tools.formats.columns import ColumnSpec, format_names
from winsum.data_tools.formats.files import hash_files
from winsum.data_tools.formats.parquet import ParquetTable
from winsum.data_tools.formats.table import Row, Table, estimate_row_size, iter_chunks
from winsum.data_tools.formats.writing import OutputSchema, write_rows
from winsum.data_tools.hashing import hash_literal
from winsum.data_tools.settings import ReadSettings
from winsum.errors import InputError
from winsum.launch.batch_inference.pipes import iter_bursts
from winsum.launch.batch_inference.settings import FileSettings
from winsum.launch.batch_inference.streams import Output, get_input_path, open_input
from winsum.launch.process import is_main_rank
from winsum.settings import get_setting_names
from winsum.trainer.distributed.chunked_work import ChunkedWork
from winsum.trainer.distributed.launcher import get_launched_world_size

logger = logging.getLogger(__name__)

Chunk = list[tuple[Row, str]]  # (row, its text)


class BatchJob(ABC):
    """Runs one model over one table."""

    progress_description: ClassVar[str]
    result_type: ClassVar[type]  # the msgspec type of one result in a part file
    column_flag: ClassVar[str]  # the flag that renames the added columns
    chunk_rows: ClassVar[int | None] = None
    reads_all_columns = False  # whether `compute_chunk` uses columns other than the text

    def __init__(
        self,
        settings: FileSettings,
        table: Table,
        output: Output,
        distributed: Any,
        added_columns: dict[str, type],
        max_rows: int | None = None,
    ) -> None:
        self.table = table
        self.output = output
        self.distributed = distributed
        self.output_schema = OutputSchema(added_columns, {column: set() for column in table.columns})
        if isinstance(table, ParquetTable) and output.format == "parquet":
            self.output_schema.parquet_source = table
        self._read_settings = settings
        self._max_rows = max_rows
        self._chunked_work = ChunkedWork(
            self.progress_description,
            self._iter_chunks,
            self.compute_chunk,
            self.result_type,
            hide_progress=not distributed.is_main
            or table.is_streaming
            or (output.path is None and sys.stdout.isatty()),
        )
        self._reject_column_conflicts()

    @abstractmethod
    def compute_results(self, texts: list[str]) -> list[Any]:
        """Returns one `result_type` per text."""

    @abstractmethod
    def build_cells(self, text: str, result: Any) -> Row:
        """Returns the added cells of one row. Called once per row, on the main rank."""

    @abstractmethod
    def get_model_key(self) -> object:
        """Returns everything that a result depends on, except its text, as a value that `hash_literal` accepts."""

    @abstractmethod
    def format_statistics(self) -> str:
        """Returns the line to log when the job ends, or "" for none."""

    def close(self) -> None:  # noqa: B027 (overriding is optional)
        pass

    def compute_chunk(self, chunk: Chunk) -> list[Any]:
        return self.compute_results([text for _, text in chunk])

    def compute_shard(self, parts_directory: Path) -> Path | None:
        """Collective. Computes this rank's results, and returns the directory of their part files if there is one."""
        self._chunked_work.process_shard(parts_directory, self.distributed)
        return parts_directory

    def validate_results(self) -> None:  # noqa: B027 (overriding is optional)
        """Called after the last row. An InputError keeps an output file from being replaced."""

    def scan_input(self) -> None:
        """Counts the rows and infers the output schema. An invalid row raises InputError before inference starts."""
        self._chunked_work.row_count = 0
        for chunk in self._iter_chunks():
            self._chunked_work.row_count += len(chunk)
            for row, _ in chunk:
                self.output_schema.observe_row(row)
        self._reject_column_conflicts()

    def write_stream(self) -> None:
        """Writes each chunk as soon as it is computed, without part files."""
        with self.output.open_stream() as stream:
            self._write_rows(stream, None)

    def write_file(self, input_path: Path | None, output_path: Path) -> None:
        """Computes the missing part files, then writes `output_path` from all parts on the main rank. Collective."""
        job_key = self._compute_job_key(input_path)
        work_directory = output_path.with_name(f".{output_path.name}.parts")
        work_directory.mkdir(0o700, parents=True, exist_ok=True)
        parts_directory = self.compute_shard(work_directory / job_key)
        if not self.distributed.is_main:
            return
        with self.output.open_stream(temporary_directory=work_directory) as stream:
            self._write_rows(stream, parts_directory)
            if self._compute_job_key(input_path) != job_key:
                raise InputError(f"{self.table.name}: changed while it was being read; run the command again")
        shutil.rmtree(work_directory)

    def _reject_column_conflicts(self) -> None:
        for name in self.output_schema.added_columns:
            if name in self.output_schema.input_columns and self.output.format != "txt":
                raise InputError(f"{self.table.name}: already has a column {name!r}; pass {self.column_flag} NAME")

    def _write_rows(self, stream: IO[bytes], parts_directory: Path | None) -> None:
        chunks = (
            [row | self.build_cells(text, result) for (row, text), result in zip(chunk, results, strict=True)]
            for chunk, results in self._chunked_work.iter_results(parts_directory)
        )
        write_rows(stream, self.output.format, self.output_schema, chunks, self.output.keep_newlines)
        self.validate_results()

    def _compute_job_key(self, input_path: Path | None) -> str:
        """Returns the name of the parts directory, which keeps a job from reusing the parts of a different job.

        The order and nesting of the hashed values are a stored format: a change restarts every interrupted job.
        """
        table = self.table
        content = hash_files([input_path]) if input_path else list(table.iter_rows())
        read_options = [getattr(self._read_settings, name) for name in get_setting_names(ReadSettings)]
        chunking = (self.output.format, table_module.CHUNK_ROWS, table_module.CHUNK_CHARACTERS, self._max_rows)
        input_key = (content, table.STORED_NAME, table.selected_columns, table.fields, read_options, chunking)
        return hash_literal((input_key, self.get_model_key()))

    def _iter_chunks(self) -> Iterator[Chunk]:
        table = self.table
        copies_rows = not self.output_schema.parquet_source and self.output.format != "txt"
        selected_only = not (copies_rows or self.reads_all_columns)
        numbered_rows = itertools.islice(table.iter_rows(selected_only), self._max_rows)
        items = ((row, table.get_text(row_number, row)) for row_number, row in numbered_rows)
        for burst in iter_bursts(items) if table.is_streaming else [items]:
            yield from iter_chunks(burst, lambda item: estimate_row_size(item[0]), self.chunk_rows)


def run_job(
    settings: FileSettings,
    output: Output,
    column_spec: ColumnSpec,
    create_job: Callable[[Table], BatchJob],
    text: str | None = None,
) -> None:
    """Opens the input, or wraps `text` if it is set, and runs the job that `create_job` returns for that table."""
    world_size = get_launched_world_size()
    if world_size > 1 and not (output.is_file and (path := get_input_path(settings)) and not path.is_fifo()):
        raise InputError(f"a job with {world_size} ranks requires regular files; pass --input FILE and --output FILE")
    output_lock = output.destination.hold_lock() if output.destination and is_main_rank() else nullcontext()
    with output_lock, open_input(settings, output, column_spec, text) as (table, input_path):
        if column_spec.fields and not table.fields:
            raise InputError(f"{table.name} has no columns, so it lacks the fields {format_names(column_spec.fields)}")
        if input_path and is_main_rank():
            logger.info(f"Reading {table.name}: {table.describe_columns()}")
        with closing(create_job(table)) as job:
            if input_path:
                job.scan_input()
            if output.path and output.is_file:
                job.write_file(input_path, output.path.resolve())
            else:
                job.write_stream()
    # A streamed input is logged last, so that a job that ends with a broken pipe writes nothing to stderr.
    if not input_path and text is None:
        logger.info(f"Read {table.name}: {table.describe_columns()}")
    if job.distributed.is_main and (statistics := job.format_statistics()):
        logger.info(statistics)
    if escaped_count := job.output_schema.escaped_cell_count:
        logger.info(
            f"Escaped {escaped_count:,} cell{'s' * (escaped_count > 1)} with a leading ' to prevent spreadsheet "
            "formula injection; JSON Lines and Parquet output is not escaped."
        )
