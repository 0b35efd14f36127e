"""Readouts of what the model holds at each layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from anchorlens import ops
from anchorlens.arguments import check_layers, integer
from anchorlens.errors import AnchorlensError
from anchorlens.models import Adapter, token_site
from anchorlens.readouts.base import Reading, Readout
from anchorlens.tokens.anchors import Anchor, AnchorLike
from anchorlens.tokens.batch import Batch

#: A tensor or a numpy array.
AnyArray: TypeAlias = Any


@dataclass(frozen=True)
class Activations(Readout):
    """The mean activation over an anchor's tokens: `[example, layer, d_model]`.

    Args:
        site: Where to read. At `z`, `k` and `v` the heads are concatenated.
        anchor: The tokens to average over.
        layers: The layers to read; by default all. They come in the model's order.

    Example:
        >>> al.read(model, batch, al.Activations("resid_post", "subject", layers=[0, 6])).shape
        torch.Size([3, 2, 768])
    """

    site: str
    anchor: AnchorLike
    layers: Sequence[int] | None = None
    probabilistic = False

    @property
    def per_layer(self) -> bool:
        return True

    def source(self, model: Adapter) -> tuple[str, tuple[int, ...]]:
        layers = check_layers(self.layers, model.n_layers)
        return token_site(model, self.site, layers), layers

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        return batch.mask(self.anchor)

    def measure(self, reading: Reading) -> Float[Tensor, "row d_model"]:
        return reading.mean(reading.values).flatten(1)


@dataclass(frozen=True, eq=False)
class Probes(Readout):
    """A linear probe for each layer l: `sigmoid(weight[l]·x + bias[l])`.

    As a readout it gives probabilities, `[example, layer]`. At step k, a sweep reads the probe of
    layer k. You can also call it on stored activations. `fit_probes` returns one.

    Args:
        weight: The direction of each layer's probe, as a tensor or a numpy array.
        bias: The bias of each layer's probe.
        site: Where x is read.
        anchor: x is the mean activation over these tokens.

    Raises:
        AnchorlensError: If the shapes do not match each other, the model or the activations.

    Example:
        >>> probes = al.Probes(torch.zeros(12, 768), torch.zeros(12), "mlp_out", "answer")
        >>> al.read(model, batch, probes).shape
        torch.Size([3, 12])
        >>> al.read(model, batch, probes.at(6))
        tensor([0.5000, 0.5000, 0.5000])
    """

    weight: Float[AnyArray, "layer d_model"]
    bias: Float[AnyArray, " layer"]
    site: str = "mlp_out"
    anchor: AnchorLike = Anchor("exact_answer").last

    def __post_init__(self) -> None:
        for name in ("weight", "bias"):
            object.__setattr__(self, name, torch.as_tensor(getattr(self, name)))
        if self.weight.ndim != 2 or self.bias.shape != self.weight.shape[:1]:
            raise AnchorlensError(
                "Probes take weight [layer, d_model] and bias [layer], "
                f"not {list(self.weight.shape)} and {list(self.bias.shape)}."
            )

    def __call__(self, x: Float[AnyArray, "*batch layer d_model"]) -> Float[Tensor, "*batch layer"]:
        return self.logits(x).sigmoid()

    def logits(self, x: Float[AnyArray, "*batch layer d_model"]) -> Float[Tensor, "*batch layer"]:
        """Returns the log-odds for stored activations `x`."""
        if (x := torch.as_tensor(x)).shape[-2:] != self.weight.shape:
            raise AnchorlensError(
                f"These probes read activations that end in [layer, d_model] = "
                f"{list(self.weight.shape)}, not {list(x.shape)}."
            )
        return ops.probe_logits(x, self.weight, self.bias)

    def at(self, layer: int) -> Readout:
        """Returns the probe of one `layer` as a readout. Every step of a sweep then reads it."""
        return _ProbeAt(self, *check_layers(integer(layer, "layer"), len(self.weight)))

    def __repr__(self) -> str:
        return f"Probes({len(self.weight)} layers, {self.site} at {self.anchor})"

    @property
    def label(self) -> str:
        return "probe probability"

    @property
    def per_layer(self) -> bool:
        return True

    def source(self, model: Adapter) -> tuple[str, tuple[int, ...]]:
        expected = [model.n_layers, model.width(token_site(model, self.site))]
        if list(self.weight.shape) != expected:
            raise AnchorlensError(
                f"These probes have shape {list(self.weight.shape)}, "
                f"but this model's {self.site} needs {expected}."
            )
        return self.site, tuple(range(model.n_layers))

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        return batch.mask(self.anchor)

    def measure(self, reading: Reading) -> Float[Tensor, " row"]:
        x, layer = reading.mean(reading.values).flatten(1), [reading.layer]
        return ops.probe_logits(x[:, None], self.weight[layer], self.bias[layer])[:, 0].sigmoid()


@dataclass(frozen=True)
class _ProbeAt(Readout):
    probes: Probes
    layer: int

    @property
    def label(self) -> str:
        return f"probability from the probe at layer {self.layer}"

    def source(self, model: Adapter) -> tuple[str, tuple[int, ...]]:
        return self.probes.source(model)[0], (self.layer,)

    def tokens(self, batch: Batch) -> Bool[Tensor, "batch pos"]:
        return self.probes.tokens(batch)

    def measure(self, reading: Reading) -> Float[Tensor, " row"]:
        return self.probes.measure(reading)
