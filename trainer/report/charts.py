"""Converts the rows of `metrics.jsonl` to learning curves in SVG coordinates."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from winsum.trainer.stage_id import StageId

# The edges of the plot area, in SVG user units.
LEFT = 44
RIGHT = 322
TOP = 10
BOTTOM = 150
MAX_POINT_COUNT = 280

Point = tuple[float, float]
Tick = tuple[float, str]  # coordinate and label


class Line(NamedTuple):
    label: str
    color_index: int
    points: list[Point]


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def build_learning_curves(rows: Sequence[dict[str, Any]]) -> list[Chart]:
    """Returns the charts that have data in `rows`. The stages' losses are not comparable, so each has its own chart."""

    def extract_series(key: str, stage: StageId | None = None) -> list[Point]:
        return [
            (row["step"], row[key])
            for row in rows
            if isinstance(row.get(key), int | float)
            and math.isfinite(row[key])
            and stage in (None, row.get("train/stage", StageId.MAIN))
        ]

    series_by_title = {
        "Denoising loss per token": {"training": extract_series("train/loss", StageId.DENOISE)},
        "Loss per token": {
            "training": extract_series("train/loss", StageId.MAIN),
            "validation": extract_series("validation/loss"),
        },
        "Mean sample reward (sequence-level tuning)": {"": extract_series("train/reward")},
        "Validation ROUGE": {f"ROUGE-{suffix}": extract_series(f"validation/rouge{suffix}") for suffix in "12L"},
        "Fraction of summaries with a repeated word": {
            "validation": extract_series("validation/repeats"),
            "references": extract_series("references/repeats"),
        },
        "Attention window center / source length": {
            "mean": extract_series("validation/window_mean"),
            "standard deviation (0: constant)": extract_series("validation/window_spread"),
        },
        "Learning rate": {"": extract_series("train/learning_rate")},
        "Gradient norm": {"": extract_series("train/gradient_norm")},
        "Examples per second": {"": extract_series("train/examples_per_second")},
    }
    return [_build_chart(title, series) for title, series in series_by_title.items() if any(series.values())]


def _build_chart(title: str, series: dict[str, list[Point]]) -> Chart:
    downsampled = {label: _downsample_points(points) for label, points in series.items()}
    steps, values = zip(*(point for points in downsampled.values() for point in points), strict=True)
    step_ticks = _compute_ticks(min(steps), max(steps), min_spacing=1)
    value_ticks = _compute_ticks(min(0, *values), max(0, *values), min_spacing=1e-12)

    def scale_step(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (step - step_ticks[0]) / (step_ticks[-1] - step_ticks[0]), 1)

    def scale_value(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - value_ticks[0]) / (value_ticks[-1] - value_ticks[0]), 1)

    lines = [
        Line(label, color_index, [(scale_step(step), scale_value(value)) for step, value in points])
        for color_index, (label, points) in enumerate(downsampled.items())
        if points
    ]
    x_ticks = [(scale_step(tick), _format_tick(tick)) for tick in step_ticks]
    y_ticks = [(scale_value(tick), _format_tick(tick)) for tick in value_ticks]
    return Chart(title, lines, x_ticks, y_ticks)


def _downsample_points(points: list[Point]) -> list[Point]:
    """Averages consecutive points down to at most `MAX_POINT_COUNT`, which bounds the page size of a long run."""
    group_size = max(1, math.ceil(len(points) / MAX_POINT_COUNT))
    groups = (points[start : start + group_size] for start in range(0, len(points), group_size))
    return [(statistics.fmean(x for x, _ in group), statistics.fmean(y for _, y in group)) for group in groups]


def _compute_ticks(minimum: float, maximum: float, min_spacing: float) -> list[float]:
    """Returns at least two ticks that cover [`minimum`, `maximum`], spaced by 1, 2 or 5 times a power of ten."""
    target_spacing = max((maximum - minimum or 1) / 5, min_spacing)
    magnitude = 10.0 ** math.floor(math.log10(target_spacing))
    spacing = next((magnitude * factor for factor in (1, 2, 5) if magnitude * factor >= target_spacing), magnitude * 10)
    first_index = math.floor(minimum / spacing)
    last_index = max(math.ceil(maximum / spacing), first_index + 1)
    return [index * spacing for index in range(first_index, last_index + 1)]


def _format_tick(value: float) -> str:
    for scale, suffix in ((1e6, "M"), (1e3, "k")):
        if 10 * scale <= abs(value) < 1e9:
            return f"{value / scale:g}{suffix}"
    return f"{value:g}"
