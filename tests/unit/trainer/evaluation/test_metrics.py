import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.trainer.evaluation.metrics import (
    ROUGE_TYPES,
    compute_rouge,
    compute_scores,
    run_paired_test,
    take_first_words,
)

ENGLISH_WORDS = ["Running", "runs", "dog's", "the", "2-in-1", "GREAT!!", "a_b", "flies"]
ENGLISH_TEXTS = st.lists(st.sampled_from(ENGLISH_WORDS)).map(" ".join)


@given(ENGLISH_TEXTS, ENGLISH_TEXTS)
def test_english_rouge_matches_rouge_score_package(prediction, reference):
    scores = RougeScorer(list(ROUGE_TYPES), use_stemmer=True).score(reference, prediction)
    expected = [100 * scores[rouge_type].fmeasure for rouge_type in ROUGE_TYPES]
    assert compute_rouge([prediction], [[reference]])[0].tolist() == expected


@pytest.mark.parametrize(
    ("prediction", "reference", "expected_rouge1"),
    [
        ("深度学习", "机器学习", 50),
        ("Хороший чай", "плохой чай!", 50),
        ("अच्छी चाय", "बुरी चाय", 50),
        ("café", "cafè", 0),
        ("GPS定位", "gps导航", 100 / 3),
    ],
)
def test_rouge_supports_non_ascii_scripts(prediction, reference, expected_rouge1):
    assert compute_rouge([prediction], [[reference]])[0, 0] == pytest.approx(expected_rouge1)


@pytest.mark.parametrize("text", ["one two three four five", "基于深度学习的摘要", "это очень хороший зелёный чай"])
def test_scores_use_best_matching_reference(text):
    scores = compute_scores([text, text], [["other", text], [text]])
    assert (scores["rouge2"], scores["bleu"], scores["distinct"]) == pytest.approx((100, 100, 0.5))


def test_bootstrap_interval_is_deterministic_and_contains_mean():
    predictions = [title for _, title in generate_reviews(200, 1)]
    references = [[title] for _, title in generate_reviews(200, 2)]
    scores = compute_scores(predictions, references)
    lower, upper = scores["intervals"]["rouge1"]
    standard_error = compute_rouge(predictions, references)[:, 0].std() / 200**0.5
    assert lower < scores["rouge1"] < upper
    assert upper - lower == pytest.approx(2 * 1.96 * standard_error, rel=0.15)
    assert scores == compute_scores(predictions, references)


def test_take_first_words_keeps_inner_punctuation():
    assert take_first_words("Well, this is it.", 2) == "Well, this"
    assert take_first_words("深度学习，摘要", 5) == "深度学习，摘"


def test_rouge_lsum_ignores_sentence_order():
    scores = compute_rouge(["He left. She came."], [["She came.\nHe left."]], ["rougeL", "rougeLsum"])
    assert scores.tolist() == [[50, 100]]


def test_paired_test_detects_small_difference_but_not_noise():
    rng = np.random.default_rng(0)
    scores = rng.uniform(0, 100, (200, 4))
    noise = rng.normal(0, 2, (200, 4))
    noisy_scores = scores + noise - noise.mean(0)
    shifted = run_paired_test(scores, noisy_scores + 1)["rouge1"]
    assert shifted["p"] < 0.01 and shifted["interval"][0] > 0 and shifted["lead"] == pytest.approx(1)
    assert run_paired_test(scores, noisy_scores)["rouge1"]["p"] > 0.9
    assert run_paired_test(scores, scores)["rouge2"]["p"] == 1


@pytest.mark.parametrize(
    ("prediction", "reference", "expected_rouge1"),
    [
        ("ILIK ÇAY İYİ DEĞİL", "ılık çay iyi değil", 100),
        ("Irmak ve Instagram", "ırmak ve instagram", 100),
        ("kır", "kir", 0),
        ("GROSSE STRASSE", "große Straße", 100),
        ("ΟΔΟΣ", "οδος", 100),
        ("cafe\u0301", "café", 100),
        ("می\u200cخواهم", "میخواهم", 100),
        ("می\u200cخواهم", "می\u200cروم", 0),
        ("كتاب علي ١٢", "کتاب علی ۱۲", 100),
    ],
)
def test_rouge_ignores_case_and_spelling_variants(prediction, reference, expected_rouge1):
    assert compute_rouge([prediction], [[reference]])[0, 0] == pytest.approx(expected_rouge1)


@pytest.mark.parametrize("terminator", "।॥۔؟።։。.")
def test_rouge_lsum_splits_at_any_sentence_terminator(terminator):
    first, second = f"सेवा बहुत धीमी रही{terminator}", f"खाना अच्छा था{terminator}"
    assert compute_rouge([f"{first} {second}"], [[f"{second} {first}"]], ["rougeLsum"])[0, 0] == 100
