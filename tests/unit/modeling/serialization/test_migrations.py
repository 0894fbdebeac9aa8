"""Models saved by earlier releases still load. Never modify a fixture directory; add one for each new version."""

import json
import pickle

import pytest

import winsum
from tests.support.paths import FIXTURE_DIRECTORY
from winsum.modeling.batch import Batch
from winsum.modeling.layers.loss import TrainingLoss
from winsum.modeling.serialization.migrations import Format1Tokenizer, deserialize_tokenizer
from winsum.modeling.serialization.weights import load_bundle, save_bundle

FORMAT_1_DIRECTORY, *NEWER_FORMAT_DIRECTORIES = sorted(FIXTURE_DIRECTORY.glob("model-*"))


@pytest.mark.parametrize("directory", NEWER_FORMAT_DIRECTORIES, ids=lambda directory: directory.name)
def test_model_reproduces_recorded_summaries(directory):
    expected = json.loads((directory / "expected.json").read_text())
    results = winsum.Summarizer.from_pretrained(directory / "model", "cpu", "fp32").generate(expected["texts"])
    assert [result.candidates[0].text for result in results] == expected["summaries"]
    assert [result.candidates[0].score for result in results] == pytest.approx(expected["scores"], abs=1e-4)
    assert [result.confidence for result in results] == pytest.approx(expected["confidences"], abs=1e-4)


def test_format_1_model_reproduces_tokenization_and_loss(tmp_path):
    """Decoding has changed since release 0.1.0, so this compares that release's teacher-forced loss instead."""
    texts = [
        "We bought the Green tea (88156):\nit is DELICIOUS, iPhone 中文.",
        "Fix <Header /> and List<Article><br />now",
    ]
    model_directory = FORMAT_1_DIRECTORY / "model"
    save_bundle(load_bundle(model_directory), tmp_path)
    for bundle in map(load_bundle, (model_directory, tmp_path)):
        sources = bundle.tokenizer.encode(texts)
        targets = bundle.tokenizer.encode(["Delicious green tea", "Stale, never again"])
        assert sources.lengths.tolist() == [45, 11]
        _, nll = TrainingLoss()(bundle.model, Batch.from_rows(sources.get_rows(), targets.get_rows()))
        assert nll.item() == pytest.approx(84.4876, abs=1e-3)
    (result,) = winsum.Summarizer.from_pretrained(model_directory).generate(texts[:1])
    assert result.candidates[0].text
    assert result.confidence is None


def test_pickle_preserves_tokenizer_format():
    tokenizer = deserialize_tokenizer((FORMAT_1_DIRECTORY / "model" / "tokenizer.model").read_bytes())
    assert type(pickle.loads(pickle.dumps(tokenizer))) is Format1Tokenizer
