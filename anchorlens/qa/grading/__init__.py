"""Whether a response gives a gold answer."""
