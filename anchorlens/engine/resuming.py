"""Lets the edited passes of the plain route take what has not changed from the untouched pass.

Each is still the model's ordinary forward pass, on whole rows. Only parts that hold no hook are
affected, and only where their input is exactly what it was, so no hook can see a difference:

1. A block whose whole input is unchanged returns its untouched output.
2. An MLP runs only on the tokens whose input has changed.
3. Above the user's last hook, it also leaves out padding, and tokens after the last that is read.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from anchorlens.models import Adapter
from anchorlens.models.adapters.skipping import around_mlp, has_hooks, on_tokens
from anchorlens.models.modules import overridden


class UntouchedPass:
    """The inputs and outputs of blocks and MLPs. Make one pass `recording`, then others `reusing`.

    Args:
        model: A model that has passed the self-check, so its blocks keep no state of their own.
        altered: The layers in which a hook may alter the untouched pass itself.
        watched: How many of the first layers have a user's hook in them or above them.
        needed: The tokens that a readout depends on.
    """

    def __init__(
        self,
        model: Adapter,
        altered: Collection[Any],
        watched: int,
        needed: Bool[Tensor, "row pos"],
    ) -> None:
        self.model, self.altered, self.watched, self.needed = model, altered, watched, needed
        self._blocks: dict[int, tuple[Tensor, Tensor]] = {}
        self._mlps: dict[int, tuple[Tensor, Tensor]] = {}

    def recording(self) -> Any:
        """Keep what the pass inside this block computes."""
        return self._wrapped(self._record_block, partial(_record, self._mlps))

    def reusing(self) -> Any:
        """Skip what the pass inside this block would compute again."""
        return self._wrapped(self._reuse_block, self._reuse_mlp)

    @contextmanager
    def _wrapped(self, block: Callable[..., Any], mlp: Callable[..., Any]) -> Iterator[None]:
        blocks = enumerate(self.model.model.blocks)
        with ExitStack() as stack:
            methods = {b: {"forward": partial(block, k, b.forward)} for k, b in blocks}
            stack.enter_context(overridden(methods))
            for layer in range(self.model.n_layers):
                stack.enter_context(around_mlp(self.model, layer, partial(mlp, layer)))
            yield

    def _record_block(self, layer: int, forward: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if layer in self.altered:
            return forward(x, *args, **kwargs)
        return _record(self._blocks, layer, lambda x: forward(x, *args, **kwargs), x)

    def _reuse_block(self, layer: int, forward: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if layer in self._blocks and not has_hooks(self.model.model.blocks[layer]):
            before, output = self._blocks[layer]
            if torch.equal(x, before):
                return _copied(output)
        return forward(x, *args, **kwargs)

    def _reuse_mlp(self, layer: int, mlp: Callable[[Tensor], Any], x: Tensor) -> Any:
        before, output = self._mlps.get(layer, (None, None))
        if before is None or not isinstance(output, Tensor):
            return mlp(x)
        changed = (x != before).any(-1).cpu()
        return on_tokens(changed if layer < self.watched else changed & self.needed, output, mlp, x)


def _record(kept: dict[int, Any], layer: int, forward: Callable[[Tensor], Any], x: Tensor) -> Any:
    before, output = x.clone(), forward(x)
    kept[layer] = before, _copied(output)
    return output


def _copied(output: Any) -> Any:
    """A hook may write to its activation in place. Beside it, a block may return its pattern."""
    if isinstance(output, Tensor):
        return output.clone()
    return (output[0].clone(), *[None] * (len(output) - 1))
