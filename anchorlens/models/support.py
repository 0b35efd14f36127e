"""What a model can be used for, and why not.

A family's structure settles most of it, and needs no weights. The rest is tried once on a few
tokens, because a bridge offers hook points even where an edit would be lost or misread.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from anchorlens.errors import AnchorlensError, out_of_memory
from anchorlens.models.adapter import EDGE_SITES, TOKEN_SITES, Adapter, Hook

_LENGTH = 8
# The tokens that a trial changes or hides. Some come before them, and some after.
_SPAN = slice(2, 5)
_LEAKS = (
    "In this model, tokens that are hidden from attention still reach later ones by another path, "
    "so an edit to attention edges would not do what it says."
)


def token_site(model: Adapter, site: str, layers: Sequence[int] | None = None) -> str:
    """Check that a site holds one activation for each token, at some layers or at all."""
    if site not in TOKEN_SITES:
        raise AnchorlensError(f"Unknown site {site!r}. The sites are {', '.join(TOKEN_SITES)}.")
    model.check_site(site, layers)
    if site == "resid_mid":
        model.check_site("attn_out")
    _try_once(model, f"the site {site!r}", partial(_site_problem, model, site))
    return site


def check_edges(model: Adapter, site: str) -> None:
    """Check that attention edges can be edited, and that they are the only path between tokens."""
    assert site in EDGE_SITES
    if others := other_mixers(model):
        raise AnchorlensError(
            f"{len(others)} of this model's {model.n_layers} layers pass information between "
            "tokens by a recurrence or a convolution, as state-space and linear-attention layers "
            "do. An edit to attention edges would not hide a token from them."
        )
    model.check_site(site)
    # An indexer starts to drop keys only in rows that are far longer than the trial's.
    if any(kind.__name__.endswith("Indexer") for kind in set().union(*_module_kinds(model))):
        raise AnchorlensError(_LEAKS)
    _try_once(model, "a knockout", partial(_leak, model))


def check_causal(model: Adapter) -> None:
    """Check that no token sees a later one."""
    _try_once(model, "a forward pass", partial(_look_ahead, model))


def check_left_padding(model: Adapter) -> None:
    """Check that the model's own forward pass takes no notice of padding before a row."""
    _try_once(model, "left padding", partial(_padding_problem, model))


def run_trials(model: Adapter) -> None:
    """Try every site and the edges now. What fails is refused only when it is used."""
    for site in TOKEN_SITES:
        with suppress(AnchorlensError):
            token_site(model, site)
    with suppress(AnchorlensError):
        check_edges(model, "scores")


def other_mixers(model: Adapter) -> list[int]:
    """The layers that mix tokens by other means than attention, instead of it or beside it."""
    return [
        layer
        for layer, kinds in enumerate(_module_kinds(model))
        if not kinds or any(issubclass(kind, nn.Conv1d) for kind in kinds)
    ]


def _module_kinds(model: Adapter) -> list[set[type]]:
    """The classes of the modules in each layer; none for a layer without attention."""
    if "kinds" not in model.findings:
        model.findings["kinds"] = [
            set() if getattr(block, "attn", None) is None else set(map(type, block.modules()))
            for block in model.model.blocks
        ]
    return model.findings["kinds"]


def _try_once(model: Adapter, name: str, trial: Callable[[], str | None]) -> None:
    """Raise the problem that a trial finds. A user's hooks must not see its tokens."""
    with model.exclusive():
        if name not in model.findings:
            if not model.needs_trials:
                return
            with model.without_foreign_hooks(), model.evaluating(), torch.no_grad():
                model.findings[name] = _outcome(name, trial)
        if problem := model.findings[name]:
            raise AnchorlensError(problem)


def _outcome(name: str, trial: Callable[[], str | None]) -> str | None:
    try:
        return trial()
    except Exception as error:  # An unknown architecture can fail in any way.
        if out_of_memory(error):
            raise
        return f"TransformerLens cannot run this model in a trial of {name} ({error!r:.200})."


def _rows(model: Adapter, differ: bool = True) -> Int[Tensor, "2 pos"]:
    """Two rows that are the same, or the same outside `_SPAN`."""
    tokens = torch.arange(300, 300 + _LENGTH).repeat(2, 1)
    tokens[1, _SPAN] += 17 * differ
    return tokens % model.cfg.d_vocab


def _logits(
    model: Adapter, tokens: Tensor, hooks: Sequence[Hook] = (), real: Tensor | None = None
) -> Float[Tensor, "row pos vocab"]:
    """Centred, since a shift of all the logits means nothing, and can dwarf the rest."""
    with model.attached(hooks):
        logits = model.forward(tokens, tokens >= 0 if real is None else real).float().cpu()
    return logits - logits.mean(-1, keepdim=True)


def _differ(model: Adapter, one: Tensor, other: Tensor) -> bool:
    """Beyond rounding: experts take their tokens in groups, so rows round differently."""
    return bool((one - other).norm() > model.rounding * one.norm())


def _everywhere(model: Adapter, site: str, change: Callable[..., Tensor | None]) -> list[Hook]:
    layers = [layer for layer in range(model.n_layers) if model.has_site(site, layer)]
    return [hook for layer in layers for hook in model.hooks(site, layer, change)]


def _look_ahead(model: Adapter) -> str | None:
    if _differ(model, *_logits(model, _rows(model))[:, : _SPAN.start]):
        return "This model's attention is bidirectional; it must be causal."
    return None


def _leak(model: Adapter) -> str | None:
    hidden = torch.zeros(_LENGTH, _LENGTH, dtype=torch.bool)
    hidden[_SPAN.stop :, _SPAN] = True
    hooks = _everywhere(model, "scores", lambda x: x.masked_fill(hidden.to(x.device), -torch.inf))
    if _differ(model, *_logits(model, _rows(model), hooks)[:, _SPAN.stop :]):
        return _LEAKS
    return None


def _padding_problem(model: Adapter) -> str | None:
    tokens = _rows(model, differ=False)
    real = torch.ones_like(tokens, dtype=torch.bool)
    tokens[1], real[1, :3] = tokens[1].roll(3), False
    logits = _logits(model, tokens, real=real)
    if _differ(model, logits[0, :-3], logits[1, 3:]):
        return "This model misreads padding on the left. Pad on the right: batch.keep('all') does."
    return None


def _site_problem(model: Adapter, site: str) -> str | None:
    heads = model.n_heads(site)
    expected, ndim = (2, _LENGTH, heads or model.cfg.d_model), 4 if heads else 3
    fits = set()

    def shift_second_row(x: Tensor) -> Tensor | None:
        fits.add(fit := x.shape[:3] == expected and x.ndim == ndim)
        return torch.stack([x[0], x[1].roll(1, -1) + 1]) if fit else None

    logits = _logits(model, _rows(model, differ=False), _everywhere(model, site, shift_second_row))
    lacks = f"This model has no site {site!r} that can be read and edited: "
    if fits != {True}:
        return lacks + f"its hook does not give a vector for each token{' and head' * bool(heads)}."
    if torch.equal(*logits):
        return lacks + "what its hook returns does not reach the output."
    if site == "resid_mid" and not _sublayers_add_up(model):
        return lacks + "its blocks do not simply add attention and the MLP to the residual stream."
    return None


def _sublayers_add_up(model: Adapter) -> bool:
    seen: dict[str, Tensor] = {}

    def keep(site: str, x: Tensor) -> None:
        seen[site] = x.float().cpu().view(-1, x.shape[-1])

    sites = ("resid_pre", "attn_out", "mlp_out", "resid_post")
    if not all(model.has_site(site, 0) for site in sites):
        return False
    _logits(model, _rows(model), [h for s in sites for h in model.hooks(s, 0, partial(keep, s))])
    added = seen["attn_out"] + seen["mlp_out"]
    return not _differ(model, added, seen["resid_post"] - seen["resid_pre"])
