"""Every file format yields the same pairs, or raises an InputError with the file name, row number and cause."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import operator
import re
import tracemalloc
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from winsum.data_tools.corpus.sources import SourceCollection
from winsum.data_tools.formats import files
from winsum.data_tools.formats.columns import ColumnSpec
from winsum.data_tools.formats.json_rows import JsonLinesStream
from winsum.data_tools.formats.readers import open_table
from winsum.data_tools.settings import PairSettings
from winsum.errors import InputError

HEADER = ["text", "summary"]
ROWS = [['"Fresh" café, beans; 好', "Good coffee"], ["two\nlines\tand a tab", "NA"], ["null", "007"]]
PAIRS = [(text, [summary]) for text, summary in ROWS]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
FAST_SETTINGS = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def encode_delimited(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def encode_json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def encode_parquet(records):
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), content)
    return content.getvalue()


def encode_workbook(*sheets):
    workbook = openpyxl.Workbook(write_only=True)
    content = io.BytesIO()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(content)
    return content.getvalue()


def encode_zip(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def write_file(directory, name, content):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def open_source(path, **flags):
    sources = SourceCollection(PairSettings(**flags))
    sources.add_splits(str(path), "train")
    return sources.splits["all"]


def read_pairs(path, **flags):
    return [pair for chunk in open_source(path, **flags).iter_chunks() for pair in zip(*chunk, strict=True)]


def read_texts(path, **flags):
    table = open_table(path, ColumnSpec(flags.get("text_column"), needs_summary=False), PairSettings(**flags))
    return [row[table.selected_columns[0]] for _, row in table.iter_rows()]


CSV = encode_delimited([HEADER, *ROWS])
VALID_FILES = {
    "crlf.csv": CSV,
    "lf.csv": encode_delimited([HEADER, *ROWS], lineterminator="\n"),
    "no-last-newline.csv": CSV.rstrip(),
    "bom.csv": "\ufeff" + encode_delimited([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "semicolons.csv": encode_delimited([HEADER, *ROWS], delimiter=";"),
    "sep-line.csv": "sep=;\r\n" + encode_delimited([HEADER, *ROWS], delimiter=";"),
    "tabs.csv": encode_delimited([HEADER, *ROWS], delimiter="\t"),
    "tabs.tsv": encode_delimited([HEADER, *ROWS], delimiter="\t"),
    "excel-tabs.txt": encode_delimited([HEADER, *ROWS], delimiter="\t"),
    "titles.csv": "Review,\r\nSummary, of May\r\n\r\n" + CSV,
    "sentence-above.csv": "Our reviews, May 2024\r\n" + CSV,
    "wide-titles.csv": "Source:,shop\r\n,,Draft\r\n,,\r\n" + encode_delimited([7, *row] for row in [HEADER, *ROWS]),
    "empty-lines.csv": "\r\n" + CSV.replace("NA\r\n", "NA\r\n\r\n  \r\n") + "\r\n",
    "With Spaces.CSV": encode_delimited([[" Review Text ", "SUMMARY"], *ROWS]),
    "trailing-commas.csv": encode_delimited([*row, "", ""] for row in [HEADER, *ROWS]),
    "pandas-index.csv": encode_delimited([["", *HEADER], *([index, *row] for index, row in enumerate(ROWS))]),
    "trimmed-rows.csv": encode_delimited([[*HEADER, "note"], *ROWS]),
    "a.csv.gz": gzip.compress(CSV.encode()),
    "a.CSV.BZ2": bz2.compress(CSV.encode()),
    "a.csv.xz": lzma.compress(CSV.encode()),
    "a.csv.zst": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "archive.zip": encode_zip({"Reviews.csv": CSV, "__MACOSX/._Reviews.csv": ""}),
    "a.jsonl": encode_json_lines(RECORDS),
    "bom.jsonl": "\ufeff" + encode_json_lines(RECORDS).replace("\n", "\r\n\r\n"),
    "lines.json": encode_json_lines(RECORDS),
    "array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "indented-objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in RECORDS)) for name in HEADER}),
    "columns.json": json.dumps({name: [row[name] for row in RECORDS] for name in HEADER}),
    "a.parquet": encode_parquet(RECORDS),
    "a.parquet.gz": gzip.compress(encode_parquet(RECORDS)),
    "a.xlsx": encode_workbook([HEADER, *ROWS, [], [None, ""]]),
    "titles.XLSX": encode_workbook([["About"]], [["Reviews"], [], [None, *HEADER], *([None, *row] for row in ROWS)]),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_valid_file_yields_expected_pairs(tmp_path, name):
    path = write_file(tmp_path, name, VALID_FILES[name])
    assert read_pairs(path) == PAIRS
    assert read_texts(path) == [text for text, _ in ROWS]


INVALID_FILES = {
    "empty.csv": ("", "empty"),
    "empty.jsonl": ("\n", "no rows"),
    "names.csv": ("a;b\n1;2\n", "no text column found; the columns are 'a', 'b'.*--text-column and --summary-column"),
    "one.csv": ("text\nfine\n", "no summary column.*--summary-column"),
    "twice.csv": ("text,text,summary\na,b,c\n", "several columns are named 'text'"),
    "wide.csv": ("text,summary\na,b\nc,d,e\n", "row 3: has 3 cells"),
    "broken-line.csv": ("text,summary\nfirst\nsecond,b\n", "row 2: has 1 cells"),
    "open-quote.csv": ('text,summary\na,b\n"c,d\ne,f\n', "row 3: a quote is not closed"),
    "latin.csv": ("text,summary\na,b\ncafé,c\n".encode("cp1252"), "line 3: not UTF-8 text.*--encoding"),
    "utf16.csv": (CSV.encode("utf-16-le"), "not UTF-8.*--encoding"),
    "latin.jsonl": ('{"text": "a"}\n{"text": "é"}'.encode("cp1252"), "line 2: not UTF-8"),
    "utf16.json": (json.dumps(RECORDS).encode("utf-16"), "line 1: not UTF-8"),
    "bad.jsonl": (encode_json_lines(RECORDS) + '\n{"text": oops}\n', "line 5: not valid JSON"),
    "truncated.json": (json.dumps(RECORDS)[:-1], "line 1: not valid JSON"),
    "arrays.jsonl": ('["a", "b"]\n["c", "d"]\n', "line 2: not valid JSON"),
    "unnamed.csv": ("text,summary,\ntitle,body,x\na,b,c\n", "row 2: has 3 cells"),
    "stray-commas.csv": ("text,summary\na,b\nthe,review,title\nc,d,e\nf,g,h\n", "row 3: has 3 cells"),
    "numbers.json": ("[1, 2]", "row 1: a row must be a JSON object"),
    "object.jsonl": (encode_json_lines([*RECORDS, {"text": {"a": 1}}]), "row 4: column 'text' is not text"),
    "surrogate.jsonl": (encode_json_lines([*RECORDS, {"text": "\ud83d"}]), "row 4: contains an unpaired surrogate"),
    "deep.jsonl": ('{"text": ' + "[" * 65 + "]" * 65 + "}", "row 1: .*nested deeper"),
    "deeper.jsonl": ('{"text": ' + "[" * 100_000, "row 1: .*nested deeper"),
    "truncated.csv.gz": (gzip.compress(CSV.encode())[:-12], "cannot be read"),
    "plain.csv.zst": (CSV, "cannot be read"),
    "two.zip": (encode_zip({"a.csv": CSV, "b.csv": CSV}), "contains 2 files"),
    "truncated.parquet": (encode_parquet(RECORDS)[:-20], "cannot be read"),
    "plain.xlsx": (CSV, "cannot be read"),
    "other.xlsx": (encode_zip({"a.csv": CSV}), "cannot be read"),
    "sheets.xlsx": (encode_workbook([HEADER, *ROWS], [HEADER, *ROWS]), "sheets .* all have a text column"),
    "old.xls": ("", "save it as CSV"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_file_raises_one_line_error(tmp_path, name):
    content, cause = INVALID_FILES[name]
    with pytest.raises(InputError, match=f"{name}.*{cause}") as exception_info:
        read_pairs(write_file(tmp_path, name, content))
    assert "\n" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.csv", "text,summary\n", "x" * 1000),
        ("b.csv", 'text,summary\n"', "x" * 999 + "\n"),
        ("a.json", '"', "x" * 1000),
        ("b.json", '[{"text": "', "x" * 1000),
    ],
    ids=["line", "quoted", "json", "array"],
)
def test_row_over_size_limit_is_rejected(tmp_path, name, start, filler):
    with pytest.raises(InputError, match="longer than the limit"):
        read_pairs(write_file(tmp_path, name, start + filler * (files.MAX_ROW_CHARACTERS // 1000 + 1)))


def test_long_text_is_read(tmp_path):
    long_text = "word " * 600_000
    assert read_pairs(write_file(tmp_path, "a.csv", encode_delimited([HEADER, [long_text, "s"]]))) == [
        (long_text, ["s"])
    ]
    assert read_pairs(write_file(tmp_path, "a.json", json.dumps([{"text": long_text, "summary": "s"}]))) == [
        (long_text, ["s"])
    ]


def test_numbers_nulls_and_lists_are_converted_to_text(tmp_path):
    records = [
        {"text": 12, "summary": 1.5},
        {"text": None, "summary": float("nan")},
        {"text": ["One.", "Two."], "summary": ["a", None, "b"]},
        {},
    ]
    expected = [("12", ["1.5"]), ("", []), ("One. Two.", ["a", "b"]), ("", [])]
    assert read_pairs(write_file(tmp_path, "a.jsonl", encode_json_lines(records))) == expected
    sheet = [HEADER, [12, 1.5], [], [datetime.date(2024, 1, 2), "a_x000D_b"]]
    assert read_pairs(write_file(tmp_path, "a.xlsx", encode_workbook(sheet))) == [
        *expected[:2],
        ("2024-01-02", ["a\rb"]),
    ]
    columns = [{"text": 12.0, "summary": ["1.5"]}, {"text": float("nan"), "summary": None}]
    assert read_pairs(write_file(tmp_path, "a.parquet", encode_parquet(columns))) == expected[:2]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
def test_spreadsheet_error_values_are_empty(tmp_path, name):
    rows = [HEADER, ["a", "#N/A"], ["#NAME?", "b"], ["c", "#1"]]
    path = write_file(tmp_path, name, encode_delimited(rows) if name == "a.csv" else encode_workbook(rows))
    assert read_pairs(path) == [("a", []), ("", ["b"]), ("c", ["#1"])]


@pytest.mark.parametrize(
    ("name", "encoding", "content"),
    [
        ("a.csv", "cp1252", "text,summary\nCafé £3,Bon\n"),
        ("a.txt", "utf-16", "text\tsummary\r\nCafé £3\tBon\r\n"),
        ("a.jsonl", "utf-16-le", '\ufeff{"text": "Café £3", "summary": "Bon"}'),
        ("a.json", "latin-1", '[{"text": "Café £3", "summary": "Bon"}]'),
    ],
)
def test_non_utf8_file_requires_encoding_flag(tmp_path, name, encoding, content):
    path = write_file(tmp_path, name, content.encode(encoding))
    with pytest.raises(InputError, match="--encoding"):
        read_pairs(path)
    assert read_pairs(path, encoding=encoding) == [("Café £3", ["Bon"])]
    assert read_texts(path, encoding=encoding) == ["Café £3"]


def test_decode_error_reports_line_number(tmp_path):
    with pytest.raises(InputError, match="line 5002: not UTF-8"):
        read_pairs(write_file(tmp_path, "a.csv", b"text,summary\n" + b"one two,three\n" * 5000 + b"\xe9,a\n"))


def test_unquoted_tsv_keeps_literal_quotes(tmp_path):
    path = write_file(tmp_path, "a.tsv", 'text\tsummary\n"Great\tone\n"Best" ever\t"two"\n')
    assert read_pairs(path) == [('"Great', ["one"]), ('"Best" ever', ['"two"'])]
    assert "quotes are read as plain text" in open_source(path).describe_tables()


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", "|"), ("a.csv", ",")])
def test_ambiguous_multiline_quoting_is_rejected(tmp_path, name, delimiter):
    rows = [["1", '"Wow said Al', "x"], ["2", "Dull", "y"], ["3", 'A pot of 9"', "z"]]
    path = write_file(tmp_path, name, "".join(delimiter.join(row) + "\n" for row in [["id", *HEADER], *rows]))
    with pytest.raises(InputError, match=r"row 2: a quote.*--quoting none"):
        read_texts(path)
    assert read_texts(path, quoting="none") == [row[1] for row in rows]
    assert len(read_texts(path, quoting="csv")) == 1


def test_tsv_quoting_is_detected_from_escapes_or_header(tmp_path):
    assert read_texts(write_file(tmp_path, "a.tsv", 'id\ttext\n1\t"a, b"\n2\t"say ""no"""\n')) == ["a, b", 'say "no"']
    assert read_texts(write_file(tmp_path, "a.tsv", '"id"\t"text"\n1\t"a, b"\n')) == ["a, b"]
    with pytest.raises(InputError, match="--quoting"):
        read_texts(write_file(tmp_path, "a.tsv", 'id\ttext\n1\t"a, b"\n'))


@pytest.mark.parametrize("name", ["a.csv", "b.csv", "a.xlsx"])
@pytest.mark.parametrize("keyword_index", range(4))
def test_data_row_is_never_selected_as_header(tmp_path, name, keyword_index):
    rows = [
        [str(number), "comment" if number == keyword_index else "bug", f"It broke {number} times."]
        for number in range(4)
    ]
    rows = [["id", "kind", "remark"], *rows]
    content = {
        "a.csv": encode_delimited(rows),
        "b.csv": encode_delimited(rows).replace(",", ", ", 2),
        "a.xlsx": encode_workbook(rows),
    }
    with pytest.raises(InputError, match="no text column found; the columns are 'id', 'kind', 'remark'"):
        read_texts(write_file(tmp_path, name, content[name]))
    assert len(read_texts(tmp_path / name, text_column="remark")) == 4


def test_description_lists_skipped_title_rows_and_sheets(tmp_path):
    description = open_source(
        write_file(tmp_path, "a.xlsx", encode_workbook([["About"]], [["Shop"], [], ["May"], HEADER, *ROWS]))
    ).describe_tables()
    assert "skipped 2 title rows above the header in row 4" in description and "ignored 'Sheet'" in description


def test_full_width_title_row_requires_header_row_flag(tmp_path):
    path = write_file(tmp_path, "a.csv", "Exported,today\n" + CSV)
    with pytest.raises(InputError, match="--header-row"):
        read_pairs(path)
    assert read_pairs(path, header_row=2) == PAIRS


def test_global_csv_field_size_limit_is_unchanged(tmp_path):
    assert len(read_texts(write_file(tmp_path, "a.csv", "text\n" + "x" * 200_000))[0]) > csv.field_size_limit()


def test_large_json_array_is_parsed_incrementally(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 200)
    content = json.dumps(RECORDS * 9, ensure_ascii=False)
    assert read_pairs(write_file(tmp_path, "a.json", content)) == PAIRS * 9
    with pytest.raises(InputError, match="row 28: not valid JSON"):
        read_pairs(write_file(tmp_path, "a.json", content[:-1]))


def test_single_column_csv_keeps_commas_and_blank_rows(tmp_path):
    assert read_texts(write_file(tmp_path, "a.csv", 'Review\nyes, good\n\n"a\nb"\n')) == ["yes, good", "", "a\nb"]
    assert read_texts(write_file(tmp_path, "b.csv", "text\nplot, content, style\nfine\n")) == [
        "plot, content, style",
        "fine",
    ]


def test_comma_separated_prose_is_not_a_header(tmp_path):
    with pytest.raises(InputError, match="the columns are 'id', 'words'"):
        read_texts(write_file(tmp_path, "a.tsv", "id\twords\n1\tplot, content, style\n2\tfine\n"))


def test_text_file_splits_only_at_line_terminators(tmp_path):
    assert read_texts(write_file(tmp_path, "a.txt", "\ufefftext\r\n\na\rb\u2028c\n")) == ["text", "", "a\rb\u2028c"]
    assert read_texts(write_file(tmp_path, "old-mac.txt", "a\rb\r")) == ["a", "b"]


WORDS = ["text", "summary", "comment", "Title", "review", *',;\t|"\n \\[]{}', '""', ", ", "\r\n", "é好", "a b", "7"]
CELLS = st.lists(st.sampled_from(WORDS), max_size=3).map("".join)
HEADERS = st.permutations(["id", "text", "summary"]) | st.sampled_from([HEADER, ["text"], ["id", "kind", "remark"]])


def encode_unquoted_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def to_records(rows):
    return [dict(zip(rows[0], row, strict=True)) for row in rows[1:]]


WRITERS = {
    "commas.csv": encode_delimited,
    "semicolons.csv": lambda rows: encode_delimited(rows, delimiter=";"),
    "bars.csv": lambda rows: encode_delimited(rows, delimiter="|", quoting=csv.QUOTE_ALL),
    "titled.csv": lambda rows: "\ufeffExported today\r\n\r\n" + encode_delimited(rows),
    "tabs.tsv": lambda rows: encode_delimited(rows, delimiter="\t"),
    "dump.tsv": encode_unquoted_tsv,
    "a.jsonl": lambda rows: encode_json_lines(to_records(rows)),
    "a.json": lambda rows: json.dumps(to_records(rows), indent=1, ensure_ascii=False),
    "a.parquet": lambda rows: encode_parquet(to_records(rows)),
    "a.xlsx": encode_workbook,
}


@pytest.mark.parametrize("name", WRITERS)
def test_random_table_round_trips_or_is_rejected(tmp_path, name):
    was_parsed = []

    @settings(FAST_SETTINGS, max_examples=40 if name == "a.xlsx" else 100)
    @given(HEADERS, st.lists(st.lists(CELLS, min_size=3, max_size=3), min_size=1, max_size=6))
    def check_round_trip(header, body):
        unsupported_pattern = {"dump.tsv": "[\t\r\n]", "a.xlsx": "\r"}.get(name, "$^")
        body = [[re.sub(unsupported_pattern, "", cell) for cell in row[: len(header)]] for row in body]
        if name in ("dump.tsv", "a.xlsx"):  # these formats cannot represent a blank row
            body = [row if "".join(row).strip() else ["x"] * len(row) for row in body]
        try:
            path = write_file(tmp_path, name, WRITERS[name]([header, *body]))
            table = open_table(path, ColumnSpec(needs_summary=False), PairSettings())
            rows = [row for _, row in table.iter_rows()]
        except InputError:
            was_parsed.append(False)
        else:
            assert (table.selected_columns, rows) == (["text"], to_records([header, *body]))
            was_parsed.append(True)

    check_round_trip()
    assert sum(was_parsed) > len(was_parsed) / 3


@settings(FAST_SETTINGS, max_examples=200)
@given(st.sampled_from(sorted(VALID_FILES)), st.floats(0, 1), st.binary(max_size=4), st.integers(0, 4))
def test_corrupt_file_raises_only_input_error(tmp_path_factory, name, relative_offset, inserted_bytes, removed_count):
    path = write_file(tmp_path_factory.getbasetemp(), name, VALID_FILES[name])
    content = path.read_bytes()
    offset = int(relative_offset * len(content))
    path.write_bytes(content[:offset] + inserted_bytes + content[offset + removed_count :])
    try:
        read_pairs(path)
    except InputError as error:
        assert name in str(error) and "\n" not in str(error)


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_peak_memory_is_independent_of_file_size(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_ROW_CHARACTERS", 100_000)
    monkeypatch.setattr("winsum.data_tools.formats.table.CHUNK_ROWS", 500)

    def measure_peak_memory(row_count):
        rows = [["x" * 400, "y"]] * row_count
        records = [{"text": "x" * 400, "summary": "y"}] * row_count
        path = write_file(tmp_path, name, encode_delimited([HEADER, *rows]) if name == "a.csv" else json.dumps(records))
        tracemalloc.start()
        try:
            assert sum(len(chunk[0]) for chunk in open_source(path).iter_chunks()) == row_count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_memory(8000) < 1.3 * measure_peak_memory(2600)


def test_json_lines_stream_matches_file_reader(tmp_path):
    content = "\ufeff" + encode_json_lines([*RECORDS, {"text": float("nan")}, "a string"]).replace("\n", "\n\n")
    file_table = open_table(write_file(tmp_path, "a.jsonl", content), ColumnSpec(), PairSettings())
    stream_table = JsonLinesStream("pipe", io.StringIO(content), ColumnSpec())
    assert list(stream_table.iter_rows()) == list(file_table.iter_rows())


def test_json_lines_stream_does_not_read_ahead():
    lines = iter(['{"text": "a"}', "", "{oops"])
    rows = JsonLinesStream("pipe", lines, ColumnSpec(needs_summary=False)).iter_rows()
    assert next(rows) == (1, {"text": "a"})
    assert operator.length_hint(lines) == 2
    with pytest.raises(InputError, match="pipe, line 3: not valid JSON"):
        next(rows)


def test_empty_json_lines_stream_is_rejected():
    with pytest.raises(InputError, match="pipe: the input has no rows"):
        JsonLinesStream("pipe", ["\n"], ColumnSpec())


HEADERLESS_ROWS = [[str(index), summary, text] for index, (text, summary) in enumerate(ROWS)]
HEADERLESS_FILES = {
    "commas.csv": encode_delimited(HEADERLESS_ROWS),
    "bom-and-blank-lines.csv": "\ufeff\r\n" + encode_delimited(HEADERLESS_ROWS, quoting=csv.QUOTE_ALL) + "\r\n",
    "semicolons.csv": encode_delimited(HEADERLESS_ROWS, delimiter=";"),
    "tabs.tsv": encode_delimited(HEADERLESS_ROWS, delimiter="\t"),
    "sheet.xlsx": encode_workbook([*HEADERLESS_ROWS[:2], [*HEADERLESS_ROWS[2], "note"]]),
}


@pytest.mark.parametrize("name", HEADERLESS_FILES)
def test_header_row_0_reads_the_first_row_as_data(name, tmp_path):
    path = write_file(tmp_path, name, HEADERLESS_FILES[name])
    assert read_pairs(path, header_row=0, text_column="column_3", summary_column="column_2") == PAIRS
    with pytest.raises(InputError, match=r"the columns are 'column_1', 'column_2', .*--summary-column$"):
        read_pairs(path, header_row=0)


def test_headerless_file_with_one_column_needs_no_name_and_a_wider_row_is_rejected(tmp_path):
    texts = ["good tea", "stale, bitter coffee", "torn bag"]
    assert read_texts(write_file(tmp_path, "one.csv", "\n".join(texts)), header_row=0) == texts
    with pytest.raises(InputError, match="row 3: has 3 cells but most rows have 2"):
        read_texts(write_file(tmp_path, "two.csv", "1,a\n2,b\n3,c,d\n"), header_row=0, text_column="column_2")
