"""Checks that a model can do what is asked of it. Each raises an error that gives the reason.

A model's structure settles most of this, and needs no weights. The rest is settled by a trial: one
forward pass on a few tokens, whose result is cached. Trials are needed because a bridge offers hook
points even where an edit would be lost or misread.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from anchorlens.errors import AnchorlensError, out_of_memory
from anchorlens.models.adapters.base import Adapter, Hook
from anchorlens.models.adapters.sites import TOKEN_SITES
from anchorlens.models.modules import is_instance

# A trial changes or hides the tokens of `_SPAN`. Some tokens come before those, and some after.
_LENGTH, _SPAN = 8, slice(2, 5)
# Any ids would serve. These lie past the special and byte tokens that open many vocabularies.
_TOKENS, _OTHER_SPAN = range(300, 300 + _LENGTH), range(319, 322)
_N_PADDING = 3

BIDIRECTIONAL = "This model's attention is bidirectional; it must be causal."
_NO_SITE = "This model has no site {!r} that can be read and edited: {}."
_DEAD_HOOK = "what its hook returns does not reach the output"
_LEAKS = (
    "In this model, tokens that are hidden from attention still reach later ones by another path, "
    "so an edit to attention edges would not do what it says."
)


def token_site(model: Adapter, site: str, layers: Sequence[int] | None = None) -> str:
    """Check that a site's activations can be read and edited token by token. Returns `site`."""
    model.token_site(site, layers)
    if site == "resid_mid":
        model.check_site("attn_out")
    run_trial(model, f"the site {site!r}", partial(_site_problem, site=site))
    return site


def check_edges(model: Adapter, site: str) -> None:
    """Check that attention edges can be edited, and that they are the only path between tokens."""
    if others := recurrent_layers(model):
        raise AnchorlensError(
            f"{len(others)} of this model's {model.n_layers} layers pass information between "
            "tokens by a recurrence or a convolution, as state-space and linear-attention layers "
            "do. An edit to attention edges would not hide a token from them."
        )
    model.check_site(site)
    if _has_indexer(model):  # It reads every token.
        raise AnchorlensError(_LEAKS)
    run_trial(model, "a knockout", _knockout_problem)


def check_pattern(model: Adapter, layers: Sequence[int] | None = None) -> None:
    """Check that attention patterns can be overwritten."""
    model.check_site("pattern", layers)
    run_trial(model, "the site 'pattern'", _pattern_problem)


def check_causal(model: Adapter) -> None:
    """Check that no token sees a later one."""
    run_trial(model, "a forward pass", _causality_problem)


def check_left_padding(model: Adapter) -> None:
    """Check that the model's own forward pass ignores padding before a row."""
    run_trial(model, "left padding", _padding_problem)


def own_cache_works(model: Adapter) -> bool:
    """Whether passes with the model's own KV cache give the logits of a pass over whole rows."""
    try:
        run_trial(model, "its KV cache", _cache_problem, always=True)
    except AnchorlensError:
        return False
    return not _has_indexer(model)


def can_pick_tokens(model: Adapter) -> bool:
    """Whether `Adapter.logits_at` gives the model's logits, as long as no hook looks at those."""
    # A method of the user's may look at positions. Ours only keeps a wrapped model up to date.
    if "forward" in vars(model.model) and not is_instance(model.model.forward, "SyncedForward"):
        return False
    try:
        run_trial(model, "unembedding some tokens", _picking_problem, always=True)
    except AnchorlensError:
        return False
    return True


def run_trials(model: Adapter) -> None:
    """Run the trials of all sites and of a knockout now. A failure is raised on first use."""
    for site in TOKEN_SITES:
        with suppress(AnchorlensError):
            token_site(model, site)
    with suppress(AnchorlensError):
        check_edges(model, "scores")
    with suppress(AnchorlensError):
        check_pattern(model)


def recurrent_layers(model: Adapter) -> list[int]:
    """The layers that mix tokens by a recurrence or a convolution, with or without attention."""
    return [
        layer
        for layer, classes in enumerate(_module_classes(model))
        if not classes or any(issubclass(kind, nn.Conv1d) for kind in classes)
    ]


def _has_indexer(model: Adapter) -> bool:
    """Whether attention is sparse. No trial shows its effects, which begin in far longer rows."""
    return any(kind.__name__.endswith("Indexer") for kind in set().union(*_module_classes(model)))


def _module_classes(model: Adapter) -> list[set[type]]:
    """The classes of the modules in each layer. A layer without attention has an empty set."""
    if "classes" not in model.findings:
        model.findings["classes"] = [
            set() if getattr(block, "attn", None) is None else set(map(type, block.modules()))
            for block in model.model.blocks
        ]
    return model.findings["classes"]


def run_trial(
    model: Adapter, name: str, trial: Callable[[Adapter], str | None], always: bool = False
) -> None:
    """Raise the problem that a trial finds. It runs once, and the user's hooks do not see it.

    A model whose hook points can be trusted needs no trial, unless `always` is set.
    """
    with model.exclusive():
        if name not in model.findings and (always or model.needs_trials):
            try:
                with model.without_foreign_hooks(), model.evaluating(), torch.no_grad():
                    model.findings[name] = trial(model)
            except Exception as error:  # An unknown architecture can fail in any way.
                if out_of_memory(error):
                    raise
                model.findings[name] = (
                    f"TransformerLens cannot run this model in a trial of {name} ({error!r:.200})."
                )
        if problem := model.findings.get(name):
            raise AnchorlensError(problem)


def _causality_problem(model: Adapter) -> str | None:
    before_span = trial_logits(model, unequal_rows())[:, : _SPAN.start]
    return BIDIRECTIONAL if logits_differ(model, *before_span) else None


def _knockout_problem(model: Adapter) -> str | None:
    cut = torch.zeros(_LENGTH, _LENGTH, dtype=torch.bool)
    cut[_SPAN.stop :, _SPAN] = True
    hooks = _in_all_layers(model, "scores", lambda x: x.masked_fill(cut.to(x.device), -torch.inf))
    after_span = trial_logits(model, unequal_rows(), hooks)[:, _SPAN.stop :]
    return _LEAKS if logits_differ(model, *after_span) else None


def _pattern_problem(model: Adapter) -> str | None:
    shapes = set()

    def zero_second_row(x: Tensor) -> Tensor:
        shapes.add(x.shape)
        return torch.cat([x[:1], 0 * x[1:]])

    logits = trial_logits(model, _equal_rows(), _in_all_layers(model, "pattern", zero_second_row))
    if shapes != {(2, model.cfg.n_heads, _LENGTH, _LENGTH)}:
        return _NO_SITE.format("pattern", "its hook does not give a weight for each query and key")
    return _NO_SITE.format("pattern", _DEAD_HOOK) if torch.equal(*logits) else None


def _padding_problem(model: Adapter) -> str | None:
    tokens = _equal_rows()
    real = torch.ones_like(tokens, dtype=torch.bool)
    tokens[1], real[1, :_N_PADDING] = tokens[1].roll(_N_PADDING), False
    logits = trial_logits(model, tokens, real=real)
    if logits_differ(model, logits[0, :-_N_PADDING], logits[1, _N_PADDING:]):
        return "This model misreads padding on the left. Pad on the right: batch.keep('all') does."
    return None


def _cache_problem(model: Adapter) -> str | None:
    """One row is padded on the left. Its last two tokens run one at a time."""
    tokens = _equal_rows() % model.cfg.d_vocab
    real, cache = torch.ones_like(tokens, dtype=torch.bool), model.new_cache(len(tokens))
    whole = trial_logits(model, tokens[:1])[0]
    tokens[1], real[1, :_N_PADDING] = tokens[1].roll(_N_PADDING), False
    for start, stop in pairwise([0, _LENGTH - 2, _LENGTH - 1, _LENGTH]):
        found = model.next_logits(tokens[:, start:stop], real[:, :stop], cache).float().cpu()
        expected = whole[[stop - 1, stop - 1 - _N_PADDING]]
        if not found.isfinite().all() or logits_differ(model, expected, centred(found)):
            return "With its own KV cache, this model gives other logits."
    return None


def _picking_problem(model: Adapter) -> str | None:
    tokens = unequal_rows() % model.cfg.d_vocab
    real, read = torch.ones_like(tokens, dtype=torch.bool), torch.zeros_like(tokens).bool()
    read[:, _SPAN] = True
    found = centred(model.logits_at(tokens, real, read).float().cpu())
    differs = logits_differ(model, trial_logits(model, tokens)[read], found)
    return "This model's logits depend on which tokens are unembedded." if differs else None


def _site_problem(model: Adapter, site: str) -> str | None:
    heads = model.n_heads(site)
    leading_axes: tuple[int, ...]
    leading_axes, ndim = (2, _LENGTH, heads or model.width(site)), 4 if heads else 3
    if site == "q":  # Some families compute a gate with the queries, and the hook holds both.
        leading_axes += (model.cfg.d_head,)
    shapes_fit = []

    def change_second_row(x: Tensor) -> Tensor | None:
        shapes_fit.append(x.shape[: len(leading_axes)] == leading_axes and x.ndim == ndim)
        return torch.stack([x[0], x[1].roll(1, -1) + 1]) if shapes_fit[-1] else None

    logits = trial_logits(model, _equal_rows(), _in_all_layers(model, site, change_second_row))
    if not shapes_fit or not all(shapes_fit):
        each = "token and head" if heads else "token"
        why = f"its hook does not give a vector of the same size for each {each}"
    elif torch.equal(*logits):
        why = _DEAD_HOOK
    elif site == "resid_mid" and not _sublayers_add_up(model):
        why = "its blocks do not simply add attention and the MLP to the residual stream"
    elif site == "mlp_in" and not _reaches_only_mlp(model):
        why = "an edit there would change the residual stream as well as the MLP's input"
    else:
        return None
    return _NO_SITE.format(site, why)


def _sublayers_add_up(model: Adapter) -> bool:
    """Whether resid_post is resid_pre plus the outputs of attention and the MLP, in layer 0."""
    sites = ("resid_pre", "attn_out", "mlp_out", "resid_post")
    if not all(model.has_site(site, 0) for site in sites):
        return False
    seen: dict[str, Tensor] = {}

    def keep(site: str, x: Tensor) -> None:
        seen[site] = x.float().cpu().view(-1, x.shape[-1])

    hooks = [hook for site in sites for hook in model.hooks(site, 0, partial(keep, site))]
    trial_logits(model, unequal_rows(), hooks)
    added = seen["attn_out"] + seen["mlp_out"]
    return not logits_differ(model, added, seen["resid_post"] - seen["resid_pre"])


def _reaches_only_mlp(model: Adapter) -> bool:
    """Whether an edit to mlp_in is undone by putting back the MLP's output."""
    edit = _in_all_layers(model, "mlp_in", lambda x: torch.stack([x[0], x[1].roll(1, -1) + 1]))
    undo = _in_all_layers(model, "mlp_out", lambda x: torch.stack([x[0], x[0]]))
    return not logits_differ(model, *trial_logits(model, _equal_rows(), edit + undo))


def _equal_rows() -> Int[Tensor, "2 pos"]:
    return torch.tensor([_TOKENS, _TOKENS])


def unequal_rows() -> Int[Tensor, "2 pos"]:
    """Two rows that differ only in `_SPAN`."""
    tokens = _equal_rows()
    tokens[1, _SPAN] = torch.tensor(_OTHER_SPAN)
    return tokens


def _in_all_layers(model: Adapter, site: str, change: Callable[..., Tensor | None]) -> list[Hook]:
    layers = [layer for layer in range(model.n_layers) if model.has_site(site, layer)]
    return [hook for layer in layers for hook in model.hooks(site, layer, change)]


def trial_logits(
    model: Adapter,
    tokens: Int[Tensor, "row pos"],
    hooks: Sequence[Hook] = (),
    real: Bool[Tensor, "row pos"] | None = None,
) -> Float[Tensor, "row pos vocab"]:
    """The centred logits of a trial."""
    real = torch.ones_like(tokens, dtype=torch.bool) if real is None else real
    with model.attached(hooks):
        logits = model.forward(tokens % model.cfg.d_vocab, real).float().cpu()
    return centred(logits)


def centred(logits: Float[Tensor, "*batch vocab"]) -> Float[Tensor, "*batch vocab"]:
    """A shift of all the logits means nothing, and can dwarf the rest."""
    return logits - logits.mean(-1, keepdim=True)


def logits_differ(
    model: Adapter, one: Float[Tensor, " *shape"], other: Float[Tensor, " *shape"]
) -> bool:
    """Whether they differ by more than rounding. Experts round a token by the group it is in."""
    return bool((one - other).norm() > model.rounding * one.norm())
