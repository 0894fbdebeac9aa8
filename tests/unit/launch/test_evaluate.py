"""`winsum evaluate --predictions`."""

import csv
import json
import shutil

import pytest

import winsum
from tests.support.training import format_flags, write_pairs
from winsum.data_tools.corpus.synthetic import SyntheticReviews, generate_reviews
from winsum.launch import evaluate, summarize

PAIRS = [("A text without a summary", ""), *generate_reviews(40, seed=4)]
TEXTS, TITLES = zip(*PAIRS, strict=True)


def write_predictions(path, summaries, **extra_columns):
    rows = [
        {"prediction": summary, **{name: cells[index] for name, cells in extra_columns.items()}}
        for index, summary in enumerate(summaries)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def data_file(tmp_path):
    return write_pairs(tmp_path / "data.jsonl", PAIRS)


def test_two_systems_get_paired_comparison_and_row_scores(data_file, tmp_path, capsys):
    half_blank_titles = [title if index % 2 else "" for index, title in enumerate(TITLES)]
    half_correct_file = write_predictions(tmp_path / "a.jsonl", half_blank_titles)
    correct_file = write_predictions(tmp_path / "b.jsonl", TITLES)
    flags = format_flags(data=data_file, row_scores=tmp_path / "rows.csv", output=tmp_path / "report.json")
    for _ in range(2):  # the second run must be allowed to overwrite the outputs of the first
        evaluate.main([*flags, "--predictions", str(half_correct_file), str(correct_file)])
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["rows"], report["model"]["rouge1"], report["rival"]["rouge1"]) == (40, 50, 100)
    assert report["comparison"]["rouge1"]["lead"] == 50 and report["comparison"]["rouge1"]["p"] < 0.01
    assert "+50.00" in capsys.readouterr().out
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["row"], row["rouge1"], row["rival_rougeLsum"]) for row in csv.DictReader(file)]
    assert rows[:2] == [("2", "100.0", "100.0"), ("3", "0.0", "100.0")] and len(rows) == 40


def test_predictions_file_scores_match_model_scores(data_file, tmp_path, model_dir):
    predictions_file = tmp_path / "predictions.csv"
    summarize.main(format_flags(model=model_dir, input=data_file, output=predictions_file, precision="fp32"))
    file_report = winsum.evaluate(data=data_file, predictions=[predictions_file])
    model_report = winsum.evaluate(model_dir, data_file, precision="fp32")
    assert file_report["model"].items() <= model_report["model"].items()


def test_misaligned_predictions_and_input_overwrite_are_rejected(data_file, tmp_path):
    for path, settings, message in [
        (write_predictions(tmp_path / "short.jsonl", TITLES[1:]), {}, "has 40 rows, and the data 41"),
        (write_predictions(tmp_path / "reversed.jsonl", TITLES, text=TEXTS[::-1]), {}, "row 1: column 'text' differs"),
        (data_file, {}, "no column named 'prediction'"),
        (data_file, {"row_scores": data_file}, "not the output of a previous evaluation"),
    ]:
        with pytest.raises(winsum.InputError, match=message):
            winsum.evaluate(data=data_file, predictions=[path], **settings)


def test_rows_of_the_training_data_are_counted(model_dir, tmp_path, capsys):
    training_pairs = [
        (text, references[0]) for text, references in zip(*next(SyntheticReviews().iter_chunks()), strict=True)
    ]
    unseen_pairs = [(f"Order {index}: {text}", title) for index, (text, title) in enumerate(PAIRS[1:6])]
    mixed_file = write_pairs(tmp_path / "mixed.jsonl", training_pairs[:20] + unseen_pairs)
    evaluate.main(format_flags(model=model_dir, data=mixed_file, output=tmp_path / "report.json", precision="fp32"))
    report = json.loads((tmp_path / "report.json").read_text())
    assert 15 <= report["trained_rows"] == 25 - report["unseen"]["rows"] <= 20  # 10% of the texts are held out
    assert f"WARNING: {report['trained_rows']} of the 25 rows are in the model's training" in capsys.readouterr().out

    report = winsum.evaluate(model_dir, write_pairs(tmp_path / "unseen.jsonl", unseen_pairs))
    assert report["trained_rows"] == 0 and report["unseen"]["rouge1"] == pytest.approx(
        report["model"]["rouge1"], abs=0.01
    )
    assert winsum.evaluate(shutil.copytree(model_dir, tmp_path / "copy"), mixed_file)["trained_rows"] is None
