"""The direct paths from a model's heads and residual stream to its logits.

Once a norm's scale is known for a token, the norm is an affine map. So a logit is a direction in
the residual stream plus a bias, and that direction can be carried back to each head's output.
"""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from anchorlens.errors import AnchorlensError
from anchorlens.models.adapters.base import Adapter
from anchorlens.models.adapters.checks import (
    centred,
    logits_differ,
    run_trial,
    token_site,
    trial_logits,
    unequal_rows,
)
from anchorlens.models.adapters.hooked import HookedAdapter
from anchorlens.models.adapters.precision import float32_from
from anchorlens.models.measured import NORM_AFTER_ATTENTION, Norm, affine_map

_Directions = Float[Tensor, "token d_model"]
_Numbers = Float[Tensor, " token"]


class DirectPaths:
    """Carries directions back from the logits of a model. All arithmetic is in fp32."""

    def __init__(self, model: Adapter) -> None:
        self.model, self.cfg = model, model.cfg
        self._hooked = isinstance(model, HookedAdapter)
        # Our calls of single modules are no part of a pass, so users' hooks must not see them.
        self._unhooked = model.without_foreign_hooks if model.has_foreign_hooks() else nullcontext
        if (unembedding := _unembedding(model)) is None:
            raise AnchorlensError(
                "Direct attribution needs the unembedding's matrix, but this model's is offloaded, "
                "quantised or has a LoRA. Keep it in memory as a plain layer, or merge the LoRA."
            )
        self._weight, self._bias = unembedding
        adapter = None if self._hooked else model.model.adapter
        self._scale = getattr(adapter, "output_logits_scale", lambda: 1.0)()

    def logits(
        self, final: _Directions, ids: Int[Tensor, "side token"]
    ) -> tuple[Float[Tensor, "side token d_model"], Float[Tensor, "side token"]]:
        """Directions and biases, such that `final · direction + bias` are the logits of `ids`.

        `final` is the last layer's output. The logits are those before any soft cap.
        """
        rows = self._scale * self._weight[ids].detach().to(final)
        directions, biases = self._through(getattr(self.model.model, "ln_final", None), final, rows)
        if self._bias is not None:
            biases = biases + self._scale * self._bias[ids].detach().to(final)
        return directions, biases

    def heads(
        self, layer: int, z: Float[Tensor, "token head d_head"], direction: _Directions
    ) -> tuple[Float[Tensor, "token head"], _Numbers]:
        """How far each head of a layer moves the stream along `direction`, and its biases do."""
        block, device = self.model.model.blocks[layer], direction.device
        weight, bias = (x.detach().to(z) for x in self._output_projection(block.attn, z))
        direction = direction.to(z) * getattr(block, "residual_contribution_scale", 1.0)
        shift = torch.zeros(len(z), device=z.device)
        if (norm := self._norm_after_attention(block)) is not None:
            direction, shift = self._through(norm, z.flatten(1) @ weight + bias, direction)
        shares = (z * (direction @ weight.T).view_as(z)).sum(-1)
        return shares.to(device), (shift + direction @ bias).to(device)

    def _output_projection(
        self, attention: Any, z: Float[Tensor, "token head d_head"]
    ) -> tuple[Float[Tensor, "d_heads d_model"], Float[Tensor, " d_model"]]:
        if self._hooked:
            return attention.W_O.flatten(0, 1), attention.b_O
        like = z.new_empty(0, dtype=self.model.embedding.dtype)
        with self._unhooked():
            return affine_map(attention.o.original_component, z.shape[1] * z.shape[2], like)

    def _norm_after_attention(self, block: Any) -> nn.Module | None:
        if self._hooked and self.cfg.original_architecture in NORM_AFTER_ATTENTION:
            return block.ln1
        return block._modules.get("ln1_post")

    def _through(
        self, norm: nn.Module | None, x: _Directions, after: Float[Tensor, "*side token d_model"]
    ) -> tuple[Float[Tensor, "*side token d_model"], Float[Tensor, "*side token"]]:
        """Directions and biases, such that `x · direction + bias` is `norm(x) · after`."""
        if norm is None:
            return after, after.new_zeros(after.shape[:-1])
        with self._unhooked(), float32_from([norm]), torch.no_grad():
            measured = Norm.of(norm, x.new_zeros(x.shape[-1]))
        return measured.as_direction(x, after), after @ measured.bias


def _unembedding(model: Adapter) -> tuple[Float[Tensor, "vocab d_model"], Tensor | None] | None:
    """The weight and the bias, if the unembedding is nothing but those."""
    if isinstance(model, HookedAdapter):
        return model.model.W_U.T, model.model.b_U
    head = model.model.unembed.original_component
    return (head.weight, head.bias) if type(head) is nn.Linear and not head.weight.is_meta else None


def n_logits(model: Adapter) -> int:
    """How many logits the model gives, which may be more than its tokenizer has tokens."""
    unembedding = _unembedding(model)
    return model.cfg.d_vocab if unembedding is None else len(unembedding[0])


def can_pick_logits(model: Adapter) -> bool:
    """Whether `pick_logits` gives the model's logits. A user's hook might change them."""
    return _unembedding(model) is not None and not model.has_foreign_hooks()


def pick_logits(
    model: Adapter, hidden: _Directions, ids: Int[Tensor, "side token"]
) -> Float[Tensor, "side token"]:
    """A few of the logits that `Adapter.unembed` would give, without computing the rest."""
    weight, bias = _unembedding(model)  # type: ignore[misc]
    if (norm := getattr(model.model, "ln_final", None)) is not None:
        with float32_from([norm]):
            hidden = norm(hidden[None].to(weight.device))[0]
    logits = (weight[ids].to(hidden) * hidden).sum(-1)
    logits = logits if bias is None else logits + bias[ids].to(hidden)
    if isinstance(model, HookedAdapter):
        return soft_capped(model, logits)
    return model.model.adapter.apply_output_logits_transform(logits)


def soft_capped(model: Adapter, logits: Float[Tensor, " *shape"]) -> Float[Tensor, " *shape"]:
    """The logits after the model's soft cap, if it has one."""
    cap = getattr(model.cfg, "output_logits_soft_cap", None) or 0
    return cap * torch.tanh(logits / cap) if cap > 0 else logits


def has_mlps(model: Adapter) -> bool:
    """Whether the blocks have MLPs. Some toy models have only attention."""
    return not getattr(model.cfg, "attn_only", False)


def check_unembedding(model: Adapter) -> None:
    """Check that the logits are the last layer's output, put through `Adapter.unembed`."""
    token_site(model, "resid_post")
    run_trial(model, "its final norm and unembedding", _unembedding_problem)


def check_direct_paths(model: Adapter) -> None:
    """Check that a logit is a sum over the embedding, the heads, the MLPs and the biases."""
    check_unembedding(model)
    for site in _sites(model):
        token_site(model, site)
    DirectPaths(model)  # An error of its own says more than that of a failed trial.
    run_trial(model, "direct attribution", _direct_path_problem)


def _sites(model: Adapter) -> list[str]:
    return ["resid_pre", "z", "attn_out", *(["mlp_out"] if has_mlps(model) else []), "resid_post"]


def _trace(model: Adapter, sites: list[str]) -> tuple[dict[tuple[str, int], Tensor], Tensor]:
    """Some sites' activations at each layer, and the centred logits, for a few tokens."""
    seen: dict[tuple[str, int], Tensor] = {}

    def keep(site: str, layer: int, x: Tensor) -> None:
        # Mixtures of experts may have merged the rows and the positions already.
        seen[site, layer] = x.flatten(0, 1).clone() if x.ndim > 2 else x.clone()

    places = [(site, layer) for site in sites for layer in range(model.n_layers)]
    hooks = [hook for place in places for hook in model.hooks(*place, partial(keep, *place))]
    return seen, trial_logits(model, unequal_rows(), hooks).flatten(0, 1)


def _unembedding_problem(model: Adapter) -> str | None:
    seen, expected = _trace(model, ["resid_post"])
    with model.head_in_float32():
        found = model.unembed(seen["resid_post", model.n_layers - 1]).float().cpu()
    if logits_differ(model, expected, centred(found)):
        return (
            "This model's logits are not just its last layer's output, normalised and unembedded. "
            "So they cannot be computed from another layer, or split among its components."
        )
    return None


def _direct_path_problem(model: Adapter) -> str | None:
    seen, logits = _trace(model, _sites(model))
    paths, refusal = DirectPaths(model), "Direct attribution would not add up in this model: "
    final = seen["resid_post", model.n_layers - 1].float()
    ids = torch.stack([logits.argmax(-1), logits.argmin(-1)])
    directions, biases = paths.logits(final, ids)
    found = soft_capped(model, (directions * final).sum(-1) + biases)
    if logits_differ(model, logits.amax(-1) - logits.amin(-1), (found[0] - found[1]).cpu()):
        return f"{refusal}its final norm and unembedding are not linear at a fixed scale."

    stream = seen["resid_pre", 0].float()
    for layer in range(model.n_layers):
        # Along the output of attention itself, any error shows in proportion to that output.
        attn_out = seen["attn_out", layer].float()
        shares, bias = paths.heads(layer, seen["z", layer].float(), attn_out)
        if logits_differ(model, attn_out.square().sum(-1), shares.sum(-1) + bias):
            return f"{refusal}the attention output of layer {layer} is not a sum over its heads."
        added = attn_out + (seen["mlp_out", layer] if has_mlps(model) else 0)
        before, stream = stream.to(added), seen["resid_post", layer].float()
        if logits_differ(model, stream, before + added):
            return (
                f"{refusal}layer {layer} does not simply add attention and the MLP to the stream."
            )
    return None
