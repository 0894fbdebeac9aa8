"""Batch inference: summarizing or labelling files and pipes of any size."""
