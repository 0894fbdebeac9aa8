"""The Excel (.xlsx) reader."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from winsum.data_tools.formats import files
from winsum.data_tools.formats.columns import ColumnSpec, format_names
from winsum.data_tools.formats.grid import HEADER_SCAN_ROWS, Cells, GridTable, find_header, get_trimmed_length
from winsum.data_tools.formats.table import NumberedRows
from winsum.errors import InputError
from winsum.modeling.text.fields import format_cell

# openpyxl has no exception class for a corrupt workbook. XML parsers raise SyntaxError.
_CORRUPT_WORKBOOK_ERRORS = (LookupError, ValueError, TypeError, SyntaxError, NotImplementedError)


class ExcelTable(GridTable):
    """Reads the only visible sheet whose header matches `column_spec`."""

    STORED_NAME = "Workbook"

    def __init__(self, path: Path, column_spec: ColumnSpec, header_row: int | None) -> None:
        super().__init__(str(path))
        self._path = path
        with self._open_sheets() as sheets:
            visible_titles = [title for title, sheet in sheets.items() if sheet.sheet_state == "visible"]
            scan_row_count = HEADER_SCAN_ROWS + (header_row or 0)
            first_rows = {title: list(islice(_iter_cells(sheets[title]), scan_row_count)) for title in visible_titles}
            if header_row == 0:  # a row of a sheet ends at its last non-empty cell
                first_rows = {title: _pad_rows(rows) for title, rows in first_rows.items()}
            headers = {title: find_header(rows, column_spec, header_row) for title, rows in first_rows.items()}
            matching_titles = [title for title, (_, header) in headers.items() if column_spec.matches_names(header)]
            if len(matching_titles) > 1:
                raise InputError(
                    f"{path}: the sheets {format_names(matching_titles)} all have a text column; save one to a file"
                )
            non_empty_titles = [title for title in visible_titles if first_rows[title]]
            self._sheet_title = (matching_titles or non_empty_titles or visible_titles)[0]
            if ignored_titles := [title for title in sheets if title != self._sheet_title]:
                self.notes.append(f"read the sheet {self._sheet_title!r} and ignored {format_names(ignored_titles)}")
            self.set_header(first_rows[self._sheet_title], *headers[self._sheet_title])
            self.select_header_columns(column_spec, self._iter_sheet_rows(sheets[self._sheet_title]))

    @contextmanager
    def _open_sheets(self) -> Iterator[dict[str, Any]]:
        import openpyxl

        with (
            files.open_bytes(self._path, seekable=True) as stream,
            files.translate_read_errors(self._path, *_CORRUPT_WORKBOOK_ERRORS),
        ):
            with warnings.catch_warnings(action="ignore"):  # openpyxl warns about cell styles, which are not read
                sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
            yield {sheet.title: sheet for sheet in sheets}

    def iter_rows(self, selected_only: bool = False) -> NumberedRows:
        with self._open_sheets() as sheets:
            yield from self._iter_sheet_rows(sheets[self._sheet_title])

    def _iter_sheet_rows(self, sheet: Any) -> NumberedRows:
        """Drops trailing blank rows, of which cell formatting alone can create a million."""
        last_yielded_number = self.header_index + 1
        for row_number, cells in islice(enumerate(_iter_cells(sheet), 1), last_yielded_number, None):
            if any(cells):
                for blank_number in range(last_yielded_number + 1, row_number):
                    yield blank_number, dict.fromkeys(self.columns, "")
                yield row_number, dict(zip(self.columns, self.resize_row(cells, row_number), strict=True))
                last_yielded_number = row_number


def _pad_rows(rows: list[Cells]) -> list[Cells]:
    width = max(map(get_trimmed_length, rows), default=0)
    return [(cells + [""] * width)[:width] for cells in rows]


def _iter_cells(sheet: Any) -> Iterator[Cells]:
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some writers declare dimensions that are too small, which would drop rows
    return (
        [unescape(value) if isinstance(value, str) else format_cell(value) for value in row] for row in sheet.values
    )
