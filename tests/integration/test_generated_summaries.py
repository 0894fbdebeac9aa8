"""The outputs of small models, each trained on synthetic pairs that require one capability."""

import json
import random

import pytest

import winsum
from tests.support.training import write_pairs
from winsum.modeling.serialization.weights import load_bundle

TRAINING_SETTINGS = {
    "max_steps": 150,
    "batch_size": 16,
    "learning_rate": 0.02,
    "threads": 1,
    "wandb_mode": "disabled",
    "precision": "fp32",
}
PRODUCTS = ["lamp", "desk", "kettle", "mirror", "chair"]


def train_on_pairs(directory, pairs, **overrides):
    """Trains in `directory / "run"` and returns the report."""
    data_path = write_pairs(directory / "pairs.jsonl", pairs)
    return winsum.train(data_path, directory / "run", **TRAINING_SETTINGS | overrides)


def train_ticket_model(directory):
    generator = random.Random(0)
    pairs = []
    for _ in range(800):
        number = generator.randrange(10000, 99999)
        product = generator.choice(PRODUCTS)
        brand = "".join(generator.choices("abcdefghilmnoprstuy", k=generator.randint(3, 9))).capitalize()
        text = f"Hi,\nmy {product} by {brand} in parcel {number} is bent."
        pairs.append((text, f"Parcel {number}: {product} bent\nAsk {brand}"))
    train_on_pairs(directory, pairs, hidden_size=24, embedding_size=24, dropout=0.1)


@pytest.fixture(scope="module")
def ticket_run_directory(build_once):
    return build_once("ticket-model", train_ticket_model) / "run"


@pytest.fixture(scope="module")
def summarizer(ticket_run_directory):
    return winsum.Summarizer.from_pretrained(ticket_run_directory)


@pytest.mark.parametrize(
    ("number", "brand"), [(91644, "McDonald"), (55555, "iPhone"), (89696, "IBM"), (20222, "Ostra")]
)
def test_numbers_names_and_line_breaks_are_generated_exactly(summarizer, number, brand):
    (result,) = summarizer.generate([f"Hi,\nmy lamp by {brand} in parcel {number} is bent."])
    assert (result.candidates[0].text, result.flags) == (f"Parcel {number}: lamp bent\nAsk {brand}", [])
    assert result.confidence > 0.8


@pytest.mark.parametrize("text", ["ok", "N/A", "👍👍👍", "Да, всё так.", "यह"])
def test_out_of_distribution_text_gets_flagged_extractive_summary(summarizer, text):
    (result,) = summarizer.generate([text])
    assert result.candidates[0].text and text.startswith(result.candidates[0].text)
    assert (result.flags, result.confidence) == (["unfamiliar_text"], 0)


def test_blank_and_truncated_texts_are_flagged(summarizer):
    blank, overlong = summarizer.generate([" ", "Hi, my lamp in parcel 12345 is bent. " * 99])
    assert (blank.flags, blank.confidence) == (["empty"], 0)
    assert "text_cut" in overlong.flags


def test_report_contains_error_rates_calibration_and_warnings(ticket_run_directory):
    report = json.loads((ticket_run_directory / "report.json").read_text())
    assert report["model"]["invented_numbers"] == 0
    assert report["model"]["invented_words"] == 0
    assert report["references"]["repeats"] == 0
    assert report["confidence"]["error"] < 0.1
    assert report["confidence"]["kept"][-1]["rouge1"] == pytest.approx(report["model"]["rouge1"])
    assert report["search"]["guidance"] == 0  # guidance cannot improve a model with near-zero loss
    assert report["model"]["rougeLsum"] > 90
    assert "too small" in " ".join(report["warnings"])


def test_fine_tuning_on_new_script_extends_vocabulary(model_dir, tmp_path):
    pairs = [
        (f"Купил {drink} за {price}. Он {verdict}.", f"{verdict.capitalize()} {drink}")
        for verdict in ("хороший", "плохой")
        for drink in ("кофе", "чай", "сок")
        for price in range(40)
    ]
    train_on_pairs(tmp_path, pairs, init_from=model_dir, max_steps=60)
    fine_tuned = winsum.Summarizer.from_pretrained(tmp_path / "run")
    assert fine_tuned.summarize("Купил кофе за 77. Он хороший.") == "Хороший кофе"
    parent_tokenizer = load_bundle(model_dir).tokenizer
    tokenizer = fine_tuned.bundle.tokenizer
    assert tokenizer.tokens[: len(parent_tokenizer)] == parent_tokenizer.tokens
    assert len(tokenizer.encode(["Хороший кофе"]).packed_ids) == 2
    assert "delicious" in fine_tuned.bundle.lexicon.words


def test_single_test_row_gives_warning_and_no_confidence_interval(tmp_path, capsys):
    pairs = [(f"The {product} is bent.", f"Bent {product}") for product in PRODUCTS[:3]]
    report = train_on_pairs(tmp_path, pairs, max_steps=2, hidden_size=8, embedding_size=8)
    winsum.Summarizer.from_pretrained(tmp_path / "run")
    stdout = capsys.readouterr().out
    assert report["model"]["intervals"] == {}
    assert "confidence intervals require at least" in " ".join(stdout.split()) and "95%" not in stdout
