import numpy as np
import pytest
import torch

from tests.support.factories import create_tokenizer
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.modeling.explanation import explain_summaries
from winsum.modeling.layers.seq2seq import Seq2SeqModel
from winsum.modeling.serialization.bundle import ModelBundle
from winsum.modeling.settings import ModelSettings, SearchSettings
from winsum.modeling.summarizer import Summarizer
from winsum.modeling.text.cleaning import clean_text
from winsum.modeling.text.token_ids import FORM_COUNT

PAIRS = generate_reviews(100)
TEXTS = [text for text, _ in PAIRS[:3]]


def create_untrained_bundle(word_level=False, gate_bias=0.0, **settings):
    """The model emits byte tokens only by copying. A positive `gate_bias` favours generating over copying."""
    tokenizer = create_tokenizer([f"{text} {title}" for text, title in PAIRS], 450, word_level)
    torch.manual_seed(0)
    model = Seq2SeqModel(ModelSettings(hidden_size=8, embedding_size=8, **settings), len(tokenizer))
    with torch.no_grad():
        model.generator.vocab_bias[[text.startswith("<0x") for text in tokenizer.get_token_texts()]] = -50
        model.generator.bias[-1] = gate_bias
    return ModelBundle(model.eval(), tokenizer, SearchSettings(min_length=4, max_length=6), 200)


@pytest.mark.parametrize(
    ("window", "pointer"),
    [
        ("guided", True),
        *((window, pointer) for window in ("predicted", "notebook", "global") for pointer in (True, False)),
    ],
)
def test_explanation_is_consistent_with_summary(window, pointer):
    bundle = create_untrained_bundle(window=window, pointer=pointer, half_width=2)
    explanations = explain_summaries(bundle, TEXTS, beam_size=2)
    assert [explanation.summary for explanation in explanations] == Summarizer(bundle).summarize(TEXTS, beam_size=2)
    for explanation in explanations:
        assert "".join(word.text for word in explanation.words).split() == explanation.summary.split() != []
        for word in explanation.words:
            attention_sum = sum(word.attention)
            assert len(word.attention) == len(explanation.source_words)
            assert 0 < attention_sum <= 1 if window == "predicted" else attention_sum == pytest.approx(1, abs=1e-4)
            assert sum(word.pointer) == pytest.approx(1, abs=1e-4) if pointer else word.pointer is None
            assert 0 <= word.copy_probability <= pointer
            assert word.window is None if window == "global" else word.center_index in word.window
            if window in ("guided", "predicted"):
                assert set(np.flatnonzero(word.attention)) <= set(word.window)


def test_copy_probability_is_posterior_given_word():
    """With a uniform vocabulary distribution, a gate of 0.5 and one source token, the posterior is 1 / (1 + 1 / V)."""
    bundle = create_untrained_bundle()
    with torch.no_grad():
        for parameter in bundle.model.generator.parameters():
            parameter.zero_()
    assert len(bundle.tokenizer.encode(["it"]).packed_ids) == 1
    (explanation,) = explain_summaries(bundle, ["it"], min_length=1, max_length=1)
    assert explanation.summary.lower() == "it"
    assert explanation.words[0].copy_probability == pytest.approx(1 / (1 + 1 / len(bundle.tokenizer)), abs=1e-5)


def test_copy_probability_is_zero_for_word_absent_from_source():
    bundle = create_untrained_bundle(gate_bias=5.0)
    with torch.no_grad():
        bundle.model.generator.vocab_bias[bundle.tokenizer.encode(["the"]).packed_ids[0] // FORM_COUNT] = 20
    (explanation,) = explain_summaries(bundle, ["it"], min_length=1, max_length=1)
    assert (explanation.summary.lower(), explanation.words[0].copy_probability) == ("the", 0)


@pytest.mark.parametrize("word_level", [False, True])
def test_byte_tokens_merge_into_complete_characters(word_level):
    text = "Don't  PANIC; Édith <b>wrote</b> 你好 and नमस्ते 👩‍🚀"
    (explanation,) = explain_summaries(create_untrained_bundle(word_level, gate_bias=-5.0), [text])
    assert "".join(explanation.source_words).strip() == clean_text(text)
    expected_words = ["Don't", "PANIC", ";", "Édith", "wrote", "你好", "and", "नमस्ते", "👩‍🚀"]
    assert [word.strip() for word in explanation.source_words] == expected_words
    assert "\ufffd" not in explanation.summary + "".join(word.text for word in explanation.words)


def test_blank_and_truncated_texts():
    bundle = create_untrained_bundle()
    bundle.max_source_length = 4  # truncates within the bytes of the first character after the space
    blank, markup, overlong = explain_summaries(bundle, ["", "<br>", "it 你好 " * 50])
    assert (blank.summary, blank.source_words, blank.words, markup.words) == ("", [], [], [])
    assert overlong.truncated and not blank.truncated
    assert overlong.source_words == [" it"]
    assert explain_summaries(bundle, []) == []


def test_explanation_disables_dropout_and_restores_training_mode():
    bundle = create_untrained_bundle(dropout=0.5)
    expected = explain_summaries(bundle, TEXTS)
    bundle.model.train()
    assert explain_summaries(bundle, TEXTS) == expected
    assert bundle.model.training
