"""English text as words, terms and numbers."""
