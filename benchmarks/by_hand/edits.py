"""Edits at the finer sites, as PyTorch hooks on a transformers model with fused attention."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from benchmarks.by_hand.parts import _CPU_TOKENS, Part
from benchmarks.by_hand.peers import Expert, Pass, _attention, _blocks
from benchmarks.by_hand.sweeps import _summed, answer_log_prob

#: A site, a layer, and a function from that activation to its replacement.
Write = tuple[str, int, Callable[[Tensor], Tensor]]
#: Takes a part, a layer, that layer's activation and the donor's, and returns the replacement.
Change = Callable[[Part, int, Tensor, Tensor | None], Tensor]


def swept_layers(n_layers: int) -> range:
    """Every third layer. Their mean depth is that of all layers, but our fixed costs weigh more."""
    return range(1, n_layers, 3)


def _register(block: Any, site: str, write: Callable[[Tensor], Tensor]) -> Any:
    attention, gpt2 = _attention(block), hasattr(block, "ln_2")
    if site in ("q", "k") and gpt2:

        def third(_: Any, __: Any, fused: Tensor) -> None:
            part = fused.chunk(3, -1)["qk".index(site)]
            part.copy_(write(part))

        return attention.c_attn.register_forward_hook(third)
    if site in ("q", "k"):
        return getattr(attention, f"{site}_proj").register_forward_hook(lambda _, __, x: write(x))
    module = {
        "resid_pre": block,
        "mlp_in": block.ln_2 if gpt2 else block.post_attention_layernorm,
        "mlp_post": block.mlp.c_proj if gpt2 else block.mlp.down_proj,
    }[site]
    return module.register_forward_pre_hook(lambda _, args: (write(args[0]), *args[1:]))


@contextmanager
def _hooked(peer: Any, writes: Iterable[Write]) -> Iterator[None]:
    with ExitStack() as handles:
        for site, layer, write in writes:
            handles.push(_register(_blocks(peer.module.base_model)[layer], site, write))
        yield


def _score(peer: Any, part: Part, writes: Iterable[Write] = ()) -> Float[Tensor, " row"]:
    writes = list(writes)
    # This tells the expert where to resume, and changes nothing.
    work = Pass(part.tokens, None, sorted(k for _, k, _ in writes)[:1], ("resid_pre", lambda x: x))
    with _hooked(peer, writes):
        return answer_log_prob(peer, part, peer.run(work)[0])


def _donor(
    peer: Any, part: Part, sites: Iterable[str], layers: range
) -> dict[tuple[str, int], Tensor]:
    kept: dict[tuple[str, int], Tensor] = {}
    places = [(site, k) for site in sites for k in layers]
    with _hooked(peer, [(*place, partial(kept.setdefault, place)) for place in places]):
        peer.run(Pass(part.donor))
    return kept


def _layers(peer: Any) -> range:
    return swept_layers(len(_blocks(peer.module.base_model)))


def layer_sweep(
    peer: Any, sites: list[str], change: Change, donated: bool, part: Part
) -> Float[Tensor, "row layer"]:
    donor = _donor(peer, part, sites, _layers(peer)) if donated else {}
    before = _score(peer, part)

    def write(site: str, layer: int, x: Tensor) -> Tensor:
        return change(part, layer, x, donor.get((site, layer)))

    steps = ([(s, k, partial(write, s, k)) for s in sites] for k in _layers(peer))
    return torch.stack([_score(peer, part, writes) - before for writes in steps], 1)


def query_sweep(
    peer: Any, n_heads: int, anchor: str, layers: range, part: Part
) -> Float[Tensor, "row layer head"]:
    """Each head's queries from the donor. With few rows, several heads share a pass."""
    donor, n_rows, found = _donor(peer, part, ["q"], layers), len(part.tokens), []
    together = max(n for n in range(1, n_heads + 1) if _fits(n, n_heads, part))
    anchors = {name: mask.repeat(together, 1) for name, mask in part.anchors.items()}
    copies = replace(part, tokens=part.tokens.repeat(together, 1), anchors=anchors)
    # The expert resumes from an untouched pass of the same shape.
    before = _score(peer, copies if isinstance(peer, Expert) else part)[:n_rows]
    for (_, layer), values in donor.items():
        heads = torch.eye(n_heads, dtype=torch.bool, device=values.device)
        for some in heads.repeat_interleave(values.shape[-1] // n_heads, 1).split(together):
            place = some.repeat_interleave(n_rows, 0)[:, None] & anchors[anchor][:, :, None]
            write = partial(torch.where, place, values.repeat(together, 1, 1))
            found += _score(peer, copies, [("q", layer, write)]).split(n_rows)
    return (torch.stack(found, 1) - before[:, None]).unflatten(1, (-1, n_heads))


def _fits(together: int, n_heads: int, part: Part) -> bool:
    return together == 1 or (
        n_heads % together == 0 and together * part.tokens.numel() <= _CPU_TOKENS
    )


def self_edge_sweep(peer: Any, part: Part) -> Float[Tensor, "row layer"]:
    edges, before = part.anchors["last"].diag_embed()[:, None], _score(peer, part)
    passes = (Pass(part.tokens, edges, [k]) for k in _layers(peer))
    return torch.stack([answer_log_prob(peer, part, peer.run(p)[0]) - before for p in passes], 1)


def two_layers(peer: Any, layers: list[int], vector: Tensor, part: Part) -> Float[Tensor, " row"]:
    """The subject's neurons are ablated in one layer, and it is steered in another."""
    subject = part.anchors["subject"][:, :, None]
    ablate = "mlp_post", layers[0], lambda x: x.masked_fill(subject, 0)
    return _score(peer, part, [ablate, ("resid_pre", layers[1], lambda x: x + subject * vector)])


def lens_patching(model: Any, site: str, part: Part) -> Float[Tensor, "row ..."]:
    """Queries by head, or patterns by layer, through `transformer_lens.patching`."""
    from transformer_lens import patching

    rows: list[Tensor] = []

    def metric(logits: Tensor) -> Tensor:
        rows.append(_summed(part, logits[part.anchors["answer"].roll(-1, 1)]))
        return rows[-1].mean()

    layers, heads = swept_layers(model.cfg.n_layers), range(model.cfg.n_heads)
    if site == "q":
        setter = patching.layer_head_vector_patch_setter
        steps = pd.DataFrame(product(layers, heads), columns=["layer", "head"])
    else:
        setter, steps = lambda x, index, donor: donor, pd.DataFrame({"layer": layers})
    metric(model(part.tokens))
    names = [f"blocks.{layer}.attn.hook_{site}" for layer in layers]
    cache = model.run_with_cache(part.donor, names_filter=names)[1]
    # For queries, this is `get_act_patch_attn_head_q_all_pos` on the chosen layers.
    patching.generic_activation_patch(model, part.tokens, cache, metric, setter, site, None, steps)
    effect = torch.stack(rows[1:], 1) - rows[0][:, None]
    return effect.unflatten(1, (len(layers), -1)) if site == "q" else effect
