"""Turns changes into TransformerLens hooks, for either route."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from jaxtyping import Int
from torch import Tensor

from anchorlens.engine.changes import Apply, Change, wrapped
from anchorlens.engine.layout import Layout
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter, Hook
from anchorlens.models.adapters.hook_calls import call_as_hook, hook_depth
from anchorlens.models.adapters.sites import HOOK_NAMES
from anchorlens.readouts import LOGITS

#: The sites in the order in which a forward pass reaches them.
SITE_ORDER = [*HOOK_NAMES, LOGITS]

#: For each layer that an edit applies at, its sites and their functions.
PreparedEdit: TypeAlias = dict[int, list[tuple[str, Apply]]]
#: A site, and a function that returns a new activation for it, or `None` to leave it as it is.
SiteHook: TypeAlias = tuple[str, Callable[[Tensor], Tensor | None]]


def prepare(changes: Iterable[Change], rows: Int[Tensor, " row"]) -> PreparedEdit:
    """Make an edit ready for some rows. This is when their donors run."""
    prepared: PreparedEdit = {}
    senders = {}
    for change in changes:
        apply = change.prepare(rows)
        if path := change.path:
            if path not in senders:
                hooks, senders[path] = path.start()
                for site, layer, hook in hooks:
                    prepared.setdefault(layer, []).append((site, hook))
            apply = partial(senders[path], apply)
        for layer in change.layers:
            prepared.setdefault(layer, []).append((change.site, apply))
    return prepared


def site_hooks(edit: PreparedEdit, layout: Layout) -> list[SiteHook]:
    """The hooks of an edit for activations that have a given layout."""
    return [(site, wrapped(_apply, apply, layout)) for site, apply in edit.get(layout.layer, ())]


def _apply(apply: Apply, layout: Layout, activation: Tensor) -> Tensor:
    return apply(activation, layout)


def layer_hooks(model: Adapter, layer: int, hooks: Iterable[SiteHook]) -> list[Hook]:
    """The `fwd_hooks` for one layer, sorted by site. At one site they keep the order given."""
    ordered = sorted(hooks, key=lambda pair: SITE_ORDER.index(pair[0]))
    return [hook for site, function in ordered for hook in model.hooks(site, layer, function)]


@contextmanager
def must_fire(model: Adapter, hooks: Sequence[Hook]) -> Iterator[None]:
    """Attach hooks for one pass, and raise an error if the pass never reaches one of them.

    They leave alone the calls of the model's parts that other hooks, or they themselves, make.
    """
    waiting, depth = {name for name, _ in hooks}, hook_depth.get()

    def fire(name: str, function: Callable[..., Any], activation: Tensor, hook: Any) -> Any:
        if hook_depth.get() != depth:
            return None
        waiting.discard(name)
        return call_as_hook(function, activation, hook)

    with model.attached((name, partial(fire, name, function)) for name, function in hooks):
        yield
    if waiting:
        raise AnchorlensError(
            f"This model never runs {min(waiting)}, so it cannot be read or edited."
        )
