"""Teacher inputs: a cleaned text, preceded by the values of the columns that --teacher-prompt names."""

from collections.abc import Iterable, Sequence

import xxhash

from winsum.data_tools.corpus.splitting import ExampleSource
from winsum.data_tools.formats.columns import format_names
from winsum.data_tools.formats.table import Row, Table
from winsum.errors import InputError
from winsum.modeling.text.cleaning import clean_text
from winsum.modeling.text.fields import format_cell

_MAX_VALUE_CHARACTERS = 1000


def validate_columns(columns: Sequence[str], source_name: str, available_columns: Sequence[str]) -> None:
    """Raises InputError if a placeholder in `columns` is not one of `available_columns`."""
    for name in columns:
        if name not in available_columns:
            raise InputError(
                f"--teacher-prompt has the unknown placeholder {{{name}}}: the columns of {source_name} are "
                f"{format_names(available_columns)}; write {{{{{name}}}}} for literal braces"
            )


def format_value_lines(columns: Sequence[str], row: Row) -> str:
    values = (clean_text(format_cell(row.get(name))[:_MAX_VALUE_CHARACTERS]) for name in columns)
    return "".join(" ".join(value.split()) + "\n" for value in values)


def build_input(value_lines: str, text: str) -> str:
    """Returns "" if `text` is blank."""
    cleaned_text = clean_text(text)
    return cleaned_text and value_lines + cleaned_text


class ColumnIndex:
    """Finds the values of `columns` by cleaned text, since split examples have no columns. The first row wins."""

    def __init__(self, columns: Sequence[str], sources: Iterable[ExampleSource]) -> None:
        self._value_lines: dict[int, str] = {}
        self._blank_lines = format_value_lines(columns, {})
        for source in sources if columns else ():
            tables: Sequence[Table] = getattr(source, "tables", ())
            if not tables:
                validate_columns(columns, source.name, ["text"])
            for table in tables:
                validate_columns(columns, table.name, table.columns)
                for row_number, row in table.iter_rows():
                    key = _hash_text(clean_text(table.get_text(row_number, row)))
                    self._value_lines.setdefault(key, format_value_lines(columns, row))

    def get_value_lines(self, cleaned_text: str) -> str:
        return self._value_lines.get(_hash_text(cleaned_text), self._blank_lines)

    def build_input(self, cleaned_text: str) -> str:
        return build_input(self.get_value_lines(cleaned_text), cleaned_text)


def _hash_text(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode())
