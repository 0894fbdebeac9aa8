"""The CSV and TSV reader, with detection of the delimiter and of quoting."""

import importlib.util
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, tee
from pathlib import Path
from typing import Any

from winsum.data_tools.formats import files
from winsum.data_tools.formats.columns import ColumnSpec
from winsum.data_tools.formats.formulas import unescape_formulas
from winsum.data_tools.formats.grid import (
    HEADER_SCAN_ROWS,
    NO_HEADER_INDEX,
    Cells,
    GridTable,
    find_header,
    get_trimmed_length,
    has_space_after_delimiters,
)
from winsum.data_tools.formats.table import NumberedRows
from winsum.data_tools.settings import ReadSettings
from winsum.errors import InputError

NO_DELIMITER = "\x1f"  # replaces "," for single-column files, whose commas are usually unquoted

# `field_size_limit` is module state. A private instance of `_csv` leaves the host application's limit unchanged.
_CSV_MODULE_SPEC: Any = importlib.util.find_spec("_csv")
_csv = importlib.util.module_from_spec(_CSV_MODULE_SPEC)
_CSV_MODULE_SPEC.loader.exec_module(_csv)
_csv.field_size_limit(files.MAX_ROW_CHARACTERS)


class DelimitedTable(GridTable):
    """Uses the character of `delimiters` for which the most rows are consistent with the header."""

    STORED_NAME = "DelimitedTable"

    def __init__(self, path: Path, column_spec: ColumnSpec, settings: ReadSettings, delimiters: str) -> None:
        super().__init__(str(path))
        self._path = path
        self._settings = settings
        self._min_cell_count = 0
        delimiter, header = self._detect_header(column_spec, delimiters)
        self._delimiter = NO_DELIMITER if len(header) == 1 and delimiter == "," else delimiter
        self._skip_initial_space = has_space_after_delimiters(header)
        self._is_quoted = settings.quoting != "none"
        # A header that parses differently without quote processing proves that the file is quoted.
        is_quoting_known = settings.quoting != "auto" or (
            self.has_header and header not in self._read_first_rows(delimiter, is_quoted=False)
        )
        if delimiter == "\t" and not is_quoting_known and column_spec.matches_names(self.columns):
            self._detect_tsv_quoting()
        self._may_be_unquoted = not is_quoting_known and self._delimiter in ",;|"
        self.select_header_columns(column_spec, self.iter_rows())
        self._min_cell_count = 1 + max(map(self.columns.index, self.required_columns))

    def _detect_header(self, column_spec: ColumnSpec, delimiters: str) -> tuple[str, Cells]:
        """Calls `set_header` with the best delimiter's header. Returns that delimiter and the header's raw cells."""
        first_rows = {delimiter: self._read_first_rows(delimiter) for delimiter in delimiters}
        headers = {
            delimiter: find_header(rows, column_spec, self._settings.header_row)
            for delimiter, rows in first_rows.items()
        }

        def score_delimiter(delimiter: str) -> tuple[int, bool]:
            header_index, header = headers[delimiter]
            if header_index == NO_HEADER_INDEX:
                return sum(len(cells) == len(header) for cells in first_rows[delimiter]), False
            consistent_count = sum(1 < len(cells) <= len(header) for cells in first_rows[delimiter][header_index:])
            return consistent_count, column_spec.matches_names(header)

        candidates = [delimiter for delimiter in delimiters if len(headers[delimiter][1]) > 1]
        delimiter = max(candidates or delimiters[0], key=score_delimiter)
        header_index, header = headers[delimiter]
        self.set_header(first_rows[delimiter], header_index, unescape_formulas(header))
        return delimiter, header

    def _create_reader(self, lines: Iterator[str], delimiter: str, is_quoted: bool, **dialect: bool) -> Any:
        quote_character = '"' if is_quoted and self._settings.quoting != "none" else None
        return _csv.reader(lines, delimiter=delimiter, quotechar=quote_character, **dialect)

    def _read_first_rows(self, delimiter: str, is_quoted: bool = True) -> list[Cells]:
        rows: list[Cells] = []
        reader = self._create_reader(files.read_lines(self._path, self._settings.encoding), delimiter, is_quoted)
        with suppress(_csv.Error):  # `iter_rows` reports the error if it also occurs with the selected delimiter
            rows.extend(islice(reader, HEADER_SCAN_ROWS + (self._settings.header_row or 0)))
        return rows

    def _read_body_lines(self) -> Iterator[str]:
        """Returns the lines after the header row."""
        lines = files.read_lines(self._path, self._settings.encoding)
        if self.has_header:
            next(islice(self._create_reader(lines, self._delimiter, True), self.header_index, None), None)
        return lines

    def _detect_tsv_quoting(self) -> None:
        """Spreadsheets quote TSV cells and database dumps do not. Compares both parses over the entire file."""
        lines, raw_lines = tee(self._read_body_lines())
        reader = self._create_reader(lines, "\t", True, strict=True)
        quoted_widths = {len(self.columns)}
        unquoted_widths: set[int] = set()
        consumed_line_count = 0
        first_differing_row = 0
        has_escaped_quote = False
        is_ambiguous = False
        try:
            for row_number, cells in enumerate(reader, self.header_index + 2):
                row_lines = list(islice(raw_lines, reader.line_num - consumed_line_count))
                consumed_line_count = reader.line_num
                quoted_widths.add(len(cells))
                if '"' in row_lines[0]:
                    unquoted_rows = [line.rstrip("\r\n").split("\t") for line in row_lines if line.strip()]
                    unquoted_widths.update(map(len, unquoted_rows))
                    if not first_differing_row and [cells] != unquoted_rows:
                        first_differing_row = row_number
                    # A CSV writer encloses every cell that contains a quote, and doubles that quote.
                    is_escaped = [
                        '"' + cell.replace('"', '""') + '"' in unquoted_rows[0] for cell in cells if '"' in cell
                    ]
                    has_escaped_quote |= any(is_escaped)
                    is_ambiguous |= not all(is_escaped) or len(row_lines) > 1 or len(unquoted_rows[0]) != len(cells)
        except _csv.Error:
            self._is_quoted = False
            self.notes.append("quotes are read as plain text, since they do not enclose cells")
            return
        if first_differing_row and unquoted_widths <= quoted_widths and (is_ambiguous or not has_escaped_quote):
            raise self._create_ambiguous_quoting_error(first_differing_row)

    def _create_ambiguous_quoting_error(self, row_number: int) -> InputError:
        return InputError(
            f'{self.name}, row {row_number}: a quote (") may enclose a cell or be part of the text; '
            "pass --quoting csv if a spreadsheet or pandas saved the file, or --quoting none if it is a plain dump"
        )

    def iter_rows(self, selected_only: bool = False) -> NumberedRows:
        columns = self.columns
        width = len(columns)
        header_number = self.header_index + 1
        row_number = header_number
        may_be_unquoted = self._may_be_unquoted
        reader = self._create_reader(
            self._read_body_lines(),
            self._delimiter,
            self._is_quoted,
            skipinitialspace=self._skip_initial_space,
            strict=True,
        )
        try:
            for row_number, cells in enumerate(reader, header_number + 1):
                if may_be_unquoted and reader.line_num > row_number - header_number:  # the first multi-line row
                    non_blank_lines = (line for line in self._read_body_lines() if line.strip())
                    if all(line.count(self._delimiter) == width - 1 for line in non_blank_lines):
                        raise self._create_ambiguous_quoting_error(row_number)
                    may_be_unquoted = False
                if len(cells) != width:
                    if len(cells) <= 1 < width and not get_trimmed_length(cells):
                        continue  # a blank line
                    cells = self.resize_row(cells, row_number, self._min_cell_count)
                yield row_number, dict(zip(columns, unescape_formulas(cells), strict=False))
        except _csv.Error as error:
            cause = 'a quote is not closed, or one inside a quoted cell is not doubled ("")'
            if "field limit" in str(error):
                cause = f"{files.ROW_TOO_LONG_MESSAGE}, or a quote is not closed"
            raise InputError(
                f"{self.name}, row {row_number + 1}: {cause}; --quoting none reads quotes as text"
            ) from None
