"""Reads a file of predictions and checks that it is aligned with the evaluation data."""

from collections.abc import Sequence
from pathlib import Path

from winsum.data_tools.corpus.splitting import compute_dedup_hash
from winsum.data_tools.formats.cells import parse_text
from winsum.data_tools.formats.columns import ColumnSpec
from winsum.data_tools.formats.readers import open_table
from winsum.data_tools.settings import ReadSettings
from winsum.errors import InputError
from winsum.modeling.text.cleaning import clean_text


def read_predictions(path: Path, column: str, texts: Sequence[str], text_column: str | None) -> list[str]:
    """Returns one prediction per item of `texts`. If the file has `text_column`, its values must match `texts`."""
    table = open_table(path, ColumnSpec(column, needs_summary=False), ReadSettings())
    rows = list(table.iter_rows())
    if len(rows) != len(texts):
        raise InputError(f"{path} has {len(rows):,} rows, and the data {len(texts):,}; each row needs one prediction")
    if text_column in table.columns:
        for (row_number, row), expected_text in zip(rows, texts, strict=True):
            actual_text = table.read_cell(row_number, row, str(text_column), parse_text)
            if compute_dedup_hash(clean_text(actual_text)) != compute_dedup_hash(clean_text(expected_text)):
                raise InputError(
                    f"{path}, row {row_number}: column {text_column!r} differs from that row of the data; "
                    "keep the rows in order"
                )
    prediction_column = table.selected_columns[0]
    return [clean_text(table.read_cell(row_number, row, prediction_column, parse_text)) for row_number, row in rows]
