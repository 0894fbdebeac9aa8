"""Streaming writers for JSON Lines, JSON, CSV, TSV, Parquet and plain text."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

import msgspec

from winsum.data_tools.formats.formulas import escape_formula
from winsum.data_tools.formats.parquet import ParquetTable
from winsum.data_tools.formats.table import Row, iter_chunks
from winsum.data_tools.settings import OutputFormat

_JSON_ENCODER = msgspec.json.Encoder(enc_hook=str, decimal_format="number")


class _LargeInteger(int):
    """Marks an int64 value that float64 cannot represent exactly."""


@dataclass
class OutputSchema:
    """The output columns. CSV and Parquet need all of them before the first row; JSON rows can have different keys."""

    added_columns: dict[str, type]  # the summary column is first; `list` means n-best candidates, `tuple` strings
    input_columns: dict[str, set[type]] = field(default_factory=dict)  # name -> the cell types observed
    parquet_source: ParquetTable | None = None  # its columns are copied as Arrow arrays, without conversion to Python
    escaped_cell_count: int = 0  # cells that `escape_formula` changed

    def observe_row(self, row: Row) -> None:
        """Adds the column names and cell types of an input row to `input_columns`."""
        for name, cell in row.items():
            cell_type = type(cell)
            if cell_type is int and abs(cell) > 2**53:
                cell_type = _LargeInteger if -(2**63) <= cell < 2**63 else str
            if name not in self.input_columns:
                self.input_columns[name] = set()
            self.input_columns[name].add(cell_type)


def write_rows(
    stream: IO[bytes],
    output_format: OutputFormat,
    schema: OutputSchema,
    chunks: Iterable[list[Row]],
    keep_newlines: bool = False,
) -> None:
    """Flushes `stream` after each chunk. In "txt", newlines in a summary become spaces unless `keep_newlines`."""
    match output_format:
        case "parquet":
            _write_parquet(stream, schema, chunks)
            return
        case "csv" | "tsv":
            blocks = _encode_delimited(schema, chunks, "," if output_format == "csv" else "\t")
        case "json":
            blocks = _encode_json_array(chunks)
        case "jsonl":
            blocks = map(_JSON_ENCODER.encode_lines, chunks)
        case "txt":
            summary_column = next(iter(schema.added_columns))
            newline_replacement = "\n" if keep_newlines else " "
            blocks = (
                "".join(row[summary_column].replace("\n", newline_replacement) + "\n" for row in rows).encode()
                for rows in chunks
            )
    for block in blocks:
        stream.write(block)
        stream.flush()


def _encode_json_array(chunks: Iterable[list[Row]]) -> Iterable[bytes]:
    yield b"["
    for index, rows in enumerate(chunks):
        yield (b",\n" if index else b"\n") + b",\n".join(map(_JSON_ENCODER.encode, rows))
    yield b"\n]\n"


def _format_cell(cell: Any) -> str:
    if isinstance(cell, dict | list | tuple | bytes):
        return _JSON_ENCODER.encode(cell).decode().strip('"')
    return "" if cell is None else str(cell)


def _encode_delimited(schema: OutputSchema, chunks: Iterable[list[Row]], delimiter: str) -> Iterable[bytes]:
    def escape_cell(cell: Any) -> str:
        text = cell if isinstance(cell, str) else _format_cell(cell)
        escaped_text = escape_formula(text)
        schema.escaped_cell_count += len(escaped_text) > len(text)
        return escaped_text

    def format_rows(rows: Iterable[Iterable[Any]]) -> str:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=delimiter).writerows(map(escape_cell, cells) for cells in rows)
        return buffer.getvalue()

    columns = [*schema.input_columns, *schema.added_columns]
    yield format_rows([columns]).encode("utf-8-sig")  # Excel needs the byte-order mark to detect UTF-8
    for rows in chunks:
        yield format_rows(map(row.get, columns) for row in rows).encode()


def _infer_column_type(cell_types: set[type]) -> type:
    """Parquet has one type per column, so mixed and nested columns become `str`."""
    non_null_types = cell_types - {type(None)}
    if non_null_types == {int, float}:
        return float
    if non_null_types - {int} == {_LargeInteger}:
        return int
    return non_null_types.pop() if non_null_types in ({int}, {float}, {bool}) else str


def _write_parquet(stream: IO[bytes], schema: OutputSchema, chunks: Iterable[list[Row]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    arrow_types = {
        str: pa.string(),
        int: pa.int64(),
        float: pa.float64(),
        bool: pa.bool_(),
        list: pa.list_(pa.struct([("text", pa.string()), ("score", pa.float64())])),
        tuple: pa.list_(pa.string()),
    }
    source = schema.parquet_source
    inferred_types = {} if source else {name: _infer_column_type(types) for name, types in schema.input_columns.items()}
    column_types = inferred_types | schema.added_columns
    converted_schema = pa.schema((name, arrow_types[column_type]) for name, column_type in column_types.items())

    def convert_rows(rows: list[Row]) -> Any:
        columns = {name: [row.get(name) for row in rows] for name in converted_schema.names}
        for name, column_type in inferred_types.items():
            convert_cell = _format_cell if column_type is str else column_type
            columns[name] = [None if cell is None else convert_cell(cell) for cell in columns[name]]
        return pa.Table.from_pydict(columns, converted_schema)

    def append_columns(source: ParquetTable, rows: Iterator[Row]) -> Iterator[Any]:
        for batches in iter_chunks(source.iter_batches(), lambda batch: batch.nbytes):
            input_table = pa.Table.from_batches(batches)
            if not (output_rows := list(islice(rows, len(input_table)))):  # the job had a row limit
                return
            columns = input_table.slice(0, len(output_rows)).columns + convert_rows(output_rows).columns
            yield pa.Table.from_arrays(columns, schema=file_schema)

    file_schema = converted_schema
    tables: Iterable[Any] = map(convert_rows, chunks)
    if source:  # pandas stores its index and dtypes in the schema metadata
        file_schema = pa.schema([*source.schema, *converted_schema], source.schema.metadata)
        tables = append_columns(source, (row for rows in chunks for row in rows))
    with pyarrow.parquet.ParquetWriter(stream, file_schema) as writer:
        for table in tables:
            writer.write_table(table)
