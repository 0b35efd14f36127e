"""The run folder, whose format `docs/run-format.md` describes.

`folder` names its files and locks it, `shards` divides the rows, and `cache` stores the result of
each stage. `disk_array` reads activations from the shards, and `input_rows` notices changed rows.
"""
