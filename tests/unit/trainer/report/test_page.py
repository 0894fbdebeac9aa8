import dataclasses
import html
import types

import jinja2
import pytest

from tests.support.report_pages import REPORT, SCORES, ParsedPage
from winsum.modeling.explanation import Explanation, WordExplanation, explain_summaries
from winsum.modeling.serialization.weights import load_bundle
from winsum.trainer.report import charts
from winsum.trainer.report.page import render_heat_maps, write_page
from winsum.trainer.tracking.history import append_metrics, read_history

SCRIPT = """<script>alert("x")</script>"""


@pytest.fixture
def render_page(tmp_path):
    def write_and_parse(*arguments, **keywords):
        write_page(tmp_path / "page.html", *arguments, **keywords)
        return ParsedPage((tmp_path / "page.html").read_text(encoding="utf-8"))

    return write_and_parse


def create_explanation(text, summary):
    return Explanation(text, summary, [text], [WordExplanation(summary, [1.0], [1.0], 0.0, 0, [0], 0.9)], False)


@pytest.mark.parametrize("markup", [SCRIPT, """"'><script>x</script>""", "</svg><script>{{ 7 * 7 }}"])
def test_markup_in_text_summary_and_reference_is_escaped(render_page, markup):
    text, summary, reference = (f"{role}{markup}" for role in ("text", "summary", "reference"))
    explanation = create_explanation(text, summary)
    report = {
        "rows": 1,
        "data": {"dropped": {markup: 1}},
        "model": SCORES,
        "references": SCORES,
        "openings": [{"opening": markup, "share": 1.0, "references": 1.0}],
        "confidence": {"error": 0.1, "kept": []},
        "least_confident": [dict.fromkeys(["text", "summary", "reference"], markup) | {"confidence": 0.5, "flags": []}],
    }
    page = render_page([explanation], [reference], report)
    assert page.tags.count("script") == render_page([]).tags.count("script")
    assert all(expected in page.text for expected in (text, summary, reference))
    heat_maps = ParsedPage(render_heat_maps([explanation]))
    assert "script" not in heat_maps.tags and text in heat_maps.text and summary in heat_maps.text


def test_markup_tokenized_by_trained_model_is_escaped(render_page, model_dir):
    explanations = explain_summaries(load_bundle(model_dir), [f"Lovely {html.escape(SCRIPT)} tea", "", "\ud800"])
    page = render_page(explanations, ["a", "b", "\ud800"])
    assert page.tags.count("script") == 1 and SCRIPT in page.text and "The text is blank" in page.text


@pytest.mark.parametrize("attribute", [field.name for field in dataclasses.fields(WordExplanation)])
def test_missing_attribute_raises_in_template(render_page, attribute):
    explanation = create_explanation("text", "summary")
    word = types.SimpleNamespace(**dataclasses.asdict(explanation.words[0]))
    delattr(word, attribute)
    with pytest.raises(jinja2.UndefinedError):
        render_page([dataclasses.replace(explanation, words=[word])])


def test_page_shows_scores_and_baselines_without_external_resources(render_page, tmp_path):
    page = render_page([], report=REPORT)
    for expected in ("41.2", "39.0–43.5", "11.9", "5.9", "50%", "1,200", "blank text 3"):
        assert expected in page.text
    assert "synthetic" not in page.text
    assert all(value.startswith("data:") for name, value in page.attributes if name in ("src", "href"))
    assert not any(pattern in (tmp_path / "page.html").read_text() for pattern in ("://", "url(", "@import"))


def test_page_shows_synthetic_data_notice(render_page):
    assert "trained on synthetic data" in render_page([], report=REPORT | {"data": {"synthetic": True}}).text


@pytest.mark.parametrize("losses", [[2.5], [0.0, 0.0], [-3.0, float("nan"), 1e30], [1e-9] * 5000])
def test_curve_points_are_within_plot_area(render_page, tmp_path, losses):
    metrics_file = tmp_path / "metrics.jsonl"
    for step, loss in enumerate(losses, 1):
        append_metrics(metrics_file, step, {"train/loss": loss})
    (chart,) = charts.build_learning_curves(read_history(metrics_file))
    points = chart.lines[0].points
    assert 1 <= len(points) <= charts.MAX_POINT_COUNT
    assert all(charts.LEFT <= x <= charts.RIGHT and charts.TOP <= y <= charts.BOTTOM for x, y in points)
    assert "polyline" in render_page([], metrics_file=metrics_file).tags
