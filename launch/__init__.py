"""Command-line entry points, presets and cluster files."""
