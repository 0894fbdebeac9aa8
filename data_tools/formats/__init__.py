"""Readers and writers for tabular file formats."""
