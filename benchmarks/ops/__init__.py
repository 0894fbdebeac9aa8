"""Benchmarks of single operators, on random inputs."""
