"""From a model's name or folder to a transformers model and its tokenizer.

- `files` finds a checkpoint's files, in a folder or on the hub.
- `placement` decides the devices and the dtype.
- `weights` builds the model, with its weights or without them.
- `tokenizer` reads the tokenizer.
- `sizes` works out the memory that the weights take, without reading them.

The names below are those that a study needs to plan its memory.
"""

from anchorlens.models.checkpoints.files import Checkpoint
from anchorlens.models.checkpoints.placement import Placement
from anchorlens.models.checkpoints.sizes import count_parameters, quantisation, weight_bytes
from anchorlens.models.checkpoints.weights import choose_dtype, empty_module, read_module

__all__ = [
    "Checkpoint",
    "Placement",
    "choose_dtype",
    "count_parameters",
    "empty_module",
    "quantisation",
    "read_module",
    "weight_bytes",
]
