"""A user's own function of some activations, as an edit."""

from dataclasses import KW_ONLY, dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from anchorlens.arguments import takes
from anchorlens.edits.base import Edit
from anchorlens.edits.heads import HeadSelection, NeuronSelection, store_selections
from anchorlens.edits.tokens import TokenFunction, Where, token_change
from anchorlens.engine.changes import Change, Context
from anchorlens.errors import AnchorlensError
from anchorlens.tokens.anchors import AnchorLike

_MIXES_TOKENS = (
    "This Transform's function mixes tokens, as x - x.mean(0) does. Which tokens come together "
    "depends on batching, so treat each on its own. Compute a mean beforehand with "
    "read(model, batch, Activations(...)). To look it up with where.row, which holds numbers from "
    "batch.rows, first set batch = batch.numbered()."
)


@dataclass(frozen=True)
class Transform(Edit):
    """Your own edit: pass an anchor's activations through a function.

    Args:
        anchor: The tokens to edit.
        function: Takes `[token, d_model]` activations (`[token, head, d_head]` at a site with
            heads, and `[token, neuron]` at `mlp_post`) and a `Where`, and returns their
            replacement. It must treat each token on its own, since which tokens come together
            depends on batching. A few extra calls check that.
        site: Where to edit.
        heads: As for `Knockout`. The function is given all heads, and only these are replaced.
        neurons: The same for neurons, as for `Ablate`.

    Raises:
        AnchorlensError: If the function does not take two arguments. When it is applied, if the
            function returns another shape, or if its result for one token depends on the others.

    Example:
        >>> double = al.Transform("subject", lambda x, where: 2 * x, "mlp_out")
        >>> outputs = al.Activations("mlp_out", "subject", layers=[3])
        >>> doubled = al.read(model, batch, outputs, edit=double, layers=3)
        >>> torch.allclose(doubled, 2 * al.read(model, batch, outputs), atol=1e-3)
        True
    """

    anchor: AnchorLike
    function: TokenFunction
    site: str = "resid_pre"
    _: KW_ONLY
    heads: HeadSelection = None
    neurons: NeuronSelection = None

    def __post_init__(self) -> None:
        store_selections(self)
        takes(self.function, "Transform's second argument", "x, where")

    @property
    def label(self) -> str:
        return f"Transform of {self.site} at {self.anchor}"

    def changes(self, context: Context) -> list[Change]:
        checked_layers: set[int] = set()

        def replace(x: Tensor, where: Where) -> Tensor:
            where = Where(where.layer, context.batch.rows[where.row], where.index)
            given = x.clone()
            new = self._call(given, where)
            # A function that only looks at the activations has nothing to check.
            if where.layer not in checked_layers and not (new is given and torch.equal(new, x)):
                checked_layers.add(where.layer)
                self._check_tokens_are_independent(x.detach(), new.detach(), where)
            return new

        return [
            token_change(
                context, self.anchor, self.site, self.heads, lambda _: replace, neurons=self.neurons
            )
        ]

    def _call(self, x: Float[Tensor, "token ..."], where: Where) -> Float[Tensor, "..."]:
        new = self.function(x, where)
        if not isinstance(new, Tensor) or new.shape not in (x.shape, x.shape[1:], x[:1].shape, ()):
            got = f"shape {list(new.shape)}" if isinstance(new, Tensor) else repr(new)[:40]
            raise AnchorlensError(
                f"A Transform's function must return a tensor of the shape that it was given, "
                f"{list(x.shape)}, not {got}."
            )
        return new

    @torch.no_grad()
    def _check_tokens_are_independent(self, x: Tensor, new: Tensor, where: Where) -> None:
        """The last token must get the same result alone, and among much larger and smaller ones."""
        token, expected = x[-1:], new.expand_as(x)[-1]
        larger, smaller = 3 * token.roll(1, -1) + 1, -token.flip(-1) / 4
        with torch.random.fork_rng(devices=[x.device] if x.is_cuda else [], device_type="cuda"):
            for tokens, at in [(token, 0), (torch.cat([larger, token, smaller, smaller]), 1)]:
                places = (index[-1].repeat(len(tokens)) for index in (where.row, where.index))
                try:
                    found = self._call(tokens.clone(), Where(where.layer, *places))
                except Exception:  # The user will see this error if such tokens really come.
                    continue
                if _differ(expected, found.expand_as(tokens)[at], x.dtype):
                    # A function that draws random numbers cannot be checked.
                    if _differ(expected, self._call(x.clone(), where).expand_as(x)[-1], x.dtype):
                        return
                    raise AnchorlensError(_MIXES_TOKENS)


def _differ(one: Tensor, other: Tensor, dtype: torch.dtype) -> bool:
    """Whether they differ beyond rounding. A product rounds differently with other rows."""
    one, other = (x.float().nan_to_num(1e9, 1e9, -1e9) for x in (one, other))
    return bool((one - other).norm() > max(1e-3, 4 * torch.finfo(dtype).eps) * one.norm())
