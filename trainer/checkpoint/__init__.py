"""The checkpoint format, its storage in a run directory, and the resume check."""
