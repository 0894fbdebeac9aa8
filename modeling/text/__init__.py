"""Text cleaning, tokenization and the lexicon. Imports no torch."""
