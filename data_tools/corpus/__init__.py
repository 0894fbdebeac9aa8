"""Turns the input of `--data` into deduplicated, tokenized and cached splits."""
