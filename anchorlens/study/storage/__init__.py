"""The run folder, whose format `docs/run-format.md` describes.

`folder` names its files, and `header` makes the start of its `study.json`. `shards` divides the
rows, `cache` stores the result of each stage, and `disk_array` reads activations from the shards.
`locking` opens a folder for a study, and `input_rows` helps it to notice changed rows.
"""
