"""Everything that a trained model needs to run."""
