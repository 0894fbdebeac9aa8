"""`winsum explain`."""

import json
import shutil

import pytest

from tests.support.report_pages import REPORT, ParsedPage
from winsum.errors import InputError
from winsum.launch import explain
from winsum.modeling.explanation import explain_summaries
from winsum.modeling.serialization.weights import load_bundle
from winsum.trainer.tracking.history import append_metrics

REVIEW = "We bought the green tea for my sister. Honestly, it is delicious."


def test_page_includes_report_and_curves_of_run_directory(model_dir, tmp_path, capsys):
    def run_explain(model_directory):
        output = tmp_path / "new_directory/page.html"
        explain.main(["--model", str(model_directory), REVIEW, "--beam-size", "2", "--output", str(output)])
        return ParsedPage(output.read_text(encoding="utf-8")).text

    model_directory = shutil.copytree(model_dir, tmp_path / "model")
    (tmp_path / "report.json").write_text(json.dumps(REPORT))
    append_metrics(tmp_path / "metrics.jsonl", 1, {"train/loss": 1.0})
    page_text = run_explain(model_directory)
    summary = capsys.readouterr().out.strip()
    assert summary == explain_summaries(load_bundle(model_directory), [REVIEW], beam_size=2)[0].summary
    assert all(expected in page_text for expected in (REVIEW, summary, "41.2", "Learning curves"))

    for corrupt_report in ("{", json.dumps({"model": REPORT["model"]})):
        (tmp_path / "report.json").write_text(corrupt_report)
        assert "41.2" not in run_explain(model_directory) and "is corrupt" in capsys.readouterr().err
    assert "Learning curves" not in run_explain(model_directory.rename(tmp_path / "renamed"))


def test_page_contains_no_rows_of_the_run(model_dir, tmp_path):
    report = json.loads((model_dir.parent / "report.json").read_text())
    for row in report["least_confident"]:
        row.update(text="zqtext", summary="zqsummary", reference="zqreference")
    report["openings"][0]["opening"] = "zqopening"
    (tmp_path / "report.json").write_text(json.dumps(report))
    model_directory = shutil.copytree(model_dir, tmp_path / "model")
    explain.main(["--model", str(model_directory), REVIEW, "--output", str(tmp_path / "page.html")])
    html = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "zq" not in html and "Minimum confidence" in html and "least confident rows" not in html


@pytest.mark.parametrize(
    ("argv", "message"), [(["tea"], "--model"), (["--model", "m", "tea", "--output", "report.json"], "end in .html")]
)
def test_invalid_arguments_are_rejected(argv, message):
    with pytest.raises(InputError, match=message):
        explain.main(argv)
