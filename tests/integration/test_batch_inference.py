"""`winsum summarize` with subprocesses, several ranks, signals and large inputs."""

import json
import os
import signal
import subprocess
import sys
import time
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.paths import REPOSITORY_ROOT
from tests.support.processes import find_free_port, run_command, run_process, start_process
from tests.support.row_files import generate_texts, read_rows, write_lines
from tests.support.training import format_flags
from winsum.data_tools.formats import table as table_module
from winsum.launch.summarize import main
from winsum.modeling.summarizer import Summarizer

SCRIPT = str(REPOSITORY_ROOT / "launch/summarize.py")


@pytest.fixture
def measure_peak_memory(model_dir):
    """Returns a function that runs `winsum summarize` in this process and returns its peak of traced bytes."""
    Summarizer.from_pretrained(model_dir)  # excludes the lazy imports from the measurement

    def measure_run(**settings):
        tracemalloc.start()
        try:
            main(format_flags(model=model_dir, **settings))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return measure_run


@pytest.mark.parametrize("output_name", ["out.parquet", "out.jsonl"])
def test_chunk_size_in_bytes_bounds_memory_for_large_cells(measure_peak_memory, tmp_path, monkeypatch, output_name):
    texts = generate_texts(600)
    image = b"x" * 30_000
    output_path = tmp_path / output_name
    pq.write_table(pa.table({"text": texts, "image": [image] * len(texts)}), tmp_path / "in.parquet")
    monkeypatch.setattr(table_module, "CHUNK_CHARACTERS", 1_000_000)
    peak_bytes = measure_peak_memory(input=tmp_path / "in.parquet", output=output_path, max_length=2)
    assert peak_bytes < len(image) * len(texts) / 2
    assert [row["text"] for row in read_rows(output_path)] == texts
    if output_name == "out.parquet":
        assert pq.ParquetFile(output_path).metadata.row_group(0).num_rows <= 64


def test_memory_does_not_grow_with_row_count(measure_peak_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(table_module, "CHUNK_ROWS", 200)

    def measure_rows(row_count):
        (tmp_path / "in.csv").write_text("text,note\n" + f",{'x' * 2000}\n" * row_count)
        return measure_peak_memory(input=tmp_path / "in.csv", output=tmp_path / "out.jsonl")

    # The minimum of two runs, because CPython may resize its table of interned strings during one of them.
    assert min(measure_rows(6000), measure_rows(6000)) < 1.2 * measure_rows(1500)


def test_sigterm_removes_the_spool_file_of_a_pipe(model_dir, tmp_path):
    command = [sys.executable, SCRIPT, *format_flags(model=model_dir, output=tmp_path / "out.jsonl")]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with start_process(command, preload=False, stdin=subprocess.PIPE, env=environment) as process:
        process.stdin.write(b"private words\n" * 20_000)  # exceeds the pipe buffer, so spooling has started
        process.stdin.flush()
        assert list(tmp_path.glob("winsum-input-*"))
        time.sleep(0.2)
        os.write(process.stdin.fileno(), b"more\n")  # SIGTERM then arrives between two reads and interrupts neither
        os.kill(process.pid, signal.SIGTERM)
        assert process.wait(30) == -signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_output_is_identical_for_one_rank_two_ranks_and_a_resumed_job(model_dir, tmp_path):
    texts = [text if row % 8 == 0 else "" for row, text in enumerate(generate_texts(20_000))]
    input_path = write_lines(tmp_path / "in.txt", texts)

    def build_flags(name):
        return ["--scores", *format_flags(model=model_dir, input=input_path, max_length=6, output=tmp_path / name)]

    main(build_flags("one.jsonl"))

    launcher = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    run_command([*launcher, "--main_process_port", str(find_free_port()), SCRIPT, *build_flags("two.jsonl")])

    with start_process([sys.executable, SCRIPT, *build_flags("killed.jsonl")]) as process:
        while process.poll() is None and not list(tmp_path.glob(".killed.jsonl.parts/*/0")):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "killed.jsonl").exists()
    main(build_flags("killed.jsonl"))

    assert len({(tmp_path / name).read_bytes() for name in ("one.jsonl", "two.jsonl", "killed.jsonl")}) == 1
    assert not list(tmp_path.glob(".*"))


def test_closed_stdout_ends_an_infinite_input_without_error_output(model_dir):
    pipeline = 'yes café | "$0" "$1" --model "$2" --max-length 2 | head -n 1; exit "${PIPESTATUS[1]}"'
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = ["bash", "-c", pipeline, sys.executable, SCRIPT, model_dir]
    result = run_process(command, preload=False, env=ascii_locale, text=False, timeout=100)
    assert (result.returncode, result.stderr, json.loads(result.stdout)["text"]) == (0, b"", "café")


def test_help_and_missing_input_do_not_import_torch(model_dir):
    program = f"""if True:
        import contextlib, sys
        from winsum.launch.summarize import main
        for flags in ["--help"], ["--model", "{model_dir}", "--input", "missing.csv"]:
            with contextlib.suppress(SystemExit, ValueError):
                main(flags)
        assert not {{"torch", "pyarrow", "accelerate"}} & set(sys.modules)
    """
    run_command([sys.executable, "-c", program], preload=False, cwd=REPOSITORY_ROOT)
