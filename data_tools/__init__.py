"""The data pipeline: reads input files, tokenizes and batches them, and writes output files."""
