"""Decoding: constrained beam search, sampling, and the calibrated confidence of a summary."""
