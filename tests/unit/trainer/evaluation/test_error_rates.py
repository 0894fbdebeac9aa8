from winsum.modeling.text.lexicon import Lexicon
from winsum.trainer.evaluation.error_rates import compute_error_rates


def test_error_rates_count_each_error_type():
    summaries = ["Anna and Anna fly", "Tea for 12", "rottting tea", "Tea for 12"]
    rates = compute_error_rates(summaries, ["Anna can fly", "tea, 12", "tea", "tea 13"], Lexicon(words=["and", "for"]))
    assert rates == {"repeats": 0.25, "commonest_opening": 0.5, "invented_numbers": 0.25, "invented_words": 0.5}
