"""Training: the trainer, its engine, stages, checkpoints, evaluation and reports."""
