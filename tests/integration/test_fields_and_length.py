"""Multi-field inputs and length control, from training to inference."""

import csv
import json
import random
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

import winsum
from tests.support.paths import FIXTURE_DIRECTORY
from tests.support.training import TINY_SETTINGS, format_flags, write_pairs
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.data_tools.settings import DataSettings
from winsum.launch import explain, summarize, train
from winsum.modeling.serialization.hub import MODEL_NAME_PLACEHOLDER
from winsum.modeling.text.cleaning import clean_text
from winsum.modeling.text.fields import extract_main_text, join_fields

TEXTS = list(dict(generate_reviews(300, seed=6)))
UNREGULARIZED_SETTINGS = TINY_SETTINGS | {
    "learning_rate": 0.02,
    "dropout": 0,
    "word_dropout": 0,
    "subword_dropout": 0,
    "eval_rows": 20,
}


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture(scope="module")
def ratings_directory(build_once):
    """Contains data.csv and run/. Every text occurs with both ratings, so only the Stars field predicts the summary."""

    def train_model(directory):
        rows = [(text, stars, title) for text in TEXTS for stars, title in ((1, "Awful"), (5, "Lovely"))]
        data = write_csv(directory / "data.csv", [("Review", "Stars", "Summary"), *rows])
        flags = format_flags(
            data=data, output_dir=directory / "run", max_steps=150, max_source_length=12, **UNREGULARIZED_SETTINGS
        )
        train.main([*flags, "--text-column", "review", "--text-column", "stars"])

    return build_once("multi-field-model", train_model)


def test_summarizer_accepts_field_mappings(ratings_directory):
    summarizer = winsum.Summarizer.from_pretrained(ratings_directory / "run")
    assert summarizer.bundle.fields == ["Stars", "Review"]
    assert summarizer.summarize({"Review": TEXTS[0], "Stars": 1.0, "other": []}) == "Awful"
    assert summarizer.summarize([{"Stars": "5", "Review": TEXTS[0]}, {"Stars": None, "Review": ""}]) == ["Lovely", ""]
    for incomplete_input in (TEXTS[0], {"Review": TEXTS[0]}):
        with pytest.raises(winsum.InputError, match="'Stars' is missing"):
            summarizer.summarize(incomplete_input)


def test_model_card_usage_examples_pass_all_fields(ratings_directory, capfd):
    run_directory = ratings_directory / "run"
    model_card = (run_directory / "model/README.md").read_text().replace(MODEL_NAME_PLACEHOLDER, str(run_directory))
    python_example = re.search("```python\n(.*?)```", model_card, re.S)[1]
    namespace = {}
    exec(python_example.replace("\nSummarizer", "\n[summary] = Summarizer"), namespace)
    summarize.main(shlex.split(re.search("^winsum summarize (.*)", model_card, re.M)[1]))
    assert capfd.readouterr().out.strip() == namespace["summary"] != ""


def test_commands_use_saved_field_names(ratings_directory, tmp_path, capfd):
    model_flag = f"--model={ratings_directory}/run"
    rows = [(5, TEXTS[1]), (1, TEXTS[1])]
    matching_file = write_csv(tmp_path / "matching.csv", [("stars", "REVIEW"), *rows])
    renamed_file = write_csv(tmp_path / "renamed.csv", [("a", "b"), *rows])
    summarize.main([model_flag, f"--input={matching_file}", "--output-format=txt"])
    summarize.main([model_flag, f"--input={renamed_file}", "--output-format=txt", "--text-column=a", "--text-column=b"])
    summarize.main([model_flag, json.dumps({"Stars": 1, "Review": TEXTS[1]})])
    explain.main([model_flag, json.dumps({"Stars": 5, "Review": TEXTS[1]}), f"--output={tmp_path}/explanation.html"])
    assert capfd.readouterr().out.split() == ["Lovely", "Awful"] * 2 + ["Awful", "Lovely"]
    assert winsum.evaluate(ratings_directory / "run", ratings_directory / "data.csv")["model"]["rouge1"] > 99
    (tmp_path / "lines.txt").write_text(TEXTS[0])
    for flags, message in [
        ([f"--input={renamed_file}"], "no column named 'Stars'"),
        ([f"--input={matching_file}", "--text-column=REVIEW"], "reads the fields"),
        ([f"--input={tmp_path}/lines.txt"], "Stars"),
        ([TEXTS[0]], "as a JSON object"),
    ]:
        with pytest.raises(winsum.InputError, match=message):
            summarize.main([model_flag, *flags])


def test_split_assignment_depends_only_on_main_text(ratings_directory):
    data_settings = DataSettings(data=str(ratings_directory / "data.csv"), text_column=["Stars", "Review"])
    corpus = CorpusBuilder(data_settings).prepare_corpus()
    held_out_texts = [
        text.split("\n")[1] for split in ("validation", "test") for text, _ in corpus.read_held_out_rows(split)
    ]
    assert len(held_out_texts) == 2 * len(set(held_out_texts))
    assert len(corpus.sources) == 2 * len(TEXTS) - len(held_out_texts)


@given(st.lists(st.text(), min_size=1, max_size=3), st.text("ab \n.", min_size=1).filter(str.strip))
def test_main_text_is_recoverable_after_cleaning(other_values, text):
    field_names = [*map(str, range(len(other_values))), "text"]
    cleaned_input = clean_text(join_fields(field_names, [*other_values, text]))
    assert extract_main_text(cleaned_input, field_names) == clean_text(text)


def test_length_control_generates_complete_summaries_of_requested_length(tmp_path):
    sentences = ["It came today.", "We liked that.", "So buy some."]
    rng = random.Random(0)
    data = write_pairs(tmp_path / "data.jsonl", [(text, " ".join(sentences[: rng.randint(1, 3)])) for text in TEXTS])
    winsum.train(data, tmp_path / "run", max_steps=250, eval_every=250, max_source_length=8, **UNREGULARIZED_SETTINGS)
    summarizer = winsum.Summarizer.from_pretrained(tmp_path / "run")
    assert summarizer.summarize(TEXTS[0], length="short") == sentences[0]
    assert summarizer.summarize(TEXTS[0], length="long") == " ".join(sentences)


def test_length_is_rejected_by_model_without_length_control():
    summarizer = winsum.Summarizer.from_pretrained(FIXTURE_DIRECTORY / "model-2-checkpoint-2/model")
    with pytest.raises(winsum.InputError, match="requires a model trained with --length-control"):
        summarizer.summarize("Tea", length="long")
