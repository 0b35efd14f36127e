"""Lets the edited passes of the plain route take what has not changed from the untouched pass.

Each is still the model's ordinary forward pass, on whole rows. Only parts that hold no hook are
affected, and only where their input is exactly what it was, so no hook can see a difference:

1. A block whose whole input is unchanged returns its untouched output.
2. An MLP, or a projection of attention, runs only on the tokens whose input has changed.
3. Above the user's last hook, those also leave out the tokens after the last that is read.
"""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor, nn

from anchorlens.models import Adapter
from anchorlens.models.adapters.hook_calls import in_the_pass_only
from anchorlens.models.adapters.skipping import around, has_hooks, mlp_of, on_tokens, projections_of
from anchorlens.models.modules import overridden

#: About how many vectors of the residual stream's width are kept for each token and layer.
KEPT_VECTORS = 12


class UntouchedPass:
    """The inputs and outputs of a model's parts. Make one pass `recording`, then others `reusing`.

    Args:
        model: A model that has passed the self-check, so its blocks keep no state of their own.
        altered: The layers in which a hook may alter the untouched pass itself.
        watched: How many of the first layers have a user's hook in them or above them.
        needed: The tokens that a readout depends on.
        room: How many numbers may be kept. The blocks have the first claim on that.
    """

    def __init__(
        self,
        model: Adapter,
        altered: Collection[Any],
        watched: int,
        needed: Bool[Tensor, "row pos"],
        room: int,
    ) -> None:
        self._kept: dict[nn.Module, tuple[Tensor, Any]] = {}
        self._finite = True
        self._recording: dict[nn.Module, dict[str, Any]] = {}
        self._reusing: dict[nn.Module, dict[str, Any]] = {}
        vectors = room // (needed.numel() * model.cfg.d_model)
        for layer, block in enumerate(model.model.blocks):
            if layer not in altered and 2 * layer < vectors:
                forward = block.forward
                self._recording |= in_the_pass_only(block, partial(self._record, block, forward))
                self._reusing |= in_the_pass_only(block, partial(self._reuse_block, block, forward))
            # Most passes go through the last layers, so those are kept if not all can be.
            if (KEPT_VECTORS - 2) * (model.n_layers - layer) + 2 * model.n_layers <= vectors:
                wanted = torch.ones_like(needed) if layer < watched else needed
                for part in [*mlp_of(model, layer), *projections_of(model, layer)]:
                    self._recording |= around(part, partial(self._record, part))
                    self._reusing |= around(part, partial(self._reuse_tokens, part, wanted))

    def recording(self) -> AbstractContextManager[None]:
        """Keep what the pass inside this block computes."""
        return overridden(self._recording)

    def reusing(self) -> AbstractContextManager[None]:
        """Skip what the pass inside this block would compute again."""
        return overridden(self._reusing)

    def _record(self, part: nn.Module, forward: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        before, output = x.clone(), forward(x, *args, **kwargs)
        self._kept[part] = before, _copied(output)
        self._finite &= not isinstance(output, Tensor) or bool(output.isfinite().all())
        return output

    def _reuse_block(
        self, block: nn.Module, forward: Any, x: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        before, output = self._kept.get(block, (None, None))
        if before is not None and torch.equal(x, before) and not has_hooks(block):
            return _copied(output)
        return forward(x, *args, **kwargs)

    def _reuse_tokens(
        self, part: nn.Module, wanted: Tensor, forward: Callable[[Tensor], Any], x: Tensor
    ) -> Any:
        before, output = self._kept.get(part, (None, None))
        if before is None or not isinstance(output, Tensor) or x.shape[:2] != wanted.shape:
            return forward(x)
        changed = (x != before).any(-1).cpu()
        # No mask stops a NaN, so one that a step removes must not be left at the later tokens.
        return on_tokens(changed & wanted if self._finite else changed, output, forward, x)


def _copied(output: Any) -> Any:
    """A hook may write to its activation in place. Beside it, a block may return its pattern."""
    if isinstance(output, Tensor):
        return output.clone()
    return (output[0].clone(), *[None] * (len(output) - 1))
