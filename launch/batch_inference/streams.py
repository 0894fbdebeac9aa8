"""The input and output of a batch inference job: a command-line argument, a file or a pipe."""

import codecs
import gzip
import os
import stat
import sys
import tempfile
import typing
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import msgspec

from winsum.data_tools.formats.columns import ColumnSpec, format_names
from winsum.data_tools.formats.files import decode_lines
from winsum.data_tools.formats.json_rows import JsonLinesStream
from winsum.data_tools.formats.readers import open_table
from winsum.data_tools.formats.table import LinesTable, NumberedRows, Table
from winsum.data_tools.settings import OutputFormat
from winsum.errors import InputError
from winsum.launch.batch_inference.destination import Destination
from winsum.launch.batch_inference.pipes import is_interactive
from winsum.launch.batch_inference.settings import FileSettings


class SingleTextTable(Table):
    """A table with one row: the `text` argument, which is a JSON object if the model has fields."""

    STORED_NAME = "OneText"

    def __init__(self, text: str, column_spec: ColumnSpec) -> None:
        super().__init__("the text")
        try:
            text = os.fsencode(text).decode()
            self._row = msgspec.json.decode(text, type=dict) if column_spec.fields else {"text": text}
        except UnicodeError:
            raise InputError("the text is not UTF-8") from None
        except msgspec.DecodeError:
            raise InputError(
                f"this model reads the fields {format_names(column_spec.fields)}; pass them as a JSON object"
            ) from None
        if column_spec.fields:
            self.select_columns(column_spec, self.iter_rows())

    def iter_rows(self, selected_only: bool = False) -> NumberedRows:
        yield 1, self._row


@dataclass(frozen=True)
class Output:
    format: OutputFormat
    destination: Destination | None  # None for standard output
    keep_newlines: bool = False  # for a single summary in txt format, which may span several lines

    @classmethod
    def from_settings(cls, settings: FileSettings) -> "Output":
        if settings.output is None or settings.output == "-":
            if settings.output_format == "parquet" and sys.stdout.isatty():
                raise InputError("--output-format parquet cannot be written to a terminal; pass --output FILE")
            return cls(settings.output_format or "jsonl", None)
        destination = Destination.from_name(settings.output)
        formats = typing.get_args(OutputFormat)
        extension = Path(destination.path.name.lower().removesuffix(".gz")).suffix[1:].replace("ndjson", "jsonl")
        if extension and extension not in formats and not settings.output_format:
            raise InputError(
                f"--output {destination.path} has an unsupported extension; "
                f"use .{', .'.join(formats)}, or pass --output-format"
            )
        return cls(settings.output_format or typing.cast(OutputFormat, extension or "jsonl"), destination)

    @property
    def path(self) -> Path | None:
        return self.destination.path if self.destination else None

    @property
    def name(self) -> str:
        return str(self.path or "standard output")

    @property
    def is_file(self) -> bool:
        return self.destination is not None and self.destination.is_file

    def reject_same_file(self, input_stat: os.stat_result) -> None:
        """Raises InputError if this output is the regular file that `input_stat` describes."""
        try:
            output_stat = self.path.stat() if self.path else os.fstat(sys.stdout.fileno())
        except OSError:
            return
        if stat.S_ISREG(input_stat.st_mode) and os.path.samestat(input_stat, output_stat):
            raise InputError(f"{self.name} is the same file as the input; choose another --output")

    @contextmanager
    def open_stream(self, temporary_directory: Path | None = None) -> Iterator[IO[bytes]]:
        """A file is staged in `temporary_directory`, which must be on the same file system, and renamed on success."""
        if self.destination is None:
            yield sys.stdout.buffer
            return
        with self.destination.open_stream(temporary_directory) as file:
            if self.destination.path.suffix.lower() != ".gz":
                yield file
                return
            # An empty filename and mtime=0 make the gzip header reproducible.
            with gzip.GzipFile("", "wb", 6, file, mtime=0) as compressed_file:
                yield typing.cast(IO[bytes], compressed_file)


def get_input_path(settings: FileSettings) -> Path | None:
    """Returns the path of --input, or None for standard input."""
    return None if settings.input is None or settings.input == "-" else Path(settings.input).expanduser()


@contextmanager
def open_input(
    settings: FileSettings, output: Output, column_spec: ColumnSpec, text: str | None
) -> Iterator[tuple[Table, Path | None]]:
    """Yields the input table and the path of its backing file, which is None for `text` or a streamed pipe."""
    path = get_input_path(settings)
    if text is not None:
        yield SingleTextTable(text, column_spec), None
    elif path and not (path.is_fifo() or path.is_char_device()):
        table = open_table(path, column_spec, settings, settings.input_format)
        output.reject_same_file(path.stat())
        yield table, path
    elif path:
        with _open_pipe(os.open(path, os.O_RDONLY), str(path), settings, column_spec, output) as table_and_path:
            yield table_and_path
    elif sys.stdin is None or (sys.stdin.isatty() and settings.input is None):
        raise InputError("no input; pass --input FILE, or pipe texts to standard input")
    else:
        output.reject_same_file(os.fstat(sys.stdin.fileno()))
        with _open_pipe(os.dup(sys.stdin.fileno()), "standard input", settings, column_spec, output) as table_and_path:
            yield table_and_path


@contextmanager
def _open_pipe(
    descriptor: int, name: str, settings: FileSettings, column_spec: ColumnSpec, output: Output
) -> Iterator[tuple[Table, Path | None]]:
    """Streams lines if the output is not a file. Otherwise spools the pipe to a temporary file.

    Tabular formats and resumable jobs need that file, because they read the input more than once.
    """
    # Not closed here when streaming: the reader thread may still be blocked on the pipe when the job ends.
    pipe = open(descriptor, "rb")  # noqa: SIM115
    has_json_prefix = pipe.peek(5).removeprefix(codecs.BOM_UTF8).startswith(b'{"')
    file_format = settings.input_format or (
        "jsonl" if has_json_prefix else "csv" if column_spec.text or settings.header_row is not None else "lines"
    )
    if file_format == "lines" and not output.is_file:
        lines = LinesTable(name, lambda: decode_lines(pipe, name, settings.encoding, "\n"))
        lines.is_streaming = True
        yield lines, None
        return
    if file_format == "jsonl" and output.format in ("jsonl", "txt") and not output.is_file and is_interactive(pipe):
        yield JsonLinesStream(name, decode_lines(pipe, name, settings.encoding, "\n"), column_spec), None
        return
    with pipe, tempfile.NamedTemporaryFile(prefix="winsum-input-") as spool_file:
        # read() would block until its buffer is full, and delay the handler of a signal that arrives between reads.
        while block := pipe.read1():
            spool_file.write(block)
        spool_file.flush()
        try:
            table = open_table(Path(spool_file.name), column_spec, settings, file_format)
            table.name = name
            yield table, Path(spool_file.name)
        except InputError as error:
            raise InputError(str(error).replace(spool_file.name, name)) from None
