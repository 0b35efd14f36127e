"""The parameters of a block's norms and linear layers, found by calling them.

Families differ in how they store these, and a layer may be quantised, offloaded or have a LoRA.
"""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

# TransformerLens 3.9 calls the norm after attention `ln1` in these, which have none before it.
NORM_AFTER_ATTENTION = ("Olmo2ForCausalLM", "Olmo3ForCausalLM")
# A norm's epsilon is lost beside the square of the first, and is near that of the second. Both are
# exact in every dtype.
_LARGE, _SMALL = 2.0**7, 2.0**-9


@dataclass(frozen=True)
class Norm:
    """A LayerNorm or an RMSNorm. Its methods leave out the bias, which cancels in a difference."""

    gain: Float[Tensor, " d_model"]
    bias: Float[Tensor, " d_model"]
    eps: float
    centres: bool

    @classmethod
    def of(cls, module: nn.Module, like: Float[Tensor, " d_model"]) -> "Norm":
        """Measure a module, since families differ in how they store their gain and epsilon."""
        signs = torch.ones(len(like))
        signs[1::2] = -1
        inputs = torch.stack([0 * signs, signs.abs(), _LARGE * signs, _SMALL * signs]).to(like)
        outputs = module(inputs[None])[0].float()
        constant, large, small = outputs[1:] - outputs[0]
        centres = bool(constant.norm() < large.norm() / 2)
        signs = (signs - signs.mean() if centres else signs).to(large.device)
        variance, shrunk = float(signs.square().mean()), float(small.norm() / large.norm())
        eps = max(0.0, variance * _SMALL**2 * (shrunk**-2 - 1))
        return cls(large * variance**0.5 / signs, outputs[0], eps, centres)

    def __call__(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return self._standardized(x)[0] * self.gain

    def slope(
        self, x: Float[Tensor, "token d_model"], change: Float[Tensor, "token head d_model"]
    ) -> Float[Tensor, "token head d_model"]:
        """The first-order effect on the output of each change to `x`."""
        return self._through_jacobian(x, change.clone()).mul_(self.gain)

    def backward(
        self, x: Float[Tensor, "token d_model"], gradient: Float[Tensor, "token head d_model"]
    ) -> Float[Tensor, "token head d_model"]:
        """Take each gradient at the output back to `x`."""
        return self._through_jacobian(x, gradient * self.gain)

    def as_direction(
        self, x: Float[Tensor, "token d_model"], after: Float[Tensor, "*side token d_model"]
    ) -> Float[Tensor, "*side token d_model"]:
        """The direction whose product with `x` equals that of `after` with this norm of `x`."""
        direction = after * self.gain
        if self.centres:
            direction = direction - direction.mean(-1, keepdim=True)
        # An edit may leave an input of zeros, whose scale is infinite if there is no epsilon.
        return direction * self._standardized(x)[1].nan_to_num(posinf=0)

    def _standardized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = x - x.mean(-1, keepdim=True) if self.centres else x
        scale = (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return x * scale, scale

    def _through_jacobian(self, x: Tensor, vectors: Tensor) -> Tensor:
        """Multiply in place by the Jacobian of `_standardized`, which is symmetric."""
        unit, scale = self._standardized(x[:, None])
        if self.centres:
            vectors -= vectors.mean(-1, keepdim=True)
        return vectors.addcmul_(vectors @ unit.mT, unit, value=-1 / x.shape[-1]).mul_(scale)


def affine_map(
    module: Any, d_in: int, like: Tensor
) -> tuple[Float[Tensor, "d_in d_out"], Float[Tensor, " d_out"]]:
    """The matrix and the bias of a linear layer whose inputs are like `like`."""
    if (kind := type(module).__name__) in ("Linear", "Conv1D") and not module.weight.is_meta:
        weight = (module.weight.T if kind == "Linear" else module.weight).detach().float()
        bias = weight.new_zeros(weight.shape[1]) if module.bias is None else module.bias
        return weight, bias.detach().float()
    outputs = module(torch.eye(d_in + 1, d_in).to(like)[None])[0].float()
    return outputs[:-1] - outputs[-1], outputs[-1]
