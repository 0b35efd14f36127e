"""Edges by brute force, on one unpadded row. This shares no code or algebra with the package.

Every receiver's input is put together from scratch, with each sender's output either as it is or as
in the donor. Whatever a head computes from that input, or adds to the stream, is found by running
the whole model once more with a hook at that place.
"""

import torch

from tests.core.oracle import site_hooks


def trace(model, tokens, hooks, places):
    """Run the model with `(site, layer, function)` hooks, and return the logits and some sites."""
    seen = {}

    def keep(place):
        return lambda x: seen.setdefault(place, x)

    every = [*hooks, *((*place, keep(place)) for place in places)]
    fwd_hooks = [hook for site, layer, f in every for hook in _hooks(model, site, layer, f)]
    return model.run_with_hooks(tokens, fwd_hooks=fwd_hooks)[0], seen


def _hooks(model, site, layer, function):
    if site != "mlp_in":
        return site_hooks(model, site, layer, function)
    name = "hook_mlp_in" if type(model).__name__ == "HookedTransformer" else "ln2.hook_in"
    name = name if f"blocks.{layer}.{name}" in model.hook_dict else "mlp.hook_in"
    return [(f"blocks.{layer}.{name}", lambda x, hook: function(x))]


def run(model, tokens, donor, from_donor, parallel=False):
    """The logits `[pos, vocab]`, where `from_donor(sender, receiver)` says which edges are patched.

    It returns a weight from 0 to 1, or one for each position. `donor` holds the outputs.
    """
    cfg, own, hooks = model.cfg, {}, []
    n_kv_heads = getattr(cfg, "n_key_value_heads", None) or cfg.n_heads

    def at(site, layer, value, read):
        return trace(model, tokens, [(site, layer, lambda _: value)], [(read, layer)])[1][
            read, layer
        ]

    def mixed(sender, receiver, place, index=...):
        weight = torch.as_tensor(from_donor(sender, receiver)).float().reshape(1, -1, 1)
        return torch.lerp(own[place][index], donor[place][index], weight)

    def stream(receiver, n_attention, n_mlps):
        total = mixed("input", receiver, ("resid_pre", 0))
        for k in range(n_attention):
            heads = range(cfg.n_heads)
            z = [mixed(f"a{k}.h{h}", receiver, ("z", k), (..., h, slice(None))) for h in heads]
            total = total + attn_out(k, torch.stack(z, dim=2))
        for k in range(n_mlps):
            total = total + mixed(f"m{k}", receiver, ("mlp_out", k))
        return total

    known = {}

    def attn_out(layer, z):
        key = layer, z.detach().numpy().tobytes()
        if z.requires_grad or key not in known:
            known[key] = at("z", layer, z, "attn_out")
        return known[key]

    def head_input(site, layer, resid):
        key = site, layer, resid.detach().numpy().tobytes()
        if resid.requires_grad or key not in known:
            known[key] = at("resid_pre", layer, resid, site)
        return known[key]

    def hold(site, layer, value, read):
        hooks.append((site, layer, lambda _: value))
        if read:
            own[read, layer] = trace(model, tokens, hooks, [(read, layer)])[1][read, layer]

    own["resid_pre", 0] = trace(model, tokens, [], [("resid_pre", 0)])[1]["resid_pre", 0]
    for k in range(cfg.n_layers):
        for site in "qkv":
            heads = range(cfg.n_heads if site == "q" else n_kv_heads)
            inputs = [
                head_input(site, k, stream(f"a{k}.h{h}<{site}>", k, k))[:, :, h] for h in heads
            ]
            hold(site, k, torch.stack(inputs, dim=2), "z" if site == "v" else None)
        hold("mlp_in", k, stream(f"m{k}", k if parallel else k + 1, k), "mlp_out")
    final = stream("logits", cfg.n_layers, cfg.n_layers)
    return trace(model, tokens, [("resid_post", cfg.n_layers - 1, lambda _: final)], [])[0]


def outputs(model, tokens):
    """What each sender gives in an untouched run."""
    layers = range(model.cfg.n_layers)
    places = [("resid_pre", 0), *((site, k) for site in ("z", "mlp_out") for k in layers)]
    with torch.no_grad():
        return trace(model, tokens, [], places)[1]
