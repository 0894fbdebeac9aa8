"""`winsum summarize`, called in this process."""

import datetime
import decimal
import json
import os
import re
import shutil
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.row_files import generate_texts, parse_json_lines, read_rows, write_json_lines
from winsum.data_tools.formats import table as table_module
from winsum.errors import InputError
from winsum.launch.summarize import main
from winsum.modeling.summarizer import Summarizer

TEXTS = ["I love this coffee, it tastes great.", "", "Stale café cookies\nnever again", "the tea was good " * 400]
OUTPUT_NAMES = ["out.jsonl", "out.jsonl.gz", "out.json", "new/OUT.CSV", "out.tsv", "out.parquet"]


@pytest.fixture(scope="module")
def summarizer(model_dir):
    return Summarizer.from_pretrained(model_dir)


@pytest.fixture
def run_summarize(model_dir):
    return lambda *flags: main(["--model", str(model_dir), *map(str, flags)])


@pytest.fixture
def input_path(tmp_path):
    rows = [{"id": f"00{index}", "Text": text} for index, text in enumerate(TEXTS)]
    return write_json_lines(tmp_path / "in.jsonl", rows)


@pytest.fixture
def stdin_path(tmp_path, monkeypatch):
    """An empty file that is opened as sys.stdin."""
    path = tmp_path / "stdin"
    path.touch()
    with path.open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        yield path


@pytest.fixture
def decoded_chunks(monkeypatch):
    """Sets the chunk size to two rows, records each decoded chunk, and raises KeyboardInterrupt on the third."""
    chunks = []
    generate_outputs = Summarizer.generate_outputs

    def record_chunk(self, texts, *args, **kwargs):
        chunks.append(texts)
        if len(chunks) == 3:
            raise KeyboardInterrupt
        return generate_outputs(self, texts, *args, **kwargs)

    monkeypatch.setattr(table_module, "CHUNK_ROWS", 2)
    monkeypatch.setattr(Summarizer, "generate_outputs", record_chunk)
    return chunks


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
def test_output_preserves_row_order_and_adds_predictions(
    run_summarize, summarizer, input_path, tmp_path, capsys, output_name
):
    run_summarize("--input", input_path, "--output", tmp_path / output_name)
    expected = zip(read_rows(input_path), summarizer.summarize(TEXTS), strict=True)
    assert read_rows(tmp_path / output_name) == [row | {"prediction": summary} for row, summary in expected]
    assert not list(tmp_path.rglob(".*"))
    stderr = capsys.readouterr().err
    assert "4 rows" in stderr
    assert "1 blank, 1 truncated" in stderr


@pytest.mark.parametrize("output_name", OUTPUT_NAMES)
def test_empty_input_produces_an_empty_table(run_summarize, tmp_path, output_name):
    (tmp_path / "in.csv").write_text("id,text\n")
    run_summarize("--input", tmp_path / "in.csv", "--output", tmp_path / output_name)
    assert read_rows(tmp_path / output_name) == []


def test_single_text_writes_only_the_summary_to_stdout(run_summarize, summarizer, capsys):
    run_summarize(TEXTS[0], "--max-length", 2)
    captured = capsys.readouterr()
    assert captured.out == summarizer.summarize(TEXTS[0], max_length=2) + "\n"
    assert "truncated at --max-length" in captured.err


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("good tea\n\nbad\n", []),
        ('{"text": "good tea"}\n{"text": ""}\n{"text": "bad"}\n', []),
        ("text\ngood tea\n\nbad\n", ["--input-format", "csv"]),
    ],
)
def test_stdin_is_summarized_to_stdout(run_summarize, summarizer, stdin_path, capsys, content, flags):
    stdin_path.write_text(content)
    run_summarize(*flags)
    texts = ["good tea", "", "bad"]
    summaries = summarizer.summarize(texts)
    expected_rows = [{"text": text, "prediction": summary} for text, summary in zip(texts, summaries, strict=True)]
    assert parse_json_lines(capsys.readouterr().out) == expected_rows


def test_txt_output_has_one_line_per_input_line(run_summarize, summarizer, stdin_path, tmp_path):
    stdin_path.write_text("good tea\n\nbad")
    run_summarize("--output", tmp_path / "out.txt")
    assert (tmp_path / "out.txt").read_text().splitlines() == summarizer.summarize(["good tea", "", "bad"])


@pytest.mark.parametrize("output_name", ["out.jsonl", "out.parquet"])
def test_n_best_and_scores_add_columns(run_summarize, input_path, tmp_path, output_name):
    run_summarize("--input", input_path, "--output", tmp_path / output_name, "--n-best", 3, "--scores")
    row, blank_row, *_ = read_rows(tmp_path / output_name)
    scores = [candidate["score"] for candidate in row["prediction_n_best"]]
    assert len(scores) == 3
    assert scores == sorted(scores, reverse=True)
    assert row["prediction_n_best"][0] == {"text": row["prediction"], "score": row["prediction_score"]}
    assert 0 < row["prediction_confidence"] < 1
    expected_blank_cells = {
        "prediction": "",
        "prediction_score": None,
        "prediction_n_best": [],
        "prediction_confidence": 0,
        "prediction_flags": ["empty"],
    }
    assert blank_row.items() >= expected_blank_cells.items()


def test_parquet_column_types_are_preserved(run_summarize, tmp_path):
    table = pa.table(
        {
            "text": pa.array(["good tea", None]).dictionary_encode(),
            "stars": pa.array([5, None], pa.int8()),
            "at": pa.array([datetime.datetime(2024, 1, 2), None], pa.timestamp("ns")),
            "price": [decimal.Decimal("1.50"), None],
            "tags": [[{"a": b"\xff"}], []],
        }
    )
    pq.write_table(table, tmp_path / "in.parquet")
    for output_name in ("out.parquet", "out.jsonl", "new/OUT.CSV"):
        run_summarize("--input", tmp_path / "in.parquet", "--output", tmp_path / output_name)
        assert len(read_rows(tmp_path / output_name)) == 2
    assert pq.read_table(tmp_path / "out.parquet").drop_columns("prediction") == pq.read_table(tmp_path / "in.parquet")


def test_pandas_data_frame_round_trips_through_parquet(run_summarize, tmp_path):
    import pandas

    frame = pandas.DataFrame({"text": ["good tea", "bad"], "id": pandas.array([2**60 + 1, None], "Int64")}, [7, 2])
    frame.to_parquet(tmp_path / "in.parquet")
    run_summarize("--input", tmp_path / "in.parquet", "--output", tmp_path / "out.parquet")
    pandas.testing.assert_frame_equal(pandas.read_parquet(tmp_path / "out.parquet").drop(columns="prediction"), frame)


def test_arrow_values_without_a_python_equivalent_are_preserved(run_summarize, tmp_path):
    storage = pa.array([[1, 2, 3, 4]] * 2, pa.list_(pa.float32(), 4))
    tensors = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [2, 2]), storage)
    table = pa.table({"text": ["tea", "jam"], "at": pa.array([-62167219200000, 0], pa.timestamp("ms")), "x": tensors})
    pq.write_table(table, tmp_path / "in.parquet")
    for output_name in ("out.parquet", "out.jsonl"):
        run_summarize("--input", tmp_path / "in.parquet", "--output", tmp_path / output_name)
    assert pq.read_table(tmp_path / "out.parquet").drop_columns("prediction") == table
    assert [row["at"][:10] for row in read_rows(tmp_path / "out.jsonl")] == ["0000-01-01", "1970-01-01"]


def test_large_integers_are_not_rounded(run_summarize, tmp_path):
    records = [{"text": "", "id": 2**60 + 1, "mixed": 2**60 + 1}, {"text": "", "id": 1, "mixed": 0.5}]
    run_summarize("--input", write_json_lines(tmp_path / "in.jsonl", records), "--output", tmp_path / "out.parquet")
    row = read_rows(tmp_path / "out.parquet")[0]
    assert (row["id"], row["mixed"]) == (2**60 + 1, str(2**60 + 1))


def test_selected_text_column_is_logged(run_summarize, input_path, capsys):
    run_summarize("--input", input_path)
    assert f"Reading {input_path}: text from 'Text'" in capsys.readouterr().err


def test_boolean_flag_can_precede_the_positional_text(run_summarize, capsys):
    run_summarize("--scores", "good tea")
    assert json.loads(capsys.readouterr().out).keys() >= {"text", "prediction_score"}


def test_output_appends_to_an_open_file_descriptor(run_summarize, input_path, tmp_path):
    log_path = tmp_path / "log"
    log_path.write_text("earlier\n")
    with log_path.open("ab") as file:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{file.fileno()}")
        run_summarize("--input", input_path, "--output", tmp_path / "stdout")
    first_line, *rows = log_path.read_text().splitlines()
    assert (first_line, len(rows)) == ("earlier", len(TEXTS))


@pytest.mark.parametrize("output_name", ["model/config.json", "report.json", "metrics.jsonl", "link.json"])
def test_model_and_run_files_are_rejected_as_output(run_summarize, model_dir, input_path, tmp_path, output_name):
    run_directory = shutil.copytree(model_dir.parent, tmp_path / "run")
    (run_directory / "link.json").symlink_to(run_directory / "model/config.json")
    expected_content = (run_directory / output_name).read_bytes()
    with pytest.raises(InputError, match="a file of a model or a training run"):
        run_summarize("--input", input_path, "--output", run_directory / output_name)
    assert (run_directory / output_name).read_bytes() == expected_content


def test_output_lock_rejects_a_concurrent_job(run_summarize, input_path, tmp_path, monkeypatch):
    flags = ["--input", input_path, "--output", tmp_path / "out.jsonl"]
    generate_outputs = Summarizer.generate_outputs

    def start_second_job(self, *args, **kwargs):
        with pytest.raises(InputError, match="another job is writing"):
            run_summarize(*flags)
        return generate_outputs(self, *args, **kwargs)

    monkeypatch.setattr(Summarizer, "generate_outputs", start_second_job)
    run_summarize(*flags)
    assert len(read_rows(tmp_path / "out.jsonl")) == len(TEXTS)


def test_json_keys_and_types_first_seen_in_the_last_row_are_preserved(run_summarize, tmp_path):
    last_record = {"text": 7, "n": 1.5, "late": {"a": [1]}, "big": 2**70}
    input_path = write_json_lines(tmp_path / "in.jsonl", [{"text": "", "n": 1}] * 1100 + [last_record])
    run_summarize("--input", input_path, "--output", tmp_path / "out.parquet")
    run_summarize("--input", input_path, "--output", tmp_path / "out.csv")
    expected_strings = {"text": "7", "late": '{"a":[1]}', "big": str(2**70)}
    assert read_rows(tmp_path / "out.parquet")[-1].items() >= (expected_strings | {"n": 1.5}).items()
    assert read_rows(tmp_path / "out.csv")[-1].items() >= (expected_strings | {"n": "1.5"}).items()


def test_csv_output_escapes_formulas(run_summarize, tmp_path, capsys):
    input_path = write_json_lines(tmp_path / "in.jsonl", [{"text": "=1+1", "@who": "-good", "change": "-1.5"}])
    run_summarize("--input", input_path, "--output", tmp_path / "out.csv")
    (row,) = read_rows(tmp_path / "out.csv")
    assert row.items() >= {"text": "'=1+1", "'@who": "'-good", "change": "-1.5"}.items()
    expected_count = 3 + row["prediction"].startswith("'")
    assert f"Escaped {expected_count} cells" in capsys.readouterr().err


def test_input_file_is_never_overwritten(run_summarize, input_path, stdin_path, tmp_path):
    expected_content = input_path.read_bytes()
    (tmp_path / "link.jsonl").symlink_to(input_path)
    for flags in (["--input", input_path, "--output", tmp_path / "link.jsonl"], ["--output", stdin_path]):
        with pytest.raises(InputError, match="is the same file as the input"):
            run_summarize(*flags)
    assert input_path.read_bytes() == expected_content


def test_input_column_is_never_overwritten(run_summarize, tmp_path):
    last_record = {"text": "", "prediction": "existing"}
    input_path = write_json_lines(tmp_path / "in.jsonl", [{"text": ""}] * 1100 + [last_record])
    with pytest.raises(InputError, match="--prediction-column"):
        run_summarize("--input", input_path, "--output", tmp_path / "out.jsonl")
    run_summarize("--input", input_path, "--output", tmp_path / "out.jsonl", "--prediction-column", "new")
    assert read_rows(tmp_path / "out.jsonl")[-1] == last_record | {"new": ""}


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--input", "missing.csv"], "no such file"),
        (["--input", "in.jsonl", "a text"], "not both"),
        (["in.jsonl"], "pass it with --input"),
        (["--input", "in.jsonl", "--text-column", "nope"], "no column named 'nope'"),
        (["--input", "in.jsonl", "--output", "out.xlsx"], "unsupported extension"),
        (["--input", "in.jsonl", "--output", "."], "is a directory"),
        (["--input", "in.jsonl", "--output", "out.txt", "--scores"], "one summary per line"),
        (["a text", "--beam-size", "0"], "--beam-size"),
        (["a text", "--device", "mtia"], "not on this machine"),
        (["--input", "in.jsonl", "--encoding", "zip"], "--encoding zip is unknown"),
        (["--input-format", "csv"], "^standard input: the file is empty"),
    ],
)
def test_invalid_arguments_are_rejected_without_creating_files(
    run_summarize, input_path, stdin_path, tmp_path, monkeypatch, flags, expected_message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=expected_message):
        run_summarize(*flags)
    assert set(tmp_path.iterdir()) == {input_path, stdin_path}


def test_invalid_last_row_is_rejected_before_decoding(run_summarize, decoded_chunks, tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n" + "1,good\n" * 50 + "1,2,3\n")
    with pytest.raises(InputError, match="row 52"):
        run_summarize("--input", tmp_path / "in.csv", "--output", tmp_path / "out.csv")
    assert not decoded_chunks


@pytest.mark.parametrize(
    ("change", "expected_chunk_count"),
    [("none", 2), ("overwritten part", 3), ("modified payload", 3), ("settings", 4), ("input", 4)],
)
def test_restart_reuses_only_valid_parts_of_the_same_job(
    run_summarize, decoded_chunks, tmp_path, change, expected_chunk_count
):
    input_path = tmp_path / "in.txt"
    output_path = tmp_path / "out.jsonl"
    flags = ["--input", input_path, "--output", output_path]
    input_path.write_text("\n".join(generate_texts(8)))
    output_path.write_text("an earlier result")
    with pytest.raises(KeyboardInterrupt):
        run_summarize(*flags)
    assert output_path.read_text() == "an earlier result"
    (part_path,) = tmp_path.glob(".out.jsonl.parts/*/0")
    match change:
        case "overwritten part":
            part_path.write_bytes(b"corrupt")
        case "modified payload":
            part_path.write_bytes(re.sub(rb"[a-y](?=[a-z]{2})", b"z", part_path.read_bytes()))
        case "settings":
            flags += ["--max-length", 2]
        case "input":
            input_path.write_text("\n".join(reversed(generate_texts(8))))
    run_summarize(*flags)
    assert len(decoded_chunks) == 3 + expected_chunk_count
    assert set(tmp_path.iterdir()) == {input_path, output_path}


def test_named_pipes_are_read_and_written_without_being_replaced(run_summarize, tmp_path):
    input_path = tmp_path / "in"
    output_path = tmp_path / "out"
    received = []
    os.mkfifo(input_path)
    os.mkfifo(output_path)
    threading.Thread(target=input_path.write_text, args=["good tea\n"], daemon=True).start()
    reader = threading.Thread(target=lambda: received.append(output_path.read_bytes()), daemon=True)
    reader.start()
    run_summarize("--input", input_path, "--output", output_path)
    reader.join(10)
    assert output_path.is_fifo()
    assert parse_json_lines(received[0])[0]["text"] == "good tea"
