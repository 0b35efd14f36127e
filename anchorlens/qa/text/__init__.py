"""English text as normalised words and numbers, which grading and spans both work on."""
