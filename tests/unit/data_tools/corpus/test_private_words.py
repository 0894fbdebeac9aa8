"""Numbers, addresses and rare words that no summary contains stay out of the tokenizer and the lexicon."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.factories import create_tokenizer
from tests.support.training import write_pairs
from winsum.data_tools.corpus.cache import CorpusBuilder
from winsum.data_tools.settings import DataSettings
from winsum.modeling.serialization.schemas import encode_lexicon
from winsum.modeling.text.private_words import MIN_COMMON_WORD_TEXTS, find_private_words
from winsum.modeling.text.words import extract_pair_words

ORDER_CODES = ["".join(letters) for letters in itertools.product("fghjl", repeat=3)]
PAIRS = [(f"Subject: the teapot of order {code} leaks, so refund it.", "teapot 750 leaks") for code in ORDER_CODES]
# (sentence, number of texts that contain it, substrings that must not be stored)
SECRETS = [
    ("Call 0117-496-0382 today.", 40, ["0117", "496", "0382"]),
    ("Card 4929 8861 5533 9014.", 40, ["4929", "8861", "5533", "9014"]),
    ("Ring ۰۹۱۲۳۴۵ now.", 40, ["۰۹۱", "۳۴۵"]),
    ("My password is xkqvbtrmzwup if needed.", 3, ["xkq", "btrm", "zwup"]),
    ("It was QuixoticWombat again.", 12, ["quix", "wombat"]),
    ("Mail priya.okonkwo@zenmail.example please.", 40, ["priya", "okonkwo", "zenmail"]),
    ("See https://intranet.vorlax.example/payroll there.", 40, ["intranet", "vorlax", "payroll"]),
    ("I live at 14 Wolverton Road, Little Snoring, Norfolk.", 40, ["wolver", "snoring", "norfolk"]),
    ("Send it to 9 upper brackenby lane soon.", 40, ["bracken"]),
    ("Пароль жужелица, улица Вязовая.", 10, ["жуж", "вязов"]),
]


def add_secrets(pairs):
    return [
        (" ".join([text, *(sentence for sentence, count, _ in SECRETS if index < count)]), summary)
        for index, (text, summary) in enumerate(pairs)
    ]


@pytest.mark.parametrize("case", ["subword", "word", "unlabelled", "fine-tuning"])
def test_secrets_are_not_stored_but_can_be_encoded(tmp_path, case):
    pairs = add_secrets(PAIRS)
    parent_tokenizer = None
    if case == "unlabelled":
        pairs = PAIRS + [(text, None) for text, _ in pairs[:40]]
    elif case == "fine-tuning":
        parent_tokenizer = create_tokenizer(["the teapot"] * 2)
    data_settings = DataSettings(
        data=str(write_pairs(tmp_path / "a.jsonl", pairs)), vocabulary="word" if case == "word" else "subword"
    )
    corpus = CorpusBuilder(data_settings, parent_tokenizer).prepare_for_new_run()
    stored_bytes = (corpus.tokenizer.serialized + encode_lexicon(corpus.lexicon)).lower()
    assert [secret for *_, secrets in SECRETS for secret in secrets if secret.encode() in stored_bytes] == []
    assert {"subject", "refund", "leaks", "750"} <= set(corpus.tokenizer.get_token_texts())
    assert "refund" in corpus.lexicon.words
    for sentence, *_ in SECRETS:
        assert corpus.tokenizer.decode(corpus.tokenizer.encode([sentence]).packed_ids) == sentence


@settings(derandomize=True, max_examples=50)
@given(st.from_regex(r"z[a-z0-9]{2,12}", fullmatch=True), st.integers(1, 40), st.booleans())
def test_word_is_private_unless_common_or_in_a_summary(word, text_count, is_in_summary):
    pairs = [(f"{text} Use {word} then.", summary) for text, summary in PAIRS[:text_count]]
    pairs.append(("Another text.", word.upper() if is_in_summary else "Another summary"))
    is_common = word.isalpha() and text_count >= MIN_COMMON_WORD_TEXTS
    private_words = find_private_words([text for text, _ in pairs], extract_pair_words(pairs))
    assert (word in private_words) == (not is_common and not is_in_summary)
