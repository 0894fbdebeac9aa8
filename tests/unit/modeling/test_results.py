import math

import pytest

from tests.support.factories import create_tokenizer
from tests.support.paths import FIXTURE_DIRECTORY
from winsum.modeling.results import SearchOutput, build_output, rank_hypotheses
from winsum.modeling.search.beam_search import Hypothesis
from winsum.modeling.serialization.bundle import ModelBundle
from winsum.modeling.serialization.migrations import deserialize_tokenizer
from winsum.modeling.settings import SearchSettings
from winsum.modeling.text.lexicon import Lexicon

FORMAT_3_FILE = FIXTURE_DIRECTORY / "model-3-checkpoint-3/model/tokenizer.model"


@pytest.fixture(scope="module", params=["current", "format 3"])
def tokenizer(request):
    if request.param == "current":
        return create_tokenizer(["green tea"] * 2)
    return deserialize_tokenizer(FORMAT_3_FILE.read_bytes())


def build_result(tokenizer, text, summary=None, truncated=False, **lexicon_fields):
    """Post-processes `summary` as the search's only hypothesis. With None, `text` is quoted."""
    bundle = ModelBundle(None, tokenizer, SearchSettings(), 400, Lexicon(**lexicon_fields))
    source_ids = tokenizer.encode([text]).packed_ids
    hypotheses = [Hypothesis(-1.0, tokenizer.encode([summary]).packed_ids.tolist(), truncated)] if summary else []
    search_output = SearchOutput(rank_hypotheses(bundle, hypotheses, source_ids), 10, 0)
    return build_output(bundle, bundle.search_settings, text, source_ids, False, search_output, False).result


@pytest.mark.parametrize(
    "word", ["می\u200cخواهم", "दर्\u200dया", "１２，５００", "١٢٬٥٠٠", "12 500", "モンテフィオーレ"]
)
@pytest.mark.parametrize("preceding_word_count", range(5))
def test_quotation_splits_no_word(tokenizer, word, preceding_word_count):
    prefix = "é " * preceding_word_count
    quotation = build_result(tokenizer, f"{prefix}{word}", median_summary_words=2).candidates[0].text
    assert quotation and quotation in (prefix.strip(), prefix + word)


def test_quotation_has_lowest_score_and_closed_brackets(tokenizer):
    assert build_result(tokenizer, "чай (очень хороший)", median_summary_words=2).candidates == [
        ("чай (очень хороший)", -math.inf)
    ]


@pytest.mark.parametrize(
    ("summary", "is_flagged"),
    [
        ("モンの花束", True),
        ("ポルタの花束", True),
        ("花束１２円", True),
        ("モンテフィオーレの花束１２，５００円", False),
    ],
)
def test_incomplete_katakana_name_or_number_is_flagged(tokenizer, summary, is_flagged):
    result = build_result(tokenizer, "モンテフィオーレの花束は１２，５００円", summary)
    assert result.candidates[0].text == summary
    assert result.flags == ["name_not_in_text"] * is_flagged


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        ("Der Herd ist rot. Das kostet ca.", "Der Herd ist rot."),
        ('Er sagt "Gut. Sehr', 'Er sagt "Gut."'),
        ("Der Herd (rot", "Der Herd (rot)"),
    ],
)
def test_truncated_summary_is_well_formed(tokenizer, summary, expected):
    result = build_result(tokenizer, f"{summary} 20 Euro", summary, truncated=True, has_sentence_summaries=True)
    assert result.candidates[0].text == expected
