"""Attention, the logit lens and direct attribution by hand, and with TransformerLens's cache.

Each function reads the anchor `last`, which is the token that predicts a row's answer.
No pass computes logits, and only the tokens that are read are unembedded.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from benchmarks.by_hand.parts import Part
from benchmarks.by_hand.peers import Pass, Transformers, _attention, _blocks, _input_of

#: A token for each row of the whole batch.
Ids = Int[Tensor, " batch"]
#: Takes a part, its normed residual stream at each layer, and the unembedding.
Score = Callable[[Part, Tensor, Tensor], Tensor]
#: Takes a part and its last layer's output.
Direction = Callable[[Part, Tensor], Tensor]


def attention(module: Any, part: Part) -> Float[Tensor, "row layer head"]:
    """Fused attention shows no patterns, so this runs the eager one."""
    found, fused = [], module.config._attn_implementation

    def keep(_: Any, __: Any, output: tuple[Tensor, ...]) -> None:
        found.append(_to_subject(part, output[1]))

    with ExitStack() as stack:
        module.config._attn_implementation = "eager"
        stack.callback(setattr, module.config, "_attn_implementation", fused)
        for block in _blocks(module.base_model):
            stack.push(_attention(block).register_forward_hook(keep))
        module.base_model(part.tokens, use_cache=False)
    return torch.stack(found, 1)


def cached_attention(model: Any, part: Part) -> Float[Tensor, "row layer head"]:
    cache = _cache(model, part, "hook_pattern")
    layers = range(model.cfg.n_layers)
    return torch.stack([_to_subject(part, cache["pattern", layer]) for layer in layers], 1)


def logit_lens(score: Score, module: Any, part: Part) -> Float[Tensor, "row layer"]:
    keep = "resid_post", lambda x: x[part.anchors["last"]]
    hidden = torch.stack(Transformers(module).run(Pass(part.tokens, keep=keep))[1], 1)
    return score(part, _final_norm(module)(hidden), module.lm_head.weight)


def cached_logit_lens(score: Score, model: Any, part: Part) -> Float[Tensor, "row layer"]:
    cache = _at_last(model, part, _cache(model, part, "hook_resid_pre", "hook_resid_post"))
    hidden = cache.accumulated_resid(pos_slice=0)[1:].transpose(0, 1)
    return score(part, model.ln_final(hidden), model.W_U.T)


def log_prob(
    correct: Ids,
    part: Part,
    normed: Float[Tensor, "row layer d_model"],
    unembed: Float[Tensor, "vocab d_model"],
) -> Float[Tensor, "row layer"]:
    log_probs = torch.nn.functional.linear(normed, unembed).float().log_softmax(-1)
    return log_probs[torch.arange(len(normed)), :, correct[part.rows]]


def difference(
    correct: Ids,
    wrong: Ids,
    part: Part,
    normed: Float[Tensor, "row layer d_model"],
    unembed: Float[Tensor, "vocab d_model"],
) -> Float[Tensor, "row layer"]:
    """Two rows of the unembedding are enough."""
    between = unembed[correct[part.rows]].float() - unembed[wrong[part.rows]]
    return (normed * between[:, None]).sum(-1)


def direct(towards: Direction, module: Any, part: Part) -> Float[Tensor, "row layer component"]:
    """The heads' shares and then the MLP's. The direction goes back through each projection."""
    keep = "z mlp_out resid_post", lambda x: x[part.anchors["last"]].float()
    kept, found = Transformers(module).run(Pass(part.tokens, keep=keep))[1], []
    direction = towards(part, kept[-1])
    for block, z, mlp in zip(_blocks(module.base_model), kept[::3], kept[1::3], strict=True):
        projection = _input_of(block, "z")
        weight = projection.weight
        weight = weight if isinstance(projection, torch.nn.Linear) else weight.T
        heads = (z * (direction @ weight.float())).unflatten(
            1, (module.config.num_attention_heads, -1)
        )
        found.append(torch.cat([heads.sum(-1), (mlp * direction).sum(-1, keepdim=True)], 1))
    return torch.stack(found, 1)


def cached_direct(
    towards: Direction, model: Any, part: Part
) -> Float[Tensor, "row layer component"]:
    """`logit_attrs` would need folded norms and all the logits, so the last step is by hand."""
    cache = _at_last(model, part, _cache(model, part, "hook_z", "hook_mlp_out", "hook_resid_post"))
    direction = towards(part, cache["resid_post", -1][:, 0].float())
    heads = cache.stack_head_results(pos_slice=0).unflatten(0, (model.cfg.n_layers, -1))
    mlps = cache.decompose_resid(mode="mlp", incl_embeds=False, pos_slice=0)
    return (torch.cat([heads, mlps[:, None]], 1) * direction).sum(-1).permute(2, 0, 1)


def _cache(model: Any, part: Part, *endings: str) -> Any:
    names = [name for name in model.hook_dict if name.endswith(endings)]
    return model.run_with_cache(part.tokens, names_filter=names, stop_at_layer=model.cfg.n_layers)[
        1
    ]


def _at_last(model: Any, part: Part, cache: Any) -> Any:
    """A cache of just the token that is read, whose position differs from row to row."""
    return type(cache)({name: x[part.anchors["last"]][:, None] for name, x in cache.items()}, model)


def _to_subject(
    part: Part, pattern: Float[Tensor, "row head query key"]
) -> Float[Tensor, "row head"]:
    from_last = pattern.transpose(1, 2)[part.anchors["last"]].float()
    return (from_last * part.anchors["subject"][:, None]).sum(-1)


def _final_norm(module: Any) -> Any:
    return module.base_model.ln_f if hasattr(module.base_model, "ln_f") else module.base_model.norm


def direction(
    correct: Ids, wrong: Ids, module: Any, part: Part, final: Float[Tensor, "row d_model"]
) -> Float[Tensor, "row d_model"]:
    """The logit difference as a direction in the residual stream, at the final norm's scale."""
    norm, unembed = _final_norm(module), module.lm_head.weight
    gained = (unembed[correct[part.rows]].float() - unembed[wrong[part.rows]]) * norm.weight
    if not isinstance(norm, torch.nn.LayerNorm):
        return gained * (final.square().mean(-1, keepdim=True) + norm.variance_epsilon).rsqrt()
    scale = (final.var(-1, correction=0, keepdim=True) + norm.eps).rsqrt()
    return (gained - gained.mean(-1, keepdim=True)) * scale
