import sys

import pytest

from winsum.launch import cli


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("train --data absent.csv", "absent.csv: no such file"),
        ("train --data pairs.csv", "--text-column"),
        ("train --hidden-sise 3", "unrecognized arguments: --hidden-sise"),
        ("train --config typo.yaml", "unknown setting 'droput'; did you mean 'dropout'?"),
        ("train --config nothing", "neither a file nor a preset"),
        ("train --dropout 1.5", "--dropout cannot be '1.5'"),
        ("train --learning-rate nan", "--learning-rate cannot be 'nan'"),
        ("train --batch-size many", "--batch-size cannot be 'many'"),
        ("train --pointer false", "--window guided requires --pointer"),
        ("train --max-steps 5 --sequence-steps 9", "--max-steps 5 must exceed"),
        ("train --deepspeed absent.json", "absent.json"),
        ("train --init-from .", "not a model directory"),
        ("train --output-dir pairs.csv", "is a file"),
        ("evaluate --data pairs.csv", "either --model or --predictions"),
        ("train --test-data pairs.csv", "need --data"),
        ("trian", "unknown command"),
    ],
)
def test_invalid_input_prints_one_error_line_and_creates_no_files(tmp_path, monkeypatch, capsys, argv, message):
    (tmp_path / "pairs.csv").write_text("left,right\na,b\n")
    (tmp_path / "typo.yaml").write_text("droput: 0.1\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["winsum", *argv.split()])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("winsum: error: ") and message in line
    assert {path.name for path in tmp_path.iterdir()} == {"pairs.csv", "typo.yaml"}
