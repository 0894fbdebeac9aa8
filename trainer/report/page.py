"""Renders the report as one self-contained HTML page. The templates escape every value."""

import functools
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from winsum.atomic import write_atomically
from winsum.modeling.explanation import Explanation
from winsum.trainer.report import charts
from winsum.trainer.report.text import ERROR_RATE_LABELS, SCORE_LABELS, build_teacher_table
from winsum.trainer.tracking.history import read_history

MIN_VISIBLE_WEIGHT = 0.01  # smaller weights are invisible, and a long text has thousands of them


def write_page(
    path: Path,
    explanations: Sequence[Explanation],
    references: Sequence[str] | None = None,
    report: dict[str, Any] | None = None,
    metrics_file: Path | None = None,
) -> None:
    """`report` is the content of `report.json`. The page omits the sections of arguments that are None."""
    html = _load_template("page.html").render(
        samples=list(itertools.zip_longest(explanations, references or [])),
        report=report or {},
        curves=charts.build_learning_curves(read_history(metrics_file)) if metrics_file else [],
        plot_area=charts,
        score_labels=SCORE_LABELS,
        error_rate_labels=ERROR_RATE_LABELS,
        build_teacher_table=build_teacher_table,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, html.encode(errors="replace"))


def render_heat_maps(explanations: Sequence[Explanation]) -> str:
    """Returns an HTML page with one attention matrix [summary words, source words] per explanation."""
    return _load_template("heat_maps.html").render(explanations=explanations)


@functools.cache
def _load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,  # a renamed attribute raises instead of rendering as an empty string
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        select_visible_weights=_select_visible_weights,
        group_consecutive_indices=_group_consecutive_indices,
        format_number=_format_number,
        format_duration=_format_duration,
    )
    return environment.get_template(name)


def _select_visible_weights(weights: Sequence[float] | None) -> list[tuple[int, float]]:
    """Returns (index, rounded weight) for each weight of at least `MIN_VISIBLE_WEIGHT`."""
    return [(index, round(weight, 2)) for index, weight in enumerate(weights or []) if weight >= MIN_VISIBLE_WEIGHT]


def _group_consecutive_indices(indices: Sequence[int] | None) -> list[tuple[int, int]]:
    """Run-length encodes sorted `indices` as (start, length) ranges."""
    ranges: list[tuple[int, int]] = []
    for index in indices or []:
        start, length = ranges.pop() if ranges and sum(ranges[-1]) == index else (index, 0)
        ranges.append((start, length + 1))
    return ranges


def _format_number(value: float | None, format_spec: str = ",.0f") -> str:
    """Formats None and NaN as a dash. An undefined template value raises on the comparison."""
    return format(value, format_spec) if value == value and isinstance(value, int | float) else "–"


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
