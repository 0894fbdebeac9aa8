"""Exports, caches and stopped jobs that an earlier release wrote remain usable. Never regenerate fixtures/artifacts-1.

These tests use only the CLI, the public API and files, so they detect an internal rename that changes a stored format.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import xxhash

import winsum
from tests.support.fake_teacher import FakeTeacherServer
from tests.support.markers import requires_onnxruntime
from tests.support.paths import FIXTURE_DIRECTORY

ARTIFACTS = FIXTURE_DIRECTORY / "artifacts-1"
EXPORTED_MODEL = ARTIFACTS / "export/model"
TORCH_MODEL = FIXTURE_DIRECTORY / "model-3-checkpoint-3/model"
PART_CHECKSUM_BYTES = 8
SENTINEL_SUMMARY = "read from the saved part"


@pytest.fixture
def teacher_server():
    with FakeTeacherServer() as server:
        yield server


@pytest.fixture
def copy_artifact(tmp_path, monkeypatch):
    """Returns a function that copies one artifact directory into a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    return lambda name: shutil.copytree(ARTIFACTS / name, tmp_path, dirs_exist_ok=True)


def read_expected(artifact_name):
    return json.loads((ARTIFACTS / artifact_name / "expected.json").read_bytes())


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).rglob("*") if path.is_file()}


def run_cli(*arguments):
    process = subprocess.run([sys.executable, "-m", "winsum", *arguments], capture_output=True, text=True, timeout=400)
    assert process.returncode == 0, process.stderr


@requires_onnxruntime
def test_export_generates_the_stored_results():
    expected = read_expected("export")
    results = winsum.Summarizer.from_pretrained(EXPORTED_MODEL).generate(expected["texts"])
    assert [result.candidates[0].text for result in results] == expected["summaries"]
    assert [result.candidates[0].score for result in results] == pytest.approx(expected["scores"], abs=1e-4)
    assert [result.confidence for result in results] == pytest.approx(expected["confidences"], abs=1e-4)
    assert [list(result.flags) for result in results] == expected["flags"]


def test_label_requests_only_the_text_without_a_cached_reply(copy_artifact, teacher_server):
    copy_artifact("label")
    expected_rows = read_json_lines("labels.jsonl")
    new_text = "This text has no cached reply."
    Path("labels.jsonl").unlink()
    with Path("texts.jsonl").open("a") as file:
        print(json.dumps({"text": new_text}), file=file)
    file_flags = ["--input=texts.jsonl", "--output=labels.jsonl", "--examples=examples.jsonl"]
    run_cli("label", *file_flags, "--teacher=chat-model", f"--teacher-url={teacher_server.url}")
    (request,) = teacher_server.requests
    assert request["messages"][-1]["content"].endswith(new_text)
    assert read_json_lines("labels.jsonl") == [*expected_rows, {"text": new_text, "summary": "This text has"}]


def test_label_with_higher_max_tokens_requests_only_the_truncated_reply(copy_artifact, teacher_server):
    copy_artifact("label")
    stored_rows = read_json_lines("labels.jsonl")
    flags = ["--input=texts.jsonl", "--output=labels.jsonl", "--examples=examples.jsonl", "--teacher-max-tokens=2000"]
    run_cli("label", *flags, "--teacher=chat-model", f"--teacher-url={teacher_server.url}")
    assert len(teacher_server.requests) == 1
    (new_row,) = (row for row in read_json_lines("labels.jsonl") if row not in stored_rows)
    assert new_row | {"summary": ""} in stored_rows


def test_run_rebuilds_its_labels_from_cached_replies(copy_artifact, teacher_server):
    """Only the reply cache is kept, as in a run that stopped before it wrote labels.jsonl."""
    copy_artifact("stopped-run")
    (reply_cache,) = filter(Path.is_dir, Path("run/teacher").iterdir())
    shutil.copytree(reply_cache, Path("new-run/teacher", reply_cache.name))
    settings = read_expected("stopped-run")["settings"] | {"output_dir": "new-run", "max_steps": 1}
    winsum.train(**settings, teacher_url=teacher_server.url)
    assert teacher_server.requests == []
    for name in ("labels.jsonl", "test.jsonl"):
        assert read_json_lines(Path("new-run/teacher", name)) == read_json_lines(Path("run/teacher", name))


def test_stopped_run_resumes_with_its_labels_and_tokenizer(copy_artifact, teacher_server):
    """The run sets every read option that is part of the data cache key."""
    copy_artifact("stopped-run")
    expected = read_expected("stopped-run")
    Path("run/metrics.jsonl").write_bytes(b"")  # a restart from step 0 would log the earlier steps again
    expected_times = get_modification_times("run/teacher")
    report = winsum.train(**expected["settings"], teacher_url=teacher_server.url)
    assert teacher_server.requests == []
    assert get_modification_times("run/teacher") == expected_times
    assert report["data"] == expected["report_data"]
    records = read_json_lines("run/metrics.jsonl")
    losses = {str(record["step"]): record["train/loss"] for record in records if "train/loss" in record}
    assert losses == pytest.approx(expected["resumed_losses"], abs=1e-3)


def assert_bulk_job_resumes(input_name, *model_flags):
    """Replaces the first summary in part 0 with a sentinel, which reaches the output only if that part is reused."""
    output_name = f"{input_name}.out.jsonl"
    parts_directory = Path(f".{output_name}.parts")
    (part_path,) = parts_directory.glob("*/0")
    results = msgspec.msgpack.decode(part_path.read_bytes()[PART_CHECKSUM_BYTES:])
    candidates, _confidence, _flags = results[0]
    candidates[0][0] = SENTINEL_SUMMARY
    content = msgspec.msgpack.encode(results)
    part_path.write_bytes(xxhash.xxh3_64_digest(content, seed=0) + content)

    run_cli("summarize", f"--input={input_name}", f"--output={output_name}", "--scores", *model_flags)
    expected_rows = read_expected("bulk")["rows"]
    expected_rows[0]["prediction"] = SENTINEL_SUMMARY
    for row, expected_row in zip(read_json_lines(output_name), expected_rows, strict=True):
        assert row.pop("prediction_flags") == expected_row.pop("prediction_flags")
        assert {column: row[column] for column in expected_row} == pytest.approx(expected_row, abs=1e-3)
    assert not parts_directory.exists()


def test_bulk_job_reuses_its_saved_part_and_computes_the_missing_part(copy_artifact):
    """The padding ends the first chunk after two of the three rows. The job key covers the input's exact bytes."""
    copy_artifact("bulk")
    lines = [json.dumps(row | {"padding": "x" * 8_000_000}) + "\n" for row in read_json_lines("texts.jsonl")]
    Path("padded.jsonl").write_text("".join(lines))
    assert_bulk_job_resumes("padded.jsonl", f"--model={TORCH_MODEL}", "--device=cpu", "--precision=fp32")


@requires_onnxruntime
@pytest.mark.parametrize("extension", ["txt", "csv", "json", "jsonl", "parquet", "xlsx"])
def test_bulk_job_with_an_export_reuses_its_saved_part(copy_artifact, extension):
    """The job key depends on the input format."""
    copy_artifact("bulk")
    assert_bulk_job_resumes(f"texts.{extension}", f"--model={EXPORTED_MODEL}")
