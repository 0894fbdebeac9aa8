"""The training stages. Each defines its batches and its loss function."""
