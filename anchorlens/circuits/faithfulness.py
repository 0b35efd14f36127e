"""How much of a model's behaviour circuits of several sizes keep."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxtyping import Float
from torch import Tensor

from anchorlens.errors import AnchorlensError

if TYPE_CHECKING:
    from pandas import DataFrame
    from plotly.graph_objects import Figure

# A smaller gap between the batch and the donor may be only rounding.
_SMALLEST_GAP = 1e-5


@dataclass(frozen=True, repr=False, eq=False)
class Faithfulness:
    """The exact readout of circuits of several sizes. `Circuit.faithfulness` returns one.

    Faithfulness is `(circuit - empty) / (full - empty)`, of the means over the examples. It is 0
    for the donor's run and 1 for the batch's own. It passes 1 if a circuit leaves out edges that
    work against the readout.

    Attributes:
        sizes: The number of edges in each circuit.
        values: The readout for each example and circuit.
        full: The readout with every edge.
        empty: The readout with none.
        label: The readout's name.
        ablation: What was done to the edges outside a circuit. Report it with the curve, since
            mean or zero ablation would give another.

    Example:
        >>> work = model, batch[0], batch[1], al.LogitDiff(" Lima", " Tokyo")
        >>> curve = al.attribute_edges(*work).faithfulness(*work, sizes=[10, 32491])
        >>> curve.summary()["value"].round(2).tolist()[-1]
        1.0
        >>> curve.ablation
        "Every other edge takes its value from the donor's run of the same row, at every token."
    """

    sizes: tuple[int, ...]
    values: Float[Tensor, "example size"]
    full: Float[Tensor, " example"]
    empty: Float[Tensor, " example"]
    label: str
    ablation: str

    def __post_init__(self) -> None:
        if abs(self._gap) <= _SMALLEST_GAP:
            raise AnchorlensError(
                f"The mean {self.label} is the same for the batch and the donor, so faithfulness "
                "has no scale. The readout must ask the same question of both, and a donor that "
                "is the batch in another order needs one with an answer for each row."
            )

    @property
    def _gap(self) -> float:
        return float((self.full - self.empty).mean())

    def summary(self) -> "DataFrame":
        """Returns each size's faithfulness, with a 95% band over examples, and its mean readout."""
        import numpy as np
        import pandas as pd

        from anchorlens.stats import bootstrap_mean

        value = (self.values - self.empty[:, None]).mean(0) / self._gap
        # The gap varies with the examples too. To first order, a ratio's error is the mean of this.
        errors = self.values - self.empty[:, None] - value * (self.full - self.empty)[:, None]
        band = bootstrap_mean(value + errors / self._gap)
        columns = {name: np.asarray(getattr(band, name)) for name in ("value", "low", "high", "n")}
        return pd.DataFrame(
            {"edges": self.sizes, **columns, "readout": self.values.mean(0).numpy()}
        )

    def plot(self) -> "Figure":
        """Returns a Plotly figure of faithfulness against size, which names the ablation."""
        from anchorlens.drawing.graphs import draw_faithfulness

        return draw_faithfulness(self.summary(), f"Faithfulness for {self.label}", self.ablation)

    def __repr__(self) -> str:
        return f"Faithfulness({self.label} at {list(self.sizes)} edges. {self.ablation})"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        return self.plot()._repr_mimebundle_(**options)
