"""Schedules say at which layers each step of a sweep applies its edit."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from anchorlens.arguments import check_layers, flag, instance, integer, integers, one_of
from anchorlens.errors import AnchorlensError


@dataclass(frozen=True)
class Schedule:
    """Says which layers each step of a sweep edits. There is one step for each layer.

    Args:
        name: The schedule's name in figures.
        edited: Takes a step's index and the number of layers, and returns the layers to edit.
        by_head: Split each step into one for each head.
        by_position: Split each step into one for each token of the edit's `anchor`, or of its
            `queries`. `each_position` sets this.
        by_layer: If false, only the last step is made, and the result has no layer axis.

    Raises:
        AnchorlensError: If `edited` is not a function.

    Example:
        >>> al.Schedule("from this layer up", lambda k, n_layers: range(k, n_layers)).layers(3)
        [(0, 1, 2), (1, 2), (2,)]
    """

    name: str
    edited: Callable[[int, int], Iterable[int]]
    by_head: bool = False
    by_position: Literal["anchor", "queries"] | None = None
    by_layer: bool = True

    def __post_init__(self) -> None:
        flag(self.by_head, "by_head")
        flag(self.by_layer, "by_layer")
        one_of(self.by_position, "by_position", [None, "anchor", "queries"])
        if not callable(self.edited):
            raise AnchorlensError(
                "A schedule takes a function from a step and the number of layers to the layers "
                "that the step edits, such as lambda k, n_layers: range(k, n_layers)."
            )

    def layers(self, n_layers: int) -> list[tuple[int, ...]]:
        """Returns the layers that each step edits, in a model of `n_layers`."""
        indices = range(n_layers) if self.by_layer else [n_layers - 1] * n_layers
        steps = (integers(self.edited(k, n_layers), "A step's layers") for k in indices)
        return [check_layers(layers, n_layers) for layers in steps]


def each_layer() -> Schedule:
    """Returns the schedule in which step k edits layer k.

    Example:
        >>> al.each_layer().layers(3)
        [(0,), (1,), (2,)]
    """
    return Schedule("each layer", lambda k, _: [k])


def window(width: int) -> Schedule:
    """Returns the schedule in which step k edits `width` layers centred on k.

    Windows are clipped at both ends of the model. An even window has one more layer below k.

    Raises:
        AnchorlensError: If `width` is not a positive integer.

    Example:
        >>> al.window(3).layers(4)
        [(0, 1), (0, 1, 2), (1, 2, 3), (2, 3)]
    """
    below = integer(width, "A window's width in layers", least=1) // 2
    return Schedule(
        f"window of {width} layers",
        lambda k, n: range(max(0, k - below), min(n, k - below + width)),
    )


def cumulative() -> Schedule:
    """Returns the schedule in which step k edits layers 0 to k.

    Example:
        >>> al.cumulative().layers(3)
        [(0,), (0, 1), (0, 1, 2)]
    """
    return Schedule("cumulative", lambda k, _: range(k + 1))


def each_head() -> Schedule:
    """Returns the schedule in which each step edits one head of one layer.

    At the sites `k` and `v`, these are the key-value heads.

    Example:
        >>> edit = al.Ablate("answer.before.last", "z")
        >>> al.sweep(model, batch[0], edit, al.LogProb("answer"), al.each_head()).effect.shape
        torch.Size([1, 12, 12])
    """
    return Schedule("each head", lambda k, _: [k], by_head=True)


def all_layers() -> Schedule:
    """Returns the schedule with one step, which edits every layer. The result has no layer axis.

    Use it to compare strengths or positions alone. An edit that is held to some layers with
    `edit.at` applies only there. A readout with a layer axis keeps that axis.

    Example:
        >>> edits = {s: al.Rescale("subject", None, s) for s in (0, 0.5, 2)}
        >>> curve = al.sweep(model, batch, edits, al.LogProb("answer"), al.all_layers())
        >>> curve.axes, curve.effect.shape
        (('strength',), torch.Size([3, 3]))
    """
    return Schedule("all layers at once", lambda _, n_layers: range(n_layers), by_layer=False)


def each_position(schedule: Schedule | None = None, *, queries: bool = False) -> Schedule:
    """Make the schedule in which step (p, k) edits the anchor's p-th token at layer k.

    The result is `[example, position, layer]`, and is labelled with the tokens. It is NaN where a
    row's anchor has no p-th token. The anchor of `a + b` is the tokens of either. That of
    `Knockout` and `Rescale` is their keys: step p edits only the edges to the p-th key, and a key
    that has no such edge gives NaN too.

    Args:
        schedule: The layers of each step; by default `each_layer()`. Causal tracing uses a
            `window`.
        queries: For edits to attention edges, take the queries one at a time instead. Those that
            come before every key have no edge, and are left out.

    Returns:
        The schedule.

    Raises:
        AnchorlensError: If `schedule` is not a schedule.

    Example:
        >>> edit = al.Ablate("subject", "mlp_out")
        >>> curve = al.sweep(model, batch, edit, al.LogProb("answer"), al.each_position())
        >>> curve.effect.shape, curve.tokens.tolist()
        (torch.Size([3, 2, 12]), [[' Peru', None], [' Japan', None], [' New', ' Zealand']])
    """
    example = "Write each_position() or each_position(window(5)). The edit names the anchor."
    inner = each_layer() if schedule is None else instance(schedule, "schedule", Schedule, example)
    name = f"each {'query' if flag(queries, 'queries') else 'position'}"
    name += " and layer" if schedule is None else f", {inner.name}"
    return replace(inner, name=name, by_position="queries" if queries else "anchor")
