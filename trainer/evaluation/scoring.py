"""Scores predictions on held-out rows, with the references' error rates and two model-free baselines."""

import dataclasses
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from winsum.data_tools.corpus.splitting import Example
from winsum.modeling.search.confidence import FLAG_DESCRIPTIONS
from winsum.modeling.settings import SearchSettings
from winsum.modeling.summarizer import Summarizer
from winsum.modeling.text.fields import extract_main_text
from winsum.modeling.text.lexicon import Lexicon
from winsum.trainer.distributed.context import DistributedContext
from winsum.trainer.evaluation import metrics
from winsum.trainer.evaluation.calibration import evaluate_calibration
from winsum.trainer.evaluation.error_rates import compute_error_rates, find_frequent_openings

_BASELINE_TUNING_ROWS = 500
_LEAD_LENGTH_FACTORS = (1, 1.5, 2, 3)  # candidate lengths of the lead baseline, relative to the mean reference
_LEAST_CONFIDENT_COUNT = 4
_MAX_EXCERPT_CHARACTERS = 300
_TEACHER_REQUEST_KEY = "asked"  # in the teacher's metadata; includes the prompt, so the report omits it

Report = dict[str, Any]
RowScores = dict[str, np.ndarray]  # by system name; each is [rows, ALL_ROUGE_TYPES]


def evaluate_model(
    summarizer: Summarizer, rows: Sequence[Example], search: SearchSettings, distributed: DistributedContext
) -> tuple[Report, RowScores]:
    """Summarizes and scores `rows`. Collective: each rank summarizes one shard."""
    bundle = summarizer.bundle
    results = distributed.map_sharded(
        lambda texts: [output.result for output in summarizer.generate_outputs(texts, search)],
        [text for text, _ in rows],
    )
    summaries = [result.candidates[0].text for result in results]
    report, row_scores = evaluate_systems({"model": summaries}, rows, bundle.lexicon, bundle.fields)
    flag_counts = Counter(flag for result in results for flag in result.flags)
    report |= {
        "texts_cut": sum(result.cut for result in results),
        "flags": {flag: flag_counts[flag] for flag in FLAG_DESCRIPTIONS},
        "search": dataclasses.asdict(search),
    }
    if bundle.calibration:
        confidences = [result.confidence or 0.0 for result in results]
        report["confidence"] = evaluate_calibration(confidences, row_scores["model"][:, 0])
        report["least_confident"] = [
            {
                "text": rows[index][0][:_MAX_EXCERPT_CHARACTERS],
                "summary": summaries[index],
                "reference": rows[index][1][0],
                "confidence": confidences[index],
                "flags": results[index].flags,
            }
            for index in np.argsort(confidences, kind="stable")[:_LEAST_CONFIDENT_COUNT].tolist()
        ]
    return report, row_scores


def score_unseen_rows(row_scores: np.ndarray, is_trained: np.ndarray | None) -> Report:
    """Counts the rows of the mask `is_trained`, and averages `row_scores` over the others. None means unknown."""
    if is_trained is None:
        return {"trained_rows": None, "unseen": None}
    unseen_scores = row_scores[~is_trained]
    unseen = None
    if len(unseen_scores):
        mean_scores = zip(metrics.ALL_ROUGE_TYPES, unseen_scores.mean(0).tolist(), strict=True)
        unseen = {"rows": len(unseen_scores), **dict(mean_scores)}
    return {"trained_rows": int(is_trained.sum()), "unseen": unseen}


def compare_with_teacher(
    summarizer: Summarizer,
    teacher_metadata: Mapping[str, Any],
    teacher_predictions: Sequence[tuple[Example, str]],
    test_rows: Sequence[Example],
) -> Report:
    """Returns the `teacher` section of the report. Runs on one rank.

    The student's throughput is measured on `test_rows`. Both models are scored on the rows of `teacher_predictions`.
    """
    search = summarizer.bundle.search_settings
    report = {name: value for name, value in teacher_metadata.items() if name != _TEACHER_REQUEST_KEY}
    start_time = time.perf_counter()
    summarizer.generate_outputs([text for text, _ in test_rows], search, compute_confidence=False)
    report["student_texts_per_second"] = len(test_rows) / (time.perf_counter() - start_time)
    if teacher_predictions:
        texts = [text for (text, _), _ in teacher_predictions]
        references = [row_references for (_, row_references), _ in teacher_predictions]
        student_outputs = summarizer.generate_outputs(texts, search, compute_confidence=False)
        report["scores"] = {
            "student": metrics.compute_scores([output.summary for output in student_outputs], references),
            "teacher": metrics.compute_scores([summary for _, summary in teacher_predictions], references),
        }
    return report | {"rows": len(teacher_predictions)}


def evaluate_systems(
    systems: Mapping[str, Sequence[str]],
    rows: Sequence[Example],
    lexicon: Lexicon | None = None,
    fields: Sequence[str] = (),
) -> tuple[Report, RowScores]:
    """Scores one or two systems' predictions, by name. The report key of the first is "model", of a second "rival"."""
    texts = [text for text, _ in rows]
    references = [row_references for _, row_references in rows]
    first_references = [row_references[0] for row_references in references]
    row_scores = {
        name: metrics.compute_rouge(summaries, references, metrics.ALL_ROUGE_TYPES)
        for name, summaries in systems.items()
    }
    report: Report = {"rows": len(rows)}
    for role, (name, summaries) in zip(("model", "rival"), systems.items(), strict=False):
        scores = metrics.compute_scores(summaries, references, row_scores[name])
        report[role] = scores | compute_error_rates(summaries, texts, lexicon)
        report.setdefault("openings", find_frequent_openings(summaries, first_references))
        report.setdefault("names", {})[role] = name
    if len(systems) == 2:
        report["comparison"] = metrics.run_paired_test(*row_scores.values())
    reference_metrics = metrics.compute_mean_metrics(first_references, np.empty((len(rows), 0)))
    report["references"] = reference_metrics | compute_error_rates(first_references, texts, lexicon)
    report["reference_words"] = reference_metrics["words"]
    main_texts = [extract_main_text(text, fields) for text in texts]
    report["baselines"] = _score_baselines(main_texts, references, reference_metrics["words"])
    return report, row_scores


def _score_baselines(texts: list[str], references: list[list[str]], mean_reference_words: float) -> Report:
    """Scores the lead-N and most-frequent-summary baselines. Fitting both on these rows biases them upward."""

    def extract_leads(word_count: int, max_rows: int | None = None) -> list[str]:
        return [metrics.take_first_words(text, word_count) for text in texts[:max_rows]]

    def compute_lead_rouge1(word_count: int) -> float:
        leads = extract_leads(word_count, _BASELINE_TUNING_ROWS)
        return metrics.compute_rouge(leads, references[:_BASELINE_TUNING_ROWS], ["rouge1"]).mean()

    word_counts = (max(1, round(factor * mean_reference_words)) for factor in _LEAD_LENGTH_FACTORS)
    best_word_count = max(word_counts, key=compute_lead_rouge1)
    most_frequent_summary = Counter(row_references[0].lower() for row_references in references).most_common(1)[0][0]
    return {
        "first_words": metrics.compute_scores(extract_leads(best_word_count), references),
        "most_frequent": metrics.compute_scores([most_frequent_summary] * len(texts), references),
    }
