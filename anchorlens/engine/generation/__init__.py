"""Generation.

`loop` holds `generate`. It reads its `prompts`, gets logits from `decoders` or `plain`, has
`sampling` choose each token, and returns a `result`. `speculative` drafts tokens ahead, and
`prefill` only fills the KV cache.
"""
