"""The final report of a run: terminal text, HTML page and model card."""
