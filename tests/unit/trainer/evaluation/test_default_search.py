import pytest

from tests.support.factories import create_tokenizer
from winsum.modeling.search.constraint_tables import ConstraintTables
from winsum.modeling.text.lexicon import Lexicon
from winsum.trainer.evaluation.default_search import select_no_repeat


@pytest.mark.parametrize(
    ("summary", "text", "percent", "expected"),
    [
        ("もちもちの団子", "団子", 100, 2),
        ("green tea is better than green tea bags", "tea", 4, 2),
        ("green tea is better than green tea bags", "tea", 14, 3),
        ("green tea bags are better than green tea bags", "tea", 14, 4),
        ("ขนมปังอร่อยและขนมปังอร่อย", "ขนมปัง", 14, 3),
        ("room 12 and also room 12", "tea", 100, 2),
        ("very very good", "tea", 14, 0),
        ("very very good", "a very very good tea", 14, 2),
    ],
)
def test_no_repeat_allows_what_training_summaries_commonly_do(summary, text, percent, expected):
    summaries = [summary] * percent + ["good tea"] * (100 - percent)
    tokenizer = create_tokenizer([text, *summaries])
    tables = ConstraintTables.from_tokenizer(tokenizer, Lexicon())
    sources = tokenizer.encode([text] * 100).get_rows()
    assert select_no_repeat(tables, sources, tokenizer.encode(summaries).get_rows(), 2) == expected
