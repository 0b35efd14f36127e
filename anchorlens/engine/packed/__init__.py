"""The packed route: the model's own blocks, run on just the tokens that matter.

1. The rows become a prefix tree, in which a shared prefix appears once (`prefix_tree`).
2. Each step of a sweep is a branch off that tree. A branch holds the tokens from the first that
   the edit touches to the last that is read, and starts at the first edited layer (`branches`).
3. Every token gets a slot in a KV cache (`kv_cache`). The tokens are packed into sequences with no
   padding, and each attends to the slots of its own ancestors (`packing`).
4. The layers run one at a time, for the tree and then for all branches together (`stream`,
   `blocks`). They stop at the last layer that is read (`run`).
   Attention is fused, unless its scores or pattern are read or rescaled (`attention`).
5. Hooks keep just what the readouts ask for (`recorders`), and only the tokens that are read are
   unembedded (`measuring`).
"""
