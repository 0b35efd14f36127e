"""Schedules say at which layers each step of a sweep applies its edit."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from anchorlens.arguments import check_layers, flag, integer, integers
from anchorlens.errors import AnchorlensError


@dataclass(frozen=True)
class Schedule:
    """Says which layers each step of a sweep edits. There is one step for each layer.

    Args:
        name: The schedule's name in figures.
        edited: Takes a step's index and the number of layers, and returns the layers to edit.
        by_head: Split each step into one for each head.

    Raises:
        AnchorlensError: If `edited` is not a function.

    Example:
        >>> al.Schedule("from this layer up", lambda k, n_layers: range(k, n_layers)).layers(3)
        [(0, 1, 2), (1, 2), (2,)]
    """

    name: str
    edited: Callable[[int, int], Iterable[int]]
    by_head: bool = False

    def __post_init__(self) -> None:
        flag(self.by_head, "by_head")
        if not callable(self.edited):
            raise AnchorlensError(
                "A schedule takes a function from a step and the number of layers to the layers "
                "that the step edits, such as lambda k, n_layers: range(k, n_layers)."
            )

    def layers(self, n_layers: int) -> list[tuple[int, ...]]:
        """Returns the layers that each step edits, in a model of `n_layers`."""
        steps = (integers(self.edited(k, n_layers), "A step's layers") for k in range(n_layers))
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
