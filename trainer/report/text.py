"""Formats a report as warnings and Markdown tables, for the terminal and the model card."""

from collections.abc import Sequence
from typing import Any

from winsum.modeling.search.confidence import FLAG_DESCRIPTIONS
from winsum.trainer.evaluation.error_rates import OPENING_WORD_COUNT
from winsum.trainer.evaluation.metrics import MIN_BOOTSTRAP_ROWS

SCORE_LABELS = {
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "rougeLsum": "ROUGE-Lsum",
    "bleu": "BLEU",
}
ERROR_RATE_LABELS = {
    "repeats": "repeated word",
    "commonest_opening": "most frequent opening",
    "invented_words": "unknown word",
    "invented_numbers": "number not in text",
}
PSEUDO_LABELLED_ROWS_KEY = "model-labelled"  # in report["data"]["rows"]

_MIN_TRAINING_PAIRS = 2000
_COLLAPSE_OPENING_RATE = 0.25
_COLLAPSE_DISTINCT_RATIO = 0.25  # the predictions' distinct rate divided by that of the references
_MAX_OPENING_ROWS = 5
_MAX_LEAST_CONFIDENT_ROWS = 2


def build_warnings(report: dict[str, Any]) -> list[str]:
    """Returns warnings about problems that the scores do not show.

    The model card includes them, so they must not quote the data, not even an overused phrase.
    """
    warnings = []
    if report["rows"] < MIN_BOOTSTRAP_ROWS:
        warnings.append(
            f"Only {report['rows']} rows were scored. Reliable scores and confidence intervals "
            f"require at least {MIN_BOOTSTRAP_ROWS}."
        )
    if data := report.get("data"):
        warnings += _build_data_warnings(data)
    if report["rows"] >= MIN_BOOTSTRAP_ROWS:
        warnings += _build_quality_warnings(report)
    if overused := [opening for opening in report["openings"] if opening["overused"]]:
        prediction_rate = sum(opening["share"] for opening in overused)
        reference_rate = sum(opening["references"] for opening in overused)
        warnings.append(
            f"{prediction_rate:.1%} of the summaries start with an overused phrase of up to {OPENING_WORD_COUNT} words "
            f"(references: {reference_rate:.1%}). A phrase is overused if it is more than twice as frequent as in the "
            "references."
        )
    return warnings


def _build_data_warnings(data: dict[str, Any]) -> list[str]:
    warnings = []
    if "test" in data.get("from_teacher", []):
        warnings.append("The test rows are model-labelled: the scores measure agreement with the teacher, not quality.")
    pair_count = data["rows"]["train"] + data["rows"].get(PSEUDO_LABELLED_ROWS_KEY, 0)
    if pair_count < _MIN_TRAINING_PAIRS:
        warnings.append(
            f"The training set is too small: {pair_count:,} pairs (recommended minimum: {_MIN_TRAINING_PAIRS:,}). "
            "Expect ungrammatical or incorrect summaries."
        )
    return warnings


def _build_quality_warnings(report: dict[str, Any]) -> list[str]:
    model = report["model"]
    references = report["references"]
    warnings = []
    has_low_diversity = model["distinct"] < _COLLAPSE_DISTINCT_RATIO * references["distinct"]
    max_opening_rate = max(_COLLAPSE_OPENING_RATE, 2 * references["commonest_opening"])
    if has_low_diversity or model["commonest_opening"] > max_opening_rate:
        warnings.append(
            f"The summaries have collapsed to a few generic phrases: {model['distinct']:.0%} are distinct "
            f"(references: {references['distinct']:.0%}), and {model['commonest_opening']:.0%} have the same opening "
            f"(references: {references['commonest_opening']:.0%})."
        )
    baseline_name, baseline = max(report["baselines"].items(), key=lambda item: item[1]["rouge1"])
    if model["rouge1"] <= baseline["rouge1"]:
        warnings.append(
            f"ROUGE-1 is {model['rouge1']:.1f}, which does not exceed the {baseline['rouge1']:.1f} "
            f"of the {baseline_name.replace('_', '-')} baseline."
        )
    return warnings


def format_score_tables(report: dict[str, Any]) -> str:
    """Returns the tables of scores and error rates, and the teacher comparison if the report has one."""
    systems = {name: report[role] for role, name in report["names"].items()}
    tables = [_format_overlap_table(report, systems), _format_error_rate_table(report, systems)]
    if "teacher" in report:
        tables.append(_format_table(*build_teacher_table(report["teacher"])))
    return "\n\n".join(tables)


def _format_overlap_table(report: dict[str, Any], systems: dict[str, Any]) -> str:
    baselines = {name.replace("_", " "): scores for name, scores in report["baselines"].items()}
    header = [f"{report['rows']:,} rows", *SCORE_LABELS.values()]
    if report["model"]["intervals"]:
        header[1] += " (95% interval)"
    rows = []
    for name, scores in (systems | baselines).items():
        row = [name, *(f"{scores[key]:.1f}" for key in SCORE_LABELS)]
        if scores["intervals"]:
            row[1] += " ({:.1f}-{:.1f})".format(*scores["intervals"]["rouge1"])
        rows.append(row)
    return _format_table(header, rows)


def _format_error_rate_table(report: dict[str, Any], systems: dict[str, Any]) -> str:
    keys = [key for key in ERROR_RATE_LABELS if key in report["model"]]
    rows = [
        [name, f"{scores['words']:.1f}", f"{scores['distinct']:.0%}", *(f"{scores[key]:.1%}" for key in keys)]
        for name, scores in (systems | {"references": report["references"]}).items()
    ]
    return _format_table(["", "words", "distinct", *(ERROR_RATE_LABELS[key] for key in keys)], rows)


def build_teacher_table(teacher: dict[str, Any]) -> tuple[list[str], list[list[str]]]:
    """Returns the header and rows of the teacher comparison. It has no scores if the teacher wrote the references."""
    scores = teacher.get("scores")
    labels = {key: SCORE_LABELS[key] for key in ("rouge1", "rouge2", "rougeL")} | {"words": "words"} if scores else {}
    rows = [
        [name, *(f"{teacher['scores'][role][key]:.1f}" for key in labels), f"{teacher[throughput_key]:,.1f}"]
        for role, name, throughput_key in (
            ("student", "student", "student_texts_per_second"),
            ("teacher", f"teacher ({teacher['name']})", "texts_per_second"),
        )
    ]
    return [f"{teacher['rows']:,} rows" if scores else "", *labels.values(), "texts/s per rank"], rows


def format_report(report: dict[str, Any]) -> str:
    """Returns the complete report for the terminal. It quotes the user's texts."""
    sections = [format_score_tables(report), _format_opening_table(report)]
    if "comparison" in report:
        sections.append(_format_comparison_table(report))
    if "confidence" in report:
        sections += [_format_confidence_table(report), _format_least_confident(report)]
    flag_counts = [f"{count:,} {FLAG_DESCRIPTIONS[flag]}" for flag, count in report.get("flags", {}).items() if count]
    if flag_counts:
        sections.append(f"Flagged: {', '.join(flag_counts)}.")
    return "\n\n".join(sections + [f"WARNING: {warning}" for warning in report["warnings"]])


def _format_opening_table(report: dict[str, Any]) -> str:
    rows = [
        [opening["opening"], f"{opening['share']:.1%}", f"{opening['references']:.1%}"]
        for opening in report["openings"][:_MAX_OPENING_ROWS]
    ]
    return _format_table(["opening", report["names"]["model"], "references"], rows)


def _format_comparison_table(report: dict[str, Any]) -> str:
    rows = [
        [
            rouge_type,
            f"{result['lead']:+.2f}",
            "{:+.2f} to {:+.2f}".format(*result["interval"]) if result["interval"] else "",
            f"{result['p']:.3f}",
        ]
        for rouge_type, result in report["comparison"].items()
    ]
    title = "{rival} minus {model}".format(**report["names"])
    return _format_table([title, "difference", "95% interval", "p-value (paired)"], rows)


def _format_confidence_table(report: dict[str, Any]) -> str:
    alternate_deciles = report["confidence"]["kept"][::-2][::-1]  # always includes the last, which covers all rows
    rows = [
        [f"{decile['share']:.0%}", f"{decile['threshold']:.3f}", f"{decile['rouge1']:.1f}"]
        for decile in alternate_deciles
    ]
    return _format_table(["most confident rows", "minimum confidence", "ROUGE-1"], rows)


def _format_least_confident(report: dict[str, Any]) -> str:
    lines = ["Least confident summaries:"]
    for row in report["least_confident"][:_MAX_LEAST_CONFIDENT_ROWS]:
        details = ", ".join([f"{row['confidence']:.2f}", *row["flags"]])
        lines.append(f"  {row['text']!r}\n    -> {row['summary']!r} ({details})")
    return "\n".join(lines)


def _format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def format_row(cells: Sequence[str]) -> str:
        return f"| {' | '.join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])])} |"

    return "\n".join(map(format_row, [header, ["-" * width for width in widths], *rows]))
