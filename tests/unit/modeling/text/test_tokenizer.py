import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.factories import create_tokenizer
from tests.support.strategies import ANY_TEXT
from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.errors import InputError
from winsum.modeling.text.casing import CASE_COUNT, LOWER, TITLE, UPPER
from winsum.modeling.text.cleaning import clean_text
from winsum.modeling.text.token_ids import FIRST_TEXT_TOKEN_ID, FORM_COUNT
from winsum.modeling.text.tokenizer_training import extend_tokenizer
from winsum.modeling.text.words import WORD_PATTERN, extract_unique_words

TEXTS = [text for text, _ in generate_reviews(300)]
BPE_TOKENIZER = create_tokenizer(TEXTS, 8000)
WORD_TOKENIZER = create_tokenizer(TEXTS, 8000, word_level=True)


@pytest.mark.parametrize("tokenizer", [BPE_TOKENIZER, WORD_TOKENIZER], ids=["subword", "word"])
@given(st.lists(ANY_TEXT, max_size=4))
@example(["iPhone, DVDs, McDonald's, DON'T, A B", "ΟΔΟΣ İstanbul STRAßE", "", "مرحبا 😀 नमस्ते 中文 นำ 🇺🇸🇺🇸"])
def test_any_text_round_trips_without_unknown_tokens(tokenizer, texts):
    encoded = tokenizer.encode(texts)
    assert [tokenizer.decode(row) for row in encoded.get_rows()] == [clean_text(text) for text in texts]
    assert (encoded.packed_ids // FORM_COUNT >= FIRST_TEXT_TOKEN_ID).all()


@pytest.mark.parametrize("tokenizer", [BPE_TOKENIZER, WORD_TOKENIZER], ids=["subword", "word"])
def test_token_id_is_case_insensitive(tokenizer):
    packed_ids = tokenizer.encode(["coffee Coffee COFFEE"]).packed_ids
    assert [tokenizer.get_token_texts()[packed_id // FORM_COUNT] for packed_id in packed_ids] == ["coffee"] * 3
    assert (packed_ids % CASE_COUNT).tolist() == [LOWER, TITLE, UPPER]


@given(st.lists(st.sampled_from(TEXTS) | ANY_TEXT, max_size=4), st.integers(1, 30))
def test_max_length_truncates_at_word_boundary(texts, max_length):
    full_rows = BPE_TOKENIZER.encode(texts).get_rows()
    truncated_rows = BPE_TOKENIZER.encode(texts, max_length).get_rows()
    for row, truncated_row in zip(full_rows, truncated_rows, strict=True):
        boundaries = [
            end
            for end in range(1, max_length + 1)
            if end == len(row) or (end < len(row) and BPE_TOKENIZER.is_word_start[row[end] // FORM_COUNT])
        ]
        assert truncated_row.tolist() == row[: max(boundaries, default=max_length)].tolist()


@given(
    st.sampled_from(["88156", "coffee", "McDonald", "AB-12", "3.50", "read_file"]),
    *[st.sampled_from(["", " ", "(", ":", '"', "!", "\n", "中"])] * 2,
)
def test_word_token_ids_are_context_free(word, prefix, suffix):
    context = f"a {prefix}{word}{suffix} b"
    word_ids, context_ids = (
        " ".join(map(str, BPE_TOKENIZER.encode([text]).packed_ids // FORM_COUNT)) for text in (word, context)
    )
    assert f" {word_ids} " in context_ids
    assert word in WORD_PATTERN.findall(context)


@pytest.mark.parametrize(
    ("words", "expected"),
    [([" the", "seable"], " the seable"), ([" 3", ".", "50"], " 3. 50"), ([" (", "a", ")"], " (a)")],
)
def test_join_words_preserves_word_boundaries(words, expected):
    assert BPE_TOKENIZER.join_words(words) == expected


@pytest.mark.parametrize("word_level", [False, True])
def test_vocabulary_excludes_single_row_words(word_level):
    texts = [*TEXTS, "hunter2pass " * 500, "marzipan", "Marzipan!"]
    tokens = create_tokenizer(texts, 8000, word_level).get_token_texts()
    assert "marzipan" in tokens
    assert not any(token.startswith("hunt") or token.endswith("pass") for token in tokens)


def test_extend_tokenizer_adds_new_script_and_preserves_token_ids():
    russian_texts = ["Очень хороший чай", "хороший кофе, очень"]
    extended = extend_tokenizer(BPE_TOKENIZER, map(extract_unique_words, russian_texts), 100)
    assert extended.encode(TEXTS).packed_ids.tolist() == BPE_TOKENIZER.encode(TEXTS).packed_ids.tolist()
    assert len(extended.encode(["Очень хороший"]).packed_ids) == 2
    assert extend_tokenizer(BPE_TOKENIZER, map(extract_unique_words, TEXTS), 100) is BPE_TOKENIZER


def test_decode_ignores_case_of_continuation_bytes():
    assert BPE_TOKENIZER.decode(BPE_TOKENIZER.encode(["š"]).packed_ids + TITLE) == "Š"


def test_small_corpus_reduces_vocab_size():
    assert len(create_tokenizer(["ab"], 8000)) < 300


def test_vocab_size_below_alphabet_size_is_rejected():
    with pytest.raises(InputError, match="--vocab-size 300 is too small"):
        create_tokenizer(["".join(map(chr, range(0x4E00, 0x5000)))] * 2, 300)
