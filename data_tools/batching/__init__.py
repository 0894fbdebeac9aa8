"""Batch sampling, data augmentation and prefetching."""
