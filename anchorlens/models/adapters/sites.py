"""The sites: the activations in a block that can be read and edited. A new site starts here.

These mean the same on both model classes:

- `q` and `k` are the outputs of their projections, before any QK-norm and before rotary positions.
- `mlp_in` is the MLP's own copy of the residual stream, before its norm. It holds the same values
  as `resid_mid` (`resid_pre` in a parallel block), but an edit to it reaches only the MLP.
- `mlp_post` is the neurons: the input of the MLP's output projection. In a gated MLP that is the
  activated gate times the linear part.
"""

#: Each site's hook point within a block, in the order in which the block reaches them.
HOOK_NAMES = {
    "resid_pre": "hook_resid_pre",
    "block_in": "hook_resid_pre",  # After every edit to `resid_pre`. It is not for users.
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "scores": "attn.hook_attn_scores",
    "pattern": "attn.hook_pattern",
    "z": "attn.hook_z",
    "attn_out": "hook_attn_out",
    "resid_mid": "hook_resid_mid",
    "mlp_in": "hook_mlp_in",
    "mlp_post": "mlp.hook_post",
    "mlp_out": "hook_mlp_out",
    "resid_post": "hook_resid_post",
}
#: These hold one number for each attention edge: `[batch, head, query, key]`.
EDGE_SITES = ("scores", "pattern")
#: These hold one activation for each token: `[batch, pos, ...]`.
TOKEN_SITES = tuple(site for site in HOOK_NAMES if site not in (*EDGE_SITES, "block_in"))
#: These have a head axis. Under grouped attention, `KV_SITES` have fewer heads than the others.
KV_SITES = ("k", "v")
HEAD_SITES = ("q", *KV_SITES, "z", *EDGE_SITES)


def hook_name(site: str, layer: int) -> str:
    """The name of a site's hook point in one layer."""
    return f"blocks.{layer}.{HOOK_NAMES[site]}"
