"""Benchmarks of the commands and the Python API, on real data."""
