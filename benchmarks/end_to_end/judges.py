"""Model-based metrics for errors that ROUGE misses. Requires `transformers`. For evaluation only, never as a reward.

sense    the mean token log-probability of a summary given its text, under flan-t5-base. It favors short and extractive
         summaries, so compare ROUGE and the length too.
flipped  among rows whose text and reference are both classified as negative, the fraction with a positive summary.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

from winsum.modeling.runtime.precision import select_precision

SCORER_MODEL = "google/flan-t5-base"
CLASSIFIER_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
MIN_CLASS_PROBABILITY = 0.95
_BATCH_SIZE = 8


class Judges:
    def __init__(self) -> None:
        dtype = torch.bfloat16 if select_precision("auto", torch.device("cpu")) == "bf16" else torch.float32
        self._tokenizer: Any = AutoTokenizer.from_pretrained(SCORER_MODEL)
        self._scorer: Any = AutoModelForSeq2SeqLM.from_pretrained(SCORER_MODEL, dtype=dtype).eval()
        self._classifier: Any = pipeline("text-classification", CLASSIFIER_MODEL, device="cpu", dtype=dtype)

    @torch.inference_mode()
    def compute_sense(self, texts: Sequence[str], systems: Sequence[Sequence[str]]) -> np.ndarray:
        """[systems, rows]. Each text is encoded once, for all systems."""
        scores = np.empty((len(systems), len(texts)))
        for rows in _batch_by_length(texts):
            prompts = self._tokenize_batch([f"Summarize: {texts[row]}" for row in rows], 400)
            encoder_output = self._scorer.get_encoder()(**prompts)
            for system_scores, summaries in zip(scores, systems, strict=True):
                targets = self._tokenize_batch([summaries[row] for row in rows], 128)
                labels = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
                logits = self._scorer(
                    encoder_outputs=encoder_output, attention_mask=prompts.attention_mask, labels=labels
                ).logits
                losses = torch.nn.functional.cross_entropy(logits.float().mT, labels, reduction="none")
                system_scores[rows] = (-losses.sum(1) / targets.attention_mask.sum(1)).numpy()
        return scores

    def compute_flip_rates(
        self, texts: Sequence[str], references: Sequence[str], systems: Sequence[Sequence[str]]
    ) -> list[float]:
        rows: Sequence[int] = range(len(texts))
        for column in (references, texts):  # the references are shorter, and filter out most rows
            rows = [
                row
                for row, is_negative in zip(
                    rows, self._has_label("NEGATIVE", [column[row] for row in rows]), strict=True
                )
                if is_negative
            ]
        return [float(np.mean(self._has_label("POSITIVE", [summaries[row] for row in rows]))) for summaries in systems]

    def _has_label(self, label: str, texts: list[str]) -> list[bool]:
        predictions = self._classifier(texts, truncation=True, max_length=256)
        return [
            prediction["label"] == label and prediction["score"] > MIN_CLASS_PROBABILITY for prediction in predictions
        ]

    def _tokenize_batch(self, texts: list[str], max_length: int) -> Any:
        return self._tokenizer(texts, padding=True, truncation=True, max_length=max_length, return_tensors="pt")


def _batch_by_length(texts: Sequence[str]) -> Iterator[list[int]]:
    order = sorted(range(len(texts)), key=lambda row: len(texts[row]))
    return (order[start : start + _BATCH_SIZE] for start in range(0, len(order), _BATCH_SIZE))
