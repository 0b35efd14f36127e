"""The result of a sweep."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxtyping import Float
from torch import Tensor

from anchorlens.arguments import flag, instance
from anchorlens.errors import AnchorlensError

# pandas, SciPy and Plotly are imported on first use, so that a sweep does not wait for them.
if TYPE_CHECKING:
    from pandas import DataFrame
    from plotly.graph_objects import Figure


@dataclass(frozen=True, repr=False, eq=False)
class EffectCurve:
    """A readout without and with an edit, for each example and each step of a schedule.

    Attributes:
        baseline: The readout without the edit.
        intervened: The readout with it.
        axes: What follows the example axis: `layer`, with `anchor` before it if several edits were
            swept, and `head` after it in a sweep by head.
        anchors: The names along the anchor axis.
        title: The edit and the schedule.
        label: The quantity that `effect` holds.
        gap: What the effect is divided by, if it is normalised.
        estimate: Whether `intervened` is a first-order estimate rather than a run.
        route: `engine` or `plain`.

    Example:
        >>> curve
        EffectCurve(Knockout of subject, window of 3 layers: change in log P(answer),
        3 examples × 12 layers)
        >>> list(curve.summary().columns)
        ['layer', 'value', 'low', 'high', 'n']
    """

    baseline: Float[Tensor, "example *step"]
    intervened: Float[Tensor, "example *step"]
    axes: tuple[str, ...] = ("layer",)
    anchors: tuple[str, ...] = ()
    title: str = ""
    label: str = "effect"
    gap: Float[Tensor, "#example *#step"] | None = None
    estimate: bool = False
    route: str = "engine"

    @property
    def effect(self) -> Float[Tensor, "example *step"]:
        """`intervened - baseline`, divided by the gap if there is one."""
        change = self.intervened - self.baseline
        return change if self.gap is None else change / self.gap

    def to_frame(self) -> "DataFrame":
        """Returns a row for each example and step, with `baseline`, `intervened` and `effect`."""
        from anchorlens.arrays import as_array

        columns = {n: as_array(getattr(self, n), n) for n in ("baseline", "intervened", "effect")}
        return self._table(("example", *self.axes), columns)

    def summary(self) -> "DataFrame":
        """Returns the mean effect of each step, with a 95% band from a bootstrap over examples."""
        from anchorlens.stats import bootstrap_mean

        mean = bootstrap_mean(self.effect)
        return self._table(self.axes, {n: getattr(mean, n) for n in ("value", "low", "high", "n")})

    def plot(self) -> "Figure":
        """Returns a Plotly figure of the mean effect: a line with a band, or a heat map."""
        return plot_curve(self)

    def _table(self, axes: tuple[str, ...], columns: dict[str, Any]) -> "DataFrame":
        import pandas as pd

        if self.effect.ndim != 1 + len(self.axes):
            raise AnchorlensError("This readout gives a vector for each example. Use .effect.")
        sizes = next(iter(columns.values())).shape
        levels = [
            self.anchors if a == "anchor" else range(n) for a, n in zip(axes, sizes, strict=True)
        ]
        index = pd.MultiIndex.from_product(levels, names=axes)
        return pd.DataFrame({n: c.reshape(-1) for n, c in columns.items()}, index).reset_index()

    def __repr__(self) -> str:
        shape = zip(("example", *self.axes), self.effect.shape, strict=False)
        sizes = " × ".join(f"{size} {axis}{'' if size == 1 else 's'}" for axis, size in shape)
        return f"EffectCurve({_title(self)}: {self.label}, {sizes})"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        drawable = self.effect.ndim == 1 + len(self.axes) <= 3
        return self.plot()._repr_mimebundle_(**options) if drawable else None


def plot_curve(curve: EffectCurve, *, lines: bool = False) -> "Figure":
    """Draw the mean effect of a sweep.

    Args:
        curve: A sweep by layer gives a line with its 95% band. One by anchor and layer, or by
            layer and head, gives a heat map on a scale that is centred on zero.
        lines: Draw a sweep over anchors as one line for each anchor instead.

    Returns:
        A Plotly figure.

    Raises:
        AnchorlensError: If `lines` is asked of a sweep by head, or the readout gives vectors.

    Example:
        >>> al.plots.plot_curve(curve).layout.title.text
        '...Knockout of subject...'
    """
    from anchorlens.drawing.curves import draw_effects

    instance(curve, "curve", EffectCurve, "Pass one result of sweep or attribute.")
    if flag(lines, "lines") and "head" in curve.axes:
        raise AnchorlensError("A sweep by head is drawn as a heat map. Leave out lines=True.")
    return draw_effects(curve.summary(), _title(curve), curve.label, lines)


def _title(curve: EffectCurve) -> str:
    return f"{curve.title} (estimate)" if curve.estimate else curve.title
