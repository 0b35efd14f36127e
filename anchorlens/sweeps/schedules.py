"""Schedules say at which layers each step of a sweep applies its edit."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from anchorlens.arguments import check_layers, flag, integer, integers
from anchorlens.errors import AnchorlensError


@dataclass(frozen=True)
class Schedule:
    """One step for each layer, or for each head of each layer.

    Args:
        name: Names the schedule in figures.
        edited: Given a step's layer and the number of layers, the layers that it edits.
        by_head: Whether each head has a step of its own.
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
        """The layers that each step edits."""
        steps = (integers(self.edited(k, n_layers), "A step's layers") for k in range(n_layers))
        return [check_layers(layers, n_layers) for layers in steps]


def each_layer() -> Schedule:
    """Step k edits layer k."""
    return Schedule("each layer", lambda k, _: [k])


def window(width: int) -> Schedule:
    """Step k edits `width` layers centred on k, clipped. An even window has one more below k."""
    below = integer(width, "A window's width in layers", least=1) // 2
    return Schedule(
        f"window of {width} layers",
        lambda k, n: range(max(0, k - below), min(n, k - below + width)),
    )


def cumulative() -> Schedule:
    """Step k edits layers 0 to k."""
    return Schedule("cumulative", lambda k, _: range(k + 1))


def each_head() -> Schedule:
    """Each step edits one head of one layer. At `k` and `v` these are the key-value heads."""
    return Schedule("each head", lambda k, _: [k], by_head=True)
