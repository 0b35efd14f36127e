"""The interface through which the engine runs a model. These are not PEFT's adapters.

- `base` defines `Adapter`. `bridge` and `hooked` implement it for the two TransformerLens classes.
- `sites` maps each site to its hook point, and `checks` tests that a model's sites really work.
- `foreign_hooks` finds the hooks that the user has added.
- `masks` builds attention masks, and `fusing` gives a bridge's attention to a fused kernel.
- `attention_kernels` calls that kernel in the form that suits the device.
- `skipping` runs an MLP or a projection on only some tokens, and says where hooks are.
- `shortcuts` goes past a bridge's wrappers where no hook is inside them.
- `shorter_forms` computes norms, rotations and GPT-2's GELU in fewer operations.
- `precision` computes the logits of a half-precision model in fp32.
"""
