import json
import sys

import pytest

import winsum
from tests.support.processes import run_command
from tests.support.training import TINY_SETTINGS, write_pairs
from winsum.launch import cli

PAIRS = [(f"Review number {index} of the tea.", f"Tea {index}") for index in range(40)]


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_help_does_not_import_torch(command):
    output = run_command([sys.executable, "-X", "importtime", "-m", "winsum", command, "--help"], preload=False)
    assert f"usage: winsum {command}" in output and " torch\n" not in output


def test_prepare_logs_selected_columns(tmp_path, capsys):
    cli.dispatch_command(["prepare", "--data", str(write_pairs(tmp_path / "a.jsonl", PAIRS))])
    assert "a.jsonl: text from 'text', summary from 'summary'\nHolding out" in capsys.readouterr().err


def test_evaluate_reads_test_only_directory_and_appends_to_file_descriptor(model_dir, tmp_path, capsys):
    write_pairs(tmp_path / "data/test.jsonl", PAIRS[:3])
    log_file = tmp_path / "log"
    log_file.write_text("earlier\n")
    with log_file.open("ab") as file:
        report = winsum.evaluate(model_dir, tmp_path / "data", output=f"/dev/fd/{file.fileno()}")
    assert json.loads(log_file.read_text().removeprefix("earlier\n")).keys() == report.keys()
    assert "test.jsonl: text from 'text', summary from 'summary'" in capsys.readouterr().err


def test_commands_default_to_training_columns(tmp_path, capsys):
    records = [{"description": f"Box {text}", "remark": text, "gist": summary} for text, summary in PAIRS]
    data_file = tmp_path / "a.jsonl"
    data_file.write_text("\n".join(map(json.dumps, records)))
    winsum.train(data_file, tmp_path / "run", text_column="remark", summary_column="gist", max_steps=2, **TINY_SETTINGS)
    for command, expected in (("evaluate --data", "'remark', summary from 'gist'"), ("summarize --input", "'remark'")):
        capsys.readouterr()
        cli.dispatch_command([*command.split(), str(data_file), "--model", str(tmp_path / "run")])
        assert f"text from {expected}" in capsys.readouterr().err


def test_ascii_locale_supports_non_ascii_arguments_and_output(tmp_path):
    data_file = tmp_path / "café.csv"
    data_file.write_text("正文,summary\n" + "".join(f"{text},{summary}\n" for text, summary in PAIRS), "utf-8")
    command = [sys.executable, "-m", "winsum", "prepare", "--data", data_file, "--text-column", "正文"]
    output = run_command(command, preload=False, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert "café.csv: text from '正文'" in output
