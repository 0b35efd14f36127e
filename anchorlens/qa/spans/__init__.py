"""Which words of a question are its subject, and which words of a response are its answer."""
