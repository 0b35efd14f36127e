"""From a model's name or folder to a transformers model and its tokenizer.

- `files` finds a checkpoint's files, in a folder or on the hub.
- `placement` decides the devices and the dtype.
- `weights` builds the model, with its weights or without them.
- `tokenizer` reads the tokenizer.
- `sizes` works out the memory that the weights take, without reading them.
"""
