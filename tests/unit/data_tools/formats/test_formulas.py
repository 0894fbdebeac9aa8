import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from winsum.data_tools.formats.columns import ColumnSpec
from winsum.data_tools.formats.formulas import escape_formula
from winsum.data_tools.formats.readers import open_table
from winsum.data_tools.formats.writing import OutputSchema, write_rows
from winsum.data_tools.settings import ReadSettings

FORMULAS = [
    *("=1+1", "= two words", " =A1", "\t=A1", "\r=A1", "＝1+1", "@SUM(1,2)", "+A1", "-2+3", "-2 + 3", "-name"),
    *("-2+3+cmd|' /C calc'!A0", '+HYPERLINK("http://x.example", "click here")', "- SUM (1)", "- a1 b1", "+ Sheet!x"),
]
PLAIN_CELLS = [
    *("+44 20 7946 0123", "+1 (555) 010-0199", "+1-555-010-0199", "+4930123456", "-1.5", "-1,234.50", "-5%", "-"),
    *("- no phone", "- none", "- Great coffee! Buy it.\n- 2 bags", "+1 for this", "@sam thanks", "---", "'tis", "a=b"),
]


def encode_csv(rows):
    stream = io.BytesIO()
    write_rows(stream, "csv", OutputSchema(dict.fromkeys(rows[0], str)), [rows])
    return stream.getvalue()


def read_csv(path, content):
    path.write_bytes(content)
    table = open_table(path, ColumnSpec("text", needs_summary=False), ReadSettings(quoting="csv"))
    return [row for _, row in table.iter_rows()]


@pytest.mark.parametrize("cell", FORMULAS)
def test_formula_is_escaped(cell):
    assert escape_formula(cell) == "'" + cell


@pytest.mark.parametrize("cell", PLAIN_CELLS)
def test_cell_that_cannot_run_is_unchanged(cell):
    assert escape_formula(cell) == cell


@given(st.text("=+-@' \t\r1.a(", max_size=6) | st.sampled_from(FORMULAS + PLAIN_CELLS))
def test_written_cells_and_names_are_read_back_unchanged(tmp_path, cell):
    rows = [{"text": "some text", "=name": cell}]
    assert read_csv(tmp_path / "out.csv", encode_csv(rows)) == rows


def test_escapes_of_an_input_file_are_removed_for_the_model_and_kept_in_csv_output(tmp_path):
    content = "\ufefftext,contact\r\n'- pillow has a crack,'+44 20 7946 0123\r\n'=1+1,'tis\r\n".encode()
    rows = read_csv(tmp_path / "in.csv", content)
    assert rows == [
        {"text": "- pillow has a crack", "contact": "+44 20 7946 0123"},
        {"text": "=1+1", "contact": "'tis"},
    ]
    assert encode_csv(rows) == content
