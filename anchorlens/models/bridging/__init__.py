"""From a transformers or PEFT model to a `TransformerBridge`.

TransformerLens modifies the model that it wraps. `build` lets it, for a model that was just loaded.
The other modules are for a model that must stay as it is, because the user holds it:

- `shared_weights` builds the bridge on a copy of the model, and checks that their logits agree.
- `copying` makes that copy, which has its own modules and the original's weights.
- `peft_layers` lets the bridge read weights that have a PEFT adapter on them.
- `syncing` rebuilds the bridge when the user changes the model.
"""
