"""The interface that all file readers implement: named columns and an iterator over rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

from winsum.data_tools.formats.cells import is_chat, parse_text
from winsum.data_tools.formats.columns import ColumnSpec, format_names
from winsum.errors import InputError
from winsum.modeling.text.fields import join_fields

Row = dict[str, Any]
NumberedRows = Iterator[tuple[int, Row]]  # each row with the 1-based number that error messages report

SAMPLE_ROWS = 1000
CHUNK_ROWS = 8192
CHUNK_CHARACTERS = 16_000_000


class Table(ABC):
    """An opened input. The constructor selects the columns or raises InputError."""

    STORED_NAME: ClassVar[str]  # identifies the reader in the hash that keys a batch inference job's partial results

    def __init__(self, name: str) -> None:
        self.name = name
        self.columns = ["text"]
        self.selected_columns = ["text"]  # the text column, then the summary columns
        self.fields: dict[str, str] = {}  # label -> column of a multi-field text; `selected_columns[0]` is last
        self.has_column_names = False
        self.is_streaming = False  # rows arrive from a pipe while it is being written, and can be read only once
        self.skipped_header_count = 0  # rows above the header that also contain the selected column names
        self.list_columns: list[str] = []
        self.notes: list[str] = []  # for the user: skipped content, and how ambiguous content was interpreted

    @abstractmethod
    def iter_rows(self, selected_only: bool = False) -> NumberedRows:
        """With `selected_only`, a reader may omit columns that are not in `required_columns`."""

    def select_columns(self, column_spec: ColumnSpec, rows: NumberedRows, columns: Sequence[str] = ()) -> None:
        """Resolves `column_spec` on the first `SAMPLE_ROWS` of `rows`. `columns` defaults to the keys of those rows."""
        sample_rows = next(iter_chunks((row for _, row in islice(rows, SAMPLE_ROWS)), estimate_row_size), [])
        self.columns = list(columns or dict.fromkeys(key for row in sample_rows for key in row))
        self.fields = column_spec.resolve_fields(self.columns, self.name, sample_rows)
        field_columns = list(self.fields.values())
        if field_columns:
            column_spec = replace(column_spec, text=field_columns[-1])
        available = [name for name in self.columns if name not in field_columns[:-1]]
        self.selected_columns = column_spec.resolve_columns(available, self.name, sample_rows)
        self.has_column_names = True
        list_cells = {
            name: row[name]
            for row in sample_rows
            for name in self.selected_columns
            if row.get(name) and type(row[name]) is list
        }
        self.list_columns = [name for name, cell in list_cells.items() if not is_chat(cell)]
        if len(list_cells) > len(self.list_columns):
            self.notes.append(
                "in a chat, the user's turn is the text and the assistant's is the summary; other turns are ignored"
            )
        if self.selected_columns[0] in self.list_columns:
            self.notes.append(f"each list in {self.selected_columns[0]!r} is joined into one text")

    @property
    def required_columns(self) -> list[str]:
        return list(dict.fromkeys([*self.selected_columns, *self.fields.values()]))

    def get_text(self, row_number: int, row: Row) -> str:
        """Returns the model input of `row`: its text cell, or its fields joined into one text."""
        if not self.fields:
            return self.read_cell(row_number, row, self.selected_columns[0], parse_text)
        values = [self.read_cell(row_number, row, column, parse_text) for column in self.fields.values()]
        return join_fields(list(self.fields), values)

    def describe_columns(self) -> str:
        """Returns one line with the selected columns and `notes`."""
        if not self.has_column_names:
            return "; ".join(self.notes)
        description = f"text from {format_names(list(self.fields.values()) or self.selected_columns[:1])}"
        if summary_columns := self.selected_columns[1:]:
            description += f", summary from {format_names(summary_columns)}"
        return "; ".join([description, *self.notes])

    def read_cell[Value](self, row_number: int, row: Row, column: str, parse: Callable[[Any], Value]) -> Value:
        """Applies `parse` to one cell, and converts a ValueError to an InputError with the row and column."""
        try:
            return parse(row.get(column))
        except ValueError as error:
            raise InputError(f"{self.name}, row {row_number}: column {column!r} is not text: {error}") from None


def estimate_row_size(row: Row) -> int:
    """Returns the approximate memory use of `row` in bytes."""
    return sum(64 + len(cell if isinstance(cell, str | bytes) else repr(cell)) for cell in row.values())


def iter_chunks[Item](
    items: Iterable[Item], get_size: Callable[[Item], int], max_items: int | None = None
) -> Iterator[list[Item]]:
    """A chunk ends at `max_items` items (default `CHUNK_ROWS`), or when its total size reaches `CHUNK_CHARACTERS`."""
    chunk: list[Item] = []
    chunk_size = 0
    for item in items:
        chunk.append(item)
        chunk_size += get_size(item)
        if len(chunk) == (max_items or CHUNK_ROWS) or chunk_size >= CHUNK_CHARACTERS:
            yield chunk
            chunk = []
            chunk_size = 0
    if chunk:
        yield chunk


class LinesTable(Table):
    """One text per line. As in `wc -l`, a lone carriage return does not end a line, so parallel files stay aligned."""

    STORED_NAME = "Lines"

    def __init__(self, name: str, open_lines: Callable[[], Iterable[str]]) -> None:
        super().__init__(name)
        self._open_lines = open_lines
        self.notes = ["one text a line"]

    def iter_rows(self, selected_only: bool = False) -> NumberedRows:
        for line_number, line in enumerate(self._open_lines(), 1):
            uses_only_carriage_returns = line_number == 1 and not line.endswith("\n")
            texts = line.removesuffix("\r").split("\r") if uses_only_carriage_returns else [line.rstrip("\r\n")]
            yield from enumerate(({"text": text} for text in texts if line), line_number)
