"""What each head reads from the residual stream and writes to it, which circuits need to know.

A block computes all its heads from one input and adds up their outputs, so no hook shows either for
a single head. `LayerHeads` works them out from the block's own norms and projections. It gives only
differences, which are added to what the block itself computes. `decompose` checks on first use that
they reproduce the model, and refuses a model in which they do not.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from anchorlens.errors import AnchorlensError, out_of_memory
from anchorlens.models.adapters.base import Adapter
from anchorlens.models.adapters.checks import recurrent_layers
from anchorlens.models.direct_paths import has_mlps
from anchorlens.models.measured import NORM_AFTER_ATTENTION, Norm, affine_map

#: The sites through which a head reads the residual stream.
HEAD_INPUTS = ("q", "k", "v")

# Two rows with no token in common. These ids lie past the special tokens of many vocabularies.
_TRIAL_TOKENS = (range(300, 306), range(319, 325))


class LayerHeads:
    """The attention heads of one layer. All results are in fp32, on the device of the layer."""

    def __init__(self, model: Adapter, layer: int) -> None:
        block = model.model.blocks[layer]
        self._model, self._parts = model, block._modules
        self._scale: float = getattr(block, "residual_contribution_scale", 1.0)
        self._attention: Any = self._parts["attn"]
        self._before, self._after = "ln1", "ln1_post"
        if (
            "ln1_post" not in self._parts
            and model.cfg.original_architecture in NORM_AFTER_ATTENTION
        ):
            self._before, self._after = "", "ln1"
        self._norms: dict[str, Norm] = {}

    # Reading.

    def input_change(
        self,
        site: str,
        resid: Float[Tensor, "token d_model"],
        change: Float[Tensor, "token #head d_model"],
        heads: slice = slice(None),
    ) -> Float[Tensor, "token head d_head"]:
        """How q, k or v changes if each head reads the stream `resid` plus its own `change`."""
        norm, change = self._norm(self._before, resid), change.to(resid.device)
        if norm:
            change = norm(resid.float()[:, None] + change) - norm(resid.float()[:, None])
        return _by_head(change, self._weight(site, resid)[heads])

    def input_gradient(
        self,
        site: str,
        resid: Float[Tensor, "token d_model"],
        gradient: Float[Tensor, "token head d_head"],
    ) -> Float[Tensor, "token head d_model"]:
        """Take the gradient at each head's q, k or v back to the stream that it was read from."""
        back = _by_head(gradient.float(), self._weight(site, resid).mT)
        norm = self._norm(self._before, resid)
        return norm.backward(resid.float(), back) if norm else back

    # Writing.

    @property
    def add_up(self) -> bool:
        """Whether the heads' outputs are simply added to the stream, with no norm after them."""
        return self._parts.get(self._after) is None

    def outputs(self, z: Float[Tensor, "token head d_head"]) -> Float[Tensor, "token head d_model"]:
        """Each head's share of the output projection, without its bias."""
        return _by_head(z.float(), self._weight("o", z))

    def output(self, z: Float[Tensor, "token head d_head"]) -> Float[Tensor, "token d_model"]:
        """The sum of `outputs`."""
        return z.float().flatten(1) @ self._weight("o", z).flatten(0, 1)

    def output_change(
        self, z: Float[Tensor, "token _ d_head"], change: Float[Tensor, "token n d_model"]
    ) -> Float[Tensor, "token n d_model"]:
        """How `attn_out` changes with each change to the output projection's result for `z`."""
        if not (norm := self._norm(self._after, z)):
            return change
        projected = self._projected(z)[:, None]
        return norm(projected + change.to(z.device)) - norm(projected)

    def output_slope(
        self, z: Float[Tensor, "token _ d_head"], change: Float[Tensor, "token n d_model"]
    ) -> Float[Tensor, "token n d_model"]:
        """`output_change` to first order."""
        norm = self._norm(self._after, z)
        return norm.slope(self._projected(z), change) if norm else change

    # The block's own parts. Bridged modules are called beneath their hook points.

    def _norm(self, name: str, like: Tensor) -> Norm | None:
        module = _unbridged(self._parts.get(name))
        if module is None or isinstance(module, nn.Identity):
            return None
        if name not in self._norms:
            with torch.no_grad():
                self._norms[name] = Norm.of(module, like.new_zeros(self._model.cfg.d_model))
        return self._norms[name]

    def _projected(self, z: Tensor) -> Tensor:
        if (module := self._projection("o")) is None:
            return self.output(z) + self._attention.b_O.detach()
        return module(z.flatten(1)[None])[0].float()

    def _projection(self, name: str) -> Any:
        """The module of q, k, v or o. `HookedTransformer` has none, and holds only weights."""
        return _unbridged(self._attention._modules.get(name))

    @torch.no_grad()
    def _weight(self, name: str, like: Tensor) -> Float[Tensor, "head d_in d_out"]:
        cfg = self._model.cfg
        if (module := self._projection(name)) is None:
            weight = getattr(self._attention, f"W_{name.upper()}")
            # Grouped keys and values are repeated for each query head.
            return weight[:: cfg.n_heads // (self._model.n_heads(name) or cfg.n_heads)].float()
        if name == "o":
            weight = affine_map(module, self._model.width("z"), like)[0].unflatten(
                0, (cfg.n_heads, -1)
            )
            return weight if self._scale == 1 else weight * self._scale
        return (
            affine_map(module, cfg.d_model, like)[0].unflatten(1, (-1, cfg.d_head)).transpose(0, 1)
        )


def _unbridged(module: Any) -> Any:
    return getattr(module, "original_component", module)


def _by_head(
    x: Float[Tensor, "token #head d_in"], weight: Float[Tensor, "head d_in d_out"]
) -> Float[Tensor, "token head d_out"]:
    return (x.transpose(0, 1) @ weight).transpose(0, 1)


@dataclass(frozen=True)
class Decomposition:
    """A model as components that read the residual stream and add to it.

    Attributes:
        heads: The heads of each layer.
        has_mlp: Whether its blocks have an MLP.
        parallel: Whether an MLP reads the block's input, and so not the heads of its own layer.
    """

    heads: Sequence[LayerHeads]
    has_mlp: bool
    parallel: bool


def decompose(model: Adapter) -> Decomposition:
    """The components of a model, or an error that says why it has none."""
    with model.exclusive():
        if "decomposition" not in model.findings:
            model.findings["decomposition"] = _problem(model)
    if problem := model.findings["decomposition"]:
        raise AnchorlensError(f"This model cannot be split into edges between heads. {problem}")
    return _decomposition(model)


def _decomposition(model: Adapter) -> Decomposition:
    heads = [LayerHeads(model, layer) for layer in range(model.n_layers)]
    parallel = bool(getattr(model.cfg, "parallel_attn_mlp", False))
    return Decomposition(heads, has_mlps(model), parallel)


def _problem(model: Adapter) -> str | None:
    if layers := recurrent_layers(model):
        return f"Its layers {layers} mix tokens by a recurrence or a convolution."
    try:
        with model.without_foreign_hooks(), model.evaluating(), torch.no_grad():
            _check(model, _decomposition(model))
    except AnchorlensError as error:
        return str(error)
    except Exception as error:  # An unknown architecture can fail in any way.
        if out_of_memory(error):
            raise
        return f"Its norms or projections are of an unknown kind ({error!r:.200})."
    return None


def _check(model: Adapter, parts: Decomposition) -> None:
    """Predict one row's activations from another's, and then give both rows the same inputs."""
    inputs = [*HEAD_INPUTS, *(["mlp_in"] if parts.has_mlp else [])]
    outputs = ["attn_out", *(["mlp_out"] if parts.has_mlp else [])]
    sites = ["resid_pre", *inputs, "z", *outputs, "resid_post"]
    for site in sites:
        model.token_site(site)
    free, copied = _trace(model, sites, ()), _trace(model, sites, inputs)

    def require(found: Tensor, expected: Tensor, problem: str) -> None:
        found, expected = (x.float().cpu().flatten(1) for x in (found, expected))
        # Token by token, since the first is often far larger. Two rows' roundings add up.
        if not ((found - expected).norm(dim=1) <= 2 * model.rounding * expected.norm(dim=1)).all():
            raise AnchorlensError(f"In layer {layer}, {problem}.")

    for layer, (heads, x, y) in enumerate(zip(parts.heads, free, copied, strict=True)):
        one, other = x["resid_pre"]
        for site in HEAD_INPUTS:
            change = heads.input_change(site, one, (other.float() - one)[:, None])
            require(x[site][0] + change, x[site][1], f"{site} is not a projection of the stream")
        one, other = x["z"]
        change = heads.output_change(one, heads.output(other.float() - one)[:, None])[:, 0]
        problem = "what attention adds to the stream is not the projection of its heads"
        require(x["attn_out"][0] + change, x["attn_out"][1], problem)
        total = sum(y[site][1].float().cpu() for site in ("resid_pre", *outputs))
        following = copied[layer + 1]["resid_pre"] if layer + 1 < len(copied) else y["resid_post"]
        problem = "the block does not simply add attention and the MLP to the stream"
        require(torch.as_tensor(total), following[1], problem)
        problem = "attention reads the stream by other ways than q, k and v"
        require(y["attn_out"][0], y["attn_out"][1], problem)
        if parts.has_mlp:
            stream = x["resid_pre"][0] + (0 if parts.parallel else x["attn_out"][0])
            require(stream, x["mlp_in"][0], "the MLP does not read the stream")
            require(y["mlp_out"][0], y["mlp_out"][1], "the MLP depends on more than its input")


def _trace(model: Adapter, sites: Sequence[str], copied: Sequence[str]) -> list[dict[str, Tensor]]:
    """Each layer's activations for two rows. At the sites `copied`, both get the first row's."""
    trace: list[dict[str, Tensor]] = [{} for _ in range(model.n_layers)]

    def record(seen: dict[str, Tensor], site: str, x: Tensor) -> Tensor | None:
        seen[site] = x
        return torch.stack([x[0], x[0]]) if site in copied else None

    hooks = [
        hook
        for layer, seen in enumerate(trace)
        for site in sites
        for hook in model.hooks(site, layer, partial(record, seen, site))
    ]
    tokens = torch.tensor(_TRIAL_TOKENS) % model.cfg.d_vocab
    with model.attached(hooks):
        model.run_layers(tokens, torch.ones_like(tokens, dtype=torch.bool), model.n_layers)
    if missing := {site for seen in trace for site in sites if site not in seen}:
        raise AnchorlensError(f"Some of its layers never reach the site {min(missing)!r}.")
    return trace
