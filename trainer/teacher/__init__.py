"""Pseudo-labelling for knowledge distillation: a larger teacher model writes the training summaries."""
