"""Times each feature through its command and through the Python API, on inputs of several sizes."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import openpyxl

import winsum
from benchmarks.timing import (
    WINSUM_COMMAND,
    describe_machine,
    format_flags,
    format_table_header,
    format_table_row,
    measure_seconds,
    read_jsonl_column,
    run_command,
    write_jsonl_columns,
)
from winsum.console import write_stdout

Workload = Callable[[], object]


def bind_command(name: str, *boolean_flags: str, **values: object) -> Workload:
    return partial(run_command, *WINSUM_COMMAND, name, *boolean_flags, *format_flags(**values))


def write_workbook(path: Path, **columns: list[str]) -> Path:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for row in (list(columns), *zip(*columns.values(), strict=True)):
        sheet.append(row)
    workbook.save(path)
    return path


def iter_workloads(
    options: argparse.Namespace, row_count: int, directory: Path
) -> Iterator[tuple[str, Workload, Workload | None]]:
    """Yields each feature's name, its command, and its API call if there is one."""
    texts = read_jsonl_column(options.data, "text")[:row_count]
    summaries = read_jsonl_column(options.data, "summary")[:row_count]
    pairs_file = write_jsonl_columns(directory / "pairs.jsonl", text=texts, summary=summaries)
    workbook_file = write_workbook(directory / "pairs.xlsx", text=texts, summary=summaries)
    bind_summarize = partial(
        bind_command, "summarize", model=options.model, input=pairs_file, output=directory / "output.jsonl"
    )
    summarizer = winsum.Summarizer.from_pretrained(options.model)
    summarizer.summarize(texts[:200])  # warmup
    yield "Summarize", bind_summarize(), partial(summarizer.summarize, texts)
    yield "With confidence and flags", bind_summarize("--scores"), partial(summarizer.generate, texts)
    yield "With `--no-repeat 0`", bind_summarize(no_repeat=0), partial(summarizer.summarize, texts, no_repeat=0)
    yield "From `.xlsx`", bind_summarize(input=workbook_file), None
    if options.export:
        onnx_summarizer = winsum.Summarizer.from_pretrained(options.export)
        yield "With the export", bind_summarize(model=options.export), partial(onnx_summarizer.summarize, texts)

    settings = {"model": options.model, "data": pairs_file}
    yield "Evaluate the model", bind_command("evaluate", **settings), partial(winsum.evaluate, **settings)
    long_texts = [f"{texts[index - 1]} {text}" for index, text in enumerate(texts)]
    predictions_file = write_jsonl_columns(
        directory / "long.jsonl", text=texts, summary=long_texts, prediction=[*long_texts[1:], long_texts[0]]
    )
    yield (
        "Evaluate predictions as long as two texts",
        bind_command("evaluate", data=predictions_file, predictions=predictions_file),
        partial(winsum.evaluate, data=predictions_file, predictions=[predictions_file]),
    )
    if options.teacher:
        texts_file = write_jsonl_columns(directory / "texts.jsonl", text=texts)
        labels_file = directory / "labels.jsonl"
        yield "Label", bind_command("label", teacher=options.teacher, input=texts_file, output=labels_file), None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with text and summary")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--export", type=Path)
    parser.add_argument("--teacher", help="model name or directory")
    parser.add_argument("--rows", type=int, nargs="+", default=[200, 2000])
    options = parser.parse_args()
    write_stdout(f"{describe_machine()}\n\n{format_table_header('Workload', 'Rows', 'Command (s)', 'API (s)')}")
    for row_count in options.rows:
        with tempfile.TemporaryDirectory() as directory:
            for name, command, api_call in iter_workloads(options, row_count, Path(directory)):
                timings = [f"{measure_seconds(workload):.1f}" if workload else "" for workload in (command, api_call)]
                write_stdout(format_table_row([name, f"{row_count:,}", *timings]))


if __name__ == "__main__":
    main()
