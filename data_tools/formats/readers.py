"""Selects the reader for a file by its format."""

from itertools import islice
from pathlib import Path

from winsum.data_tools.formats import files
from winsum.data_tools.formats.columns import ColumnSpec
from winsum.data_tools.formats.delimited import DelimitedTable
from winsum.data_tools.formats.excel import ExcelTable
from winsum.data_tools.formats.json_rows import JsonTable
from winsum.data_tools.formats.parquet import ParquetTable
from winsum.data_tools.formats.table import LinesTable, Table
from winsum.data_tools.settings import ReadSettings
from winsum.errors import InputError


def open_lines(path: Path, encoding: str) -> LinesTable:
    return LinesTable(str(path), lambda: files.read_lines(path, encoding, "\n"))


def open_table(path: Path, column_spec: ColumnSpec, settings: ReadSettings, file_format: str | None = None) -> Table:
    """If `file_format` is None, it is inferred from the extension, or else from the first line."""
    if not path.is_file():
        raise InputError(f"{path}: is a directory, not a file" if path.is_dir() else f"{path}: no such file")
    extension = files.get_extension(path)
    if file_format is None and extension in files.UNSUPPORTED_EXTENSIONS:
        raise InputError(f"{path}: {extension} files are not supported; save it as CSV, JSON Lines, Parquet or .xlsx")
    match file_format := file_format or files.FORMAT_BY_EXTENSION.get(extension):
        case "json" | "jsonl":
            return JsonTable(path, column_spec, settings.encoding, file_format == "jsonl")
        case "parquet":
            return ParquetTable(path, column_spec)
        case "xlsx":
            return ExcelTable(path, column_spec, settings.header_row)
    lines_table = open_lines(path, settings.encoding)
    if file_format is None and not (column_spec.needs_summary or column_spec.text) and settings.header_row is None:
        # Excel saves tab-separated values with the extension .txt.
        first_cells = "".join(row["text"] for _, row in islice(lines_table.iter_rows(), 1)).split("\t")
        file_format = "tsv" if len(first_cells) > 1 and column_spec.matches_names(first_cells) else "lines"
    if file_format == "lines":
        return lines_table
    return DelimitedTable(path, column_spec, settings, ",;\t|" if file_format == "csv" else "\t,;|")
