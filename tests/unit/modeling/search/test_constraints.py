"""Decoding constraints, tested with a decoder that is patched to prefer a specified target summary."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.factories import create_random_model, create_tokenizer
from winsum import Summarizer
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.modeling.layers.step_decoder import StepDecoder
from winsum.modeling.serialization.bundle import ModelBundle
from winsum.modeling.settings import SearchSettings
from winsum.modeling.text.casing import CASE_COUNT
from winsum.modeling.text.lexicon import Lexicon
from winsum.modeling.text.token_ids import END_ID, FORM_COUNT, NO_SPACE_OFFSET
from winsum.modeling.text.words import WORD_PATTERN, extract_pair_words


def build_lexicon(pairs):
    return Lexicon.from_pairs(pairs, extract_pair_words(pairs))


PAIRS = generate_reviews(200) + [("The best of the marsh is in the end: to rot, Mr. Honey, keen", "Tea and coffee")] * 3
TOKENIZER = create_tokenizer([f"{text} {title}" for text, title in PAIRS], 700)
WORDS = build_lexicon(PAIRS).words
LEXICON = Lexicon(words=["the", "of", "in", "to", "us", *WORDS])


def create_summarizer(lexicon=LEXICON, seed=0):
    model = create_random_model(torch.float32, len(TOKENIZER), seed).eval()
    return Summarizer(ModelBundle(model, TOKENIZER, SearchSettings(max_length=60), 200, lexicon))


@pytest.fixture
def decode_target(monkeypatch):
    """A function that summarizes `text` while each step ranks the next token of `target` first and END_ID second."""

    def generate_result(target, text, lexicon=LEXICON, **overrides):
        target_ids = iter(TOKENIZER.encode([target]).packed_ids.tolist())
        run_original_step = StepDecoder.__call__
        summarizer = create_summarizer(lexicon)

        def run_patched_step(self, attention, state, previous_ids):
            state, probabilities, _ = run_original_step(self, attention, state, previous_ids)
            token_id, surface_form = divmod(next(target_ids, END_ID * FORM_COUNT), FORM_COUNT)
            probabilities = probabilities * 1e-6
            probabilities[:, END_ID] = 0.1
            probabilities[:, token_id] = 0.9
            case_logits = [100.0 * (case == surface_form % CASE_COUNT) for case in range(CASE_COUNT)]
            no_space_logit = 100.0 if surface_form >= NO_SPACE_OFFSET else -100.0
            return state, probabilities, torch.tensor([*case_logits, no_space_logit]).expand(len(previous_ids), -1)

        with monkeypatch.context() as patch:
            patch.setattr(StepDecoder, "__call__", run_patched_step)
            return summarizer.generate([text], **overrides)[0]

    return generate_result


@pytest.mark.parametrize("no_repeat", [1, 2, 3])
@pytest.mark.parametrize(
    "summary",
    [
        "Order 55555",
        "Order 89696: 89696",
        "In 2022",
        "Хороший кофе",
        "Zorba and Zorbo",
        "in India",
        "from 4711 to 4711",
        "Tea 3.50\n- coffee",
        "ふわふわの団子",
        "研究生命和研究生",
    ],
)
def test_repetition_blocking_preserves_words_and_numbers(decode_target, summary, no_repeat):
    assert decode_target(summary, f"It is {summary} , 55540 896", no_repeat=no_repeat).candidates[0].text == summary


@pytest.mark.parametrize(
    ("target", "no_repeat", "expected"),
    [
        ("coffee and coffee", 3, "coffee and"),
        ("Kim and Kim", 3, "Kim and"),
        ("Kim, KIM", 3, "Kim,"),
        ("coffee and coffee", 0, "coffee and coffee"),
        ("the best of the marsh", 3, "the best of the marsh"),
        ("the best of the marsh", 1, "the best of"),
        ("I like Zorba. Zorba is here", 3, "I like Zorba. Zorba is here"),
        ("green tea is delicious and fresh green tea", 2, "green tea is delicious and fresh green"),
        ("Tea. . . .", 2, "Tea."),
        ("Bora Bora", 2, "Bora Bora"),
    ],
)
def test_repetition_is_blocked_except_for_exempt_words(decode_target, target, no_repeat, expected):
    result = decode_target(target, "Kim and I met Zorba here on Bora Bora and like it", no_repeat=no_repeat)
    assert result.candidates[0].text == expected


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("Mcdonald's Iphone", "McDonald's iPhone"),
        ("the usb of zorba", "the USB of Zorba"),
        ("Ab-12 coFFee", "AB-12 coffee"),
        ("Delicious Coffee", "Delicious Coffee"),
        ("M &Ms and C ++, -- force", "M&Ms and C++, --force"),
        ("setup. py in the us", "setup.py in the US"),
        ('"Best"of all', '"Best" of all'),
        ("the best honey", "the best Honey"),
    ],
)
def test_source_casing_and_spacing_are_restored(target, expected):
    text = (
        '"Best" of all:'
        " DELICIOUS coffee at McDonald's, my iPhone (AB-12), a USB."
        " Zorba and Honey agree: M&Ms, C++, --force, setup.py, the US"
    )
    target_words = TOKENIZER.detokenize_words(TOKENIZER.encode([target]).packed_ids)
    words, has_unsupported_name = LEXICON.restore_source_casing(target_words, text)
    assert TOKENIZER.join_words(words).strip() == expected
    assert not has_unsupported_name


def test_uppercase_summaries_keep_case_and_unsupported_name_is_flagged():
    pairs = [(f"Then Zorba sold lot {number}.", "ZORBA SELLS 5") for number in range(10, 20)]
    lexicon = build_lexicon(pairs)
    assert lexicon.names == ["5"] and not lexicon.preserves_case
    assert lexicon.restore_source_casing([" ZORBA", " 5"], pairs[0][0]) == ([" ZORBA", " 5"], True)


def test_name_repetition_is_blocked_across_line_breaks_and_honorifics(decode_target):
    text = "Tom: Hi Kim\nKim: Mr. Honey is here"
    assert decode_target("Kim and Kim", text).candidates[0].text == "Kim and"
    assert decode_target("Mr. Kim and Mr. Kim", text, no_repeat=3).candidates[0].text == "Mr. Kim and Mr."


def test_speaker_names_are_excluded_from_lexicon():
    lexicon = build_lexicon([*PAIRS, *[(f"Kim: late {day}\nBo: fine", "They say Kim is late") for day in "abc"]])
    assert "late" in lexicon.words and "kim" not in lexicon.words and lexicon.names == []


@pytest.mark.parametrize(("number", "text"), [("5", "only 3.5 stars"), ("1", "1,000 cups"), ("12", "AB-12")])
def test_substring_of_source_number_is_flagged_as_unsupported(number, text):
    assert LEXICON.restore_source_casing([f" {number}"], text)[1]
    assert not LEXICON.restore_source_casing([f" {number}"], f"{text} ({number})")[1]


def test_copy_does_not_end_at_infrequent_prefix_word(decode_target):
    lexicon = Lexicon(words=[*["the"] * 1000, *LEXICON.words])  # ranks all other words as infrequent
    assert decode_target("the marsh", "The marshmallows are here.", lexicon).candidates[0].text == "the marshmallows"
    assert decode_target("the marsh", "The coffee is here.", lexicon).candidates[0].text == "the marsh"


def test_katakana_name_is_copied_whole(decode_target):
    lexicon = build_lexicon([(f"サクラヤで花束 {index}", "サクラヤの花束") for index in range(3)])
    assert (
        decode_target("サクラヤ", "サクラヤマトで花束", replace(lexicon, max_unknown_fraction=1)).candidates[0].text
        == "サクラヤマト"
    )


def test_low_scoring_finished_hypotheses_do_not_stop_search(decode_target):
    summary = "We bought the green tea for my sister and it is delicious"
    assert decode_target(summary, f"{summary}.", beam_size=2).candidates[0].text == summary


def test_copied_newline_is_replaced_in_single_line_summaries(decode_target):
    result = decode_target("green\ntea", "We bought the green\ntea for my sister.", build_lexicon(PAIRS))
    assert result.candidates[0].text == "green tea"


def test_max_length_truncates_at_word_or_sentence_boundary(decode_target):
    text = "The best marshmallows that Mr. Honey has ever toasted."
    assert "marsh" in WORDS
    result = decode_target(
        "the best marshmallows", text, max_length=len(TOKENIZER.encode(["the best marsh"]).packed_ids)
    )
    assert (result.candidates[0].text, result.flags) == ("the best", ["summary_cut"])
    sentence_lexicon = Lexicon(words=LEXICON.words, has_sentence_summaries=True)
    result = decode_target("It is tea. Mr. Honey is in the marsh.", text, sentence_lexicon, max_length=9)
    assert result.candidates[0].text == "It is tea."


def test_unsatisfiable_constraints_still_produce_summary():
    summary = create_summarizer().summarize("We bought the green tea.", min_length=3000, no_repeat=1)
    assert summary and not re.search(r"(\W ?){12}", summary)


@settings(max_examples=25)
@given(
    st.lists(
        st.sampled_from([*WORDS[:20], "rotten", "Zorba", "91644", "91650", "чай", "中文", "(", "3.50", "👍"]),
        min_size=1,
        max_size=9,
    ),
    st.integers(0, 99),
    st.integers(1, 3),
    st.integers(1, 14),
)
def test_random_model_generates_only_source_or_lexicon_words(words, seed, beam_size, max_length):
    text = " ".join(words)
    (result,) = create_summarizer(seed=seed).generate(
        [text], n_best=beam_size, max_length=max_length, guidance=seed % 2
    )
    for candidate in result.candidates:
        assert set(WORD_PATTERN.findall(candidate.text.lower())) <= {*WORDS, *WORD_PATTERN.findall(text.lower())}
