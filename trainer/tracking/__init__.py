"""Metric logging during a run: `metrics.jsonl` and Weights & Biases."""
