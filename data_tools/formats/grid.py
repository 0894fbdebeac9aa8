"""Header detection for CSV, TSV and Excel, where title rows can precede the header."""

from dataclasses import replace
from statistics import median_low, multimode

from winsum.data_tools.formats.columns import ColumnNotFoundError, ColumnSpec
from winsum.data_tools.formats.table import NumberedRows, Table
from winsum.errors import InputError

HEADER_SCAN_ROWS = 60  # the table width is the median over the second half of these rows
NO_HEADER_INDEX = -1  # for --header-row 0
Cells = list[str]


def get_trimmed_length(cells: Cells) -> int:
    """Returns the number of cells without trailing blank ones."""
    return next((length for length in range(len(cells), 0, -1) if cells[length - 1].strip()), 0)


def has_space_after_delimiters(cells: Cells) -> bool:
    length = get_trimmed_length(cells)
    return length > 1 and all(cell.startswith(" ") for cell in cells[1:length])


def _get_effective_width(cells: Cells) -> int:
    """Returns 1 for a row with one non-blank cell, or for a sentence that was split at its commas."""
    is_single_value = has_space_after_delimiters(cells) or sum(bool(cell.strip()) for cell in cells) == 1
    return 1 if is_single_value else get_trimmed_length(cells)


def find_header(first_rows: list[Cells], column_spec: ColumnSpec, header_row: int | None) -> tuple[int, Cells]:
    """Returns the index and cells of the first row that is as wide as the table. A later row is never the header.

    If `header_row` is 0, returns `NO_HEADER_INDEX` and a numbered name for each column of the most frequent row width.
    """
    non_blank_rows = [cells for cells in first_rows if get_trimmed_length(cells)]
    if header_row == 0:
        column_count = max(multimode(map(len, non_blank_rows)), default=0)
        return NO_HEADER_INDEX, [f"column_{number}" for number in range(1, column_count + 1)]
    if header_row or not non_blank_rows:
        header_index = (header_row or 1) - 1
        return header_index, first_rows[header_index] if header_index < len(first_rows) else []
    body_rows = non_blank_rows[len(non_blank_rows) // 2 :]
    table_width = median_low(map(_get_effective_width, body_rows))
    median_cell_count = median_low(map(len, body_rows))
    if (
        table_width == 1
        and not column_spec.matches_names(non_blank_rows[0])
        and any(1 < _get_effective_width(cells) <= median_cell_count for cells in non_blank_rows)
    ):
        table_width = 2  # the trailing columns are empty in most rows
    wide_index = next(index for index, cells in enumerate(first_rows) if _get_effective_width(cells) >= table_width)
    wide_row = first_rows[wide_index]
    pair_spec = replace(column_spec, needs_summary=True)
    # The header is narrower than `table_width` if it lacks a column name, or if data rows contain unquoted delimiters.
    for index, cells in enumerate(first_rows[:wide_index]):
        is_adjacent = index == wide_index - 1
        has_column_names = pair_spec.matches_names(cells) or (
            column_spec.matches_names(cells) and (is_adjacent or not column_spec.matches_names(wide_row))
        )
        has_table_width = (
            is_adjacent
            and get_trimmed_length(cells) >= table_width
            and not (has_space_after_delimiters(cells) and pair_spec.matches_names(wide_row))
        )
        if get_trimmed_length(cells) > 1 and (has_column_names or has_table_width):
            return index, cells
    return wide_index, wide_row


class GridTable(Table):
    """Base class of readers whose rows are lists of cells below a header row."""

    @property
    def has_header(self) -> bool:
        return self.header_index != NO_HEADER_INDEX

    def set_header(self, first_rows: list[Cells], header_index: int, header: Cells) -> None:
        """Derives unique `columns` from `header`: an empty or duplicate name gets its column number as a suffix."""
        self.header_index = header_index
        self._header_names = [cell.strip() for cell in header[: get_trimmed_length(header)]]
        if not self._header_names:
            has_content = any(map(get_trimmed_length, first_rows))
            subject = f"row {header_index + 1}, the header," if has_content else "the file"
            raise InputError(f"{self.name}: {subject} is empty")
        self.columns = []
        for column_number, name in enumerate(self._header_names, 1):
            column = name
            while not column or column in self.columns or (column != name and column in self._header_names):
                column = f"{column or 'column'}_{column_number}"
            self.columns.append(column)
        preceding_rows = first_rows[:header_index] if self.has_header else []
        self._title_rows = [{cell.strip() for cell in cells} for cells in preceding_rows if get_trimmed_length(cells)]
        if title_count := len(self._title_rows):
            self.notes.append(
                f"skipped {title_count} title row{'s' * (title_count > 1)} above the header in row {header_index + 1}"
            )

    def select_header_columns(self, column_spec: ColumnSpec, rows: NumberedRows) -> None:
        """Like `select_columns`, but if no name matches, the error suggests --header-row and `rows` are not parsed."""
        if not self.has_header and len(self.columns) == 1:
            column_spec = replace(column_spec, preferred=(self.columns[0], None))
        try:
            self.select_columns(
                column_spec, rows if column_spec.matches_names(self.columns) else iter(()), self.columns
            )
        except ColumnNotFoundError as error:
            hint = f", or if row {self.header_index + 1} is not the header, --header-row (0 if there is none)"
            raise InputError(f"{error}{hint if self.has_header else ''}") from None
        self.skipped_header_count = sum(map(set(self.selected_columns).issubset, self._title_rows))
        if duplicates := [name for name in self.required_columns if self._header_names.count(name) > 1]:
            raise InputError(f"{self.name}: several columns are named {duplicates[0]!r}; give them different names")

    def resize_row(self, cells: Cells, row_number: int, min_cell_count: int = 0) -> Cells:
        """Pads or trims blank cells to the header width. A non-blank row must have at least `min_cell_count` cells."""
        width = len(self.columns)
        length = get_trimmed_length(cells)
        if length > width or (len(cells) < min_cell_count and length):
            prefix = f"{self.name}, row {row_number}: has {len(cells)} cells but"
            hint = "quote text that contains the delimiter or a line break"
            if not self.has_header:
                raise InputError(f"{prefix} most rows have {width}; {hint}")
            raise InputError(
                f"{prefix} the header in row {self.header_index + 1} has {width}; name every column, and {hint} "
                "(or pass --header-row)"
            )
        return cells[:width] + [""] * (width - len(cells))
