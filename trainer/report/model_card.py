"""The model card (README.md) of a saved model: counts, settings, scores and field names, but no texts or paths."""

from collections.abc import Mapping
from typing import Any

import yaml

from winsum.modeling.serialization import hub
from winsum.trainer.report.text import PSEUDO_LABELLED_ROWS_KEY, SCORE_LABELS, format_score_tables


def render_model_card(hyperparameters: Mapping[str, Any], report: dict[str, Any], fields: list[str]) -> str:
    """`hyperparameters` are the model and optimizer settings, by name."""
    settings = {
        **{name: report["data"][name] for name in ("vocab_size", "max_source_length", "max_summary_length")},
        **hyperparameters,
        **report["training"],
        **{f"decoding: {name}": value for name, value in report["search"].items()},
    }
    return "\n".join(
        [
            f"---\n{hub.MODEL_CARD_METADATA}{_format_model_index(report)}---\n",
            "# A winsum summarizer\n",
            "A BiLSTM encoder with an attentive LSTM decoder. It is meant for texts from its training domain, and can",
            "generate claims that the text does not support. Its vocabulary and lexicon contain words of the training "
            "summaries and common words of the training texts.\n",
            hub.format_usage_section(fields),
            "## Scores on the test split\n",
            format_score_tables(report),
            *(f"\n**{warning}**" for warning in report["warnings"]),
            "\n## Data\n",
            *_format_data_section(report),
            "\n## Settings\n\n| Setting | Value |\n|---|---|",
            *(f"| {name} | {value} |" for name, value in settings.items() if value is not None),
            "",
        ]
    )


def _format_data_section(report: dict[str, Any]) -> list[str]:
    data = report["data"]
    lines = [f"- {count:,} {split} rows" for split, count in data["rows"].items()]
    lines += [f"- dropped {count:,}: {reason}" for reason, count in data["dropped"].items()]
    lines += [f"- truncated {count:,}: {reason}" for reason, count in data["cut"].items()]
    if PSEUDO_LABELLED_ROWS_KEY in data["rows"]:
        teacher = f"`{report['teacher']['name']}`" if "teacher" in report else "another model"
        lines.append(
            f"- The model-labelled summaries were written by {teacher}, whose licence may apply to this model."
        )
    if data["synthetic"]:
        lines.append("- The data is synthetic: these scores do not predict quality on real text.")
    return lines


def _format_model_index(report: dict[str, Any]) -> str:
    """Returns the Hub's `model-index` YAML. The dataset name is generic, because the real one may be private."""
    dataset_name = "Synthetic reviews" if report["data"]["synthetic"] else "Custom dataset"
    result = {
        "task": {"type": "summarization"},
        "dataset": {"type": "custom", "name": dataset_name, "split": "test"},
        "metrics": [
            {"type": key, "name": label, "value": round(float(report["model"][key]), 1)}
            for key, label in SCORE_LABELS.items()
        ],
    }
    return yaml.safe_dump({"model-index": [{"name": hub.MODEL_NAME_PLACEHOLDER, "results": [result]}]}, sort_keys=False)
