import itertools
import json
import pickle
import shutil
import time
from concurrent.futures import CancelledError

import datasets
import pandas
import pytest

import winsum
from tests.support.training import write_pairs
from winsum import InputError, Summarizer
from winsum.data_tools.corpus.synthetic import generate_reviews

PAIRS = generate_reviews(40, seed=9)
TEXTS = [text for text, _ in PAIRS]


@pytest.fixture(scope="module")
def summarizer(model_dir):
    return Summarizer.from_pretrained(model_dir, precision="fp32")


def test_summarize_accepts_string_list_or_iterable(summarizer):
    summaries = summarizer.summarize(TEXTS)
    matches = [summary.startswith(title.split(",")[0]) for summary, (_, title) in zip(summaries, PAIRS, strict=True)]
    assert sum(matches) > 30
    assert summarizer.summarize(TEXTS[3]) == summaries[3]
    assert summarizer.summarize(iter(TEXTS), batch_size=7) == summaries
    assert summarizer.summarize([]) == []
    assert summarizer.summarize(None) == ""


def test_blank_and_null_texts_give_empty_summaries_in_input_order(summarizer):
    column = pandas.Series([None, TEXTS[0], " <br /> ", float("nan"), pandas.NA], index=[9, 8, 7, 6, 5])
    assert summarizer.summarize(column) == ["", summarizer.summarize(TEXTS[0]), "", "", ""]


def test_summarizer_supports_pickle_and_datasets_map_after_use(summarizer):
    expected = summarizer.summarize(TEXTS)
    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    mapped = dataset.map(lambda batch: {"prediction": summarizer.summarize(batch["text"])}, batched=True)
    assert list(mapped["prediction"]) == expected
    assert pickle.loads(pickle.dumps(summarizer)).summarize(dataset["text"]) == expected


def test_n_best_is_sorted_and_truncation_is_reported(summarizer):
    short_result, long_result = summarizer.generate([TEXTS[0], TEXTS[0] * 100], n_best=3)
    scores = [candidate.score for candidate in short_result.candidates]
    assert len({candidate.text for candidate in short_result.candidates}) == 3
    assert scores == sorted(scores, reverse=True)
    assert (short_result.cut, long_result.cut) == (False, True)


@pytest.mark.parametrize(
    ("texts", "overrides", "message"),
    [
        (pandas.DataFrame({"text": TEXTS}), {}, "not a DataFrame"),
        ([["nested"]], {}, "not a list"),
        (TEXTS, {"beam": 2}, "unknown setting 'beam'"),
        (TEXTS, {"beam_size": 0}, "--beam-size cannot be 0"),
        (TEXTS, {"min_length": 9, "max_length": 3}, "--min-length 9 exceeds"),
    ],
)
def test_invalid_arguments_raise_input_error(summarizer, texts, overrides, message):
    with pytest.raises(InputError, match=message):
        summarizer.summarize(texts, **overrides)


@pytest.mark.parametrize("filename", ["config.json", "model.safetensors", "tokenizer.model", "lexicon.json"])
@pytest.mark.parametrize(
    "corrupt_content",
    [None, lambda content: content[: len(content) // 2], lambda content: content[:-1] + b"\x55"],
    ids=["missing", "truncated", "last_byte_changed"],
)
def test_corrupt_model_error_names_file(model_dir, tmp_path, filename, corrupt_content):
    path = shutil.copytree(model_dir, tmp_path / "model") / filename
    if corrupt_content:
        path.write_bytes(corrupt_content(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(InputError, match=filename):
        Summarizer.from_pretrained(path.parent)


def test_size_mismatch_is_rejected_before_model_allocation(model_dir, tmp_path, monkeypatch):
    path = shutil.copytree(model_dir, tmp_path / "model") / "config.json"
    path.write_text(path.read_text().replace('"hidden_size": 32', '"hidden_size": 4096'))
    monkeypatch.delattr("winsum.modeling.serialization.weights.Seq2SeqModel")
    with pytest.raises(InputError, match="does not match the settings"):
        Summarizer.from_pretrained(path.parent)


def test_newer_format_version_is_rejected(model_dir, tmp_path):
    path = shutil.copytree(model_dir, tmp_path / "model") / "config.json"
    path.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="newer winsum"):
        Summarizer.from_pretrained(path.parent)


def test_evaluate_accepts_multiple_references_and_is_deterministic(model_dir, summarizer, tmp_path):
    summaries = summarizer.summarize(TEXTS)
    rows = [(text, ["Something else", summary]) for text, summary in zip(TEXTS, summaries, strict=True)]
    data_path = write_pairs(tmp_path / "rows.jsonl", [*rows, ("", ["x"])])
    output_path = tmp_path / "new/report.json"
    report = winsum.evaluate(model_dir, data_path, output=output_path, precision="fp32")
    assert (report["rows"], report["model"]["rouge1"], report["dropped"]) == (40, 100, {"empty text": 1})
    assert report == winsum.evaluate(model_dir, data_path, output=output_path, precision="fp32")
    assert report == json.loads(output_path.read_text())
    for protected_path in (data_path, model_dir / "config.json", model_dir.parent / "report.json"):
        with pytest.raises(InputError, match="choose another"):
            winsum.evaluate(model_dir, data_path, output=protected_path)


@pytest.mark.parametrize("suffix", ["\u0301\u0316" * 250_000, " order 12, Green Tea." * 50_000], ids=["marks", "words"])
def test_megabyte_text_costs_no_more_than_its_prefix(summarizer, suffix):
    text = TEXTS[0] + suffix
    expected = summarizer.generate([text[:16384]])
    start_time = time.process_time()
    assert summarizer.generate([text]) == expected
    assert time.process_time() - start_time < 1


def test_cancellation_stops_between_decoder_steps(summarizer):
    assert summarizer.with_cancellation(lambda: False).generate(TEXTS) == summarizer.generate(TEXTS)
    checks = itertools.count()
    with pytest.raises(CancelledError):
        summarizer.with_cancellation(lambda: next(checks) >= 3).summarize(TEXTS[0], min_length=100)
    assert next(checks) == 4
