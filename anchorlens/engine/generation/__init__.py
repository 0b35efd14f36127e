"""Generation. `loop` chooses tokens, `decoders` compute logits, and `speculative` drafts ahead."""
