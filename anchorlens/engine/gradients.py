"""A backward pass that can be run again after it has run out of memory."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from anchorlens.engine.workload import PlainRouteNeeded


def require_no_nan(gradients: Iterable[Tensor | None]) -> None:
    """After a packed backward pass, where one row's NaN reaches the gradients of the others."""
    if any(gradient is not None and gradient.isnan().any() for gradient in gradients):
        raise PlainRouteNeeded


def add_gradients(loss: Tensor, packed: bool) -> None:
    """`loss.backward()`, except that a pass which fails leaves every gradient as it was."""
    earlier = [(leaf, leaf.grad) for leaf in _leaves(loss)]
    for leaf, _ in earlier:
        leaf.grad = None
    finished = False
    try:
        # The caller's own graph is needed again for the next micro-batch.
        loss.backward(retain_graph=True)
        if packed:
            require_no_nan(leaf.grad for leaf, _ in earlier)
        finished = True
    finally:
        for leaf, old in earlier:
            if not finished or leaf.grad is None:
                leaf.grad = old
            elif old is not None:
                leaf.grad = old.add_(leaf.grad)


def _leaves(loss: Tensor) -> list[Tensor]:
    """The tensors in which a backward pass from `loss` accumulates gradients."""
    seen: set[Any] = set()
    level = {loss.grad_fn} - {None}
    while level:
        seen |= level
        level = {parent for node in level for parent, _ in node.next_functions} - seen - {None}  # type: ignore[union-attr]
    return [node.variable for node in seen if hasattr(node, "variable")]
