from winsum.data_tools.corpus.synthetic import generate_reviews
from winsum.trainer.evaluation.scoring import evaluate_systems
from winsum.trainer.report.text import build_warnings

ROWS = [(text, [title]) for text, title in generate_reviews(100)]
TITLES = [title for _, (title,) in ROWS]


def get_warnings(summaries):
    report, _ = evaluate_systems({"model": summaries}, ROWS)
    return build_warnings(report)


def test_common_prefix_triggers_collapse_warning_without_quoting_it():
    warnings = " ".join(get_warnings([f"What are the treatments for {title}" for title in TITLES]))
    assert "collapsed" in warnings
    assert "100.0% of the summaries start with an overused phrase" in warnings
    assert "treatments" not in warnings


def test_score_at_or_below_baseline_triggers_warning():
    assert "ROUGE-1 is 0.0, which does not exceed" in " ".join(get_warnings(["zzz"] * len(ROWS)))


def test_references_trigger_no_warning():
    assert get_warnings(TITLES) == []
