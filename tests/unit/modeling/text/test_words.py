import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.factories import create_tokenizer
from tests.support.paths import FIXTURE_DIRECTORY
from winsum.modeling.serialization.migrations import deserialize_tokenizer
from winsum.modeling.text.cleaning import clean_text
from winsum.modeling.text.words import find_last_word_end, split_words

FORMAT_3_TOKENIZER = deserialize_tokenizer(
    (FIXTURE_DIRECTORY / "model-3-checkpoint-3/model/tokenizer.model").read_bytes()
)
TOKENIZER = create_tokenizer(["もちもちのパン、ขนมปังนุ่ม 12"] * 2)
MIXED_TEXT = st.text("もち団子パンーｶﾞ・、ขนมปังุ่ๆ๑aB1２，.' \u200c\u200dمی·㋐〆々", max_size=30)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("研究生命起源", ["研究", "生命", "起源"]),
        ("ขนมปังอร่อยมาก", ["ขนมปัง", "อร่อย", "มาก"]),
        ("モンテフィオーレの花束", ["モンテフィオーレ", "の", "花束"]),
        ("値段は１２，５００円", ["値段", "は", "１２，５００", "円"]),
        ("١٢٬٥٠٠ ١٢٫٥ ๑๒,๕๐๐ ３．５ １２：３０", ["١٢٬٥٠٠", "١٢٫٥", "๑๒,๕๐๐", "３．５", "１２：３０"]),
        ("می\u200cخواهم दर्\u200dया col·lecció צה״ל", ["می\u200cخواهم", "दर्\u200dया", "col·lecció", "צה״ל"]),
        ("é 1;2 Note:see", ["é", "1", ";", "2", "Note", ":", "see"]),
    ],
)
def test_split_words(text, expected):
    assert split_words(text) == expected


@given(MIXED_TEXT)
def test_mixed_scripts_round_trip(text):
    assert "".join(split_words(text)) == text.replace(" ", "")
    for tokenizer in (TOKENIZER, FORMAT_3_TOKENIZER):
        assert tokenizer.decode(tokenizer.encode([text]).packed_ids) == clean_text(text)


def test_format_3_tokenizer_keeps_its_segmentation():
    words = FORMAT_3_TOKENIZER.detokenize_words(FORMAT_3_TOKENIZER.encode(["花束パン１，５"]).packed_ids)
    assert words == [" 花", "束", "パ", "ン", "１", "，", "５"]
    assert FORMAT_3_TOKENIZER.regroup_words(words) == [" 花", "束", "パン", "１，５"]


def test_saved_tokenizer_keeps_its_segmentation():
    tokenizer = deserialize_tokenizer(TOKENIZER.serialized)
    assert tokenizer.detokenize_words(tokenizer.encode(["花束パン"]).packed_ids) == [" 花束", "パン"]


@pytest.mark.parametrize(
    ("truncated_text", "expected"),
    [
        ("値段１２", "値段"),
        ("値段１２，", "値段"),
        ("値段１２，５００", "値段１２，５００"),
        ("値段モンテ", "値段"),
        ("prix 34", "prix"),
        ("prix 34 500", "prix 34 500"),
    ],
)
def test_partial_last_word_is_removed(truncated_text, expected):
    source = "値段１２，５００円モンテフィオーレ prix 34 500"
    assert truncated_text[: find_last_word_end(truncated_text, source)] == expected
