"""The result of a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from jaxtyping import Float, Shaped
from torch import Tensor

from anchorlens.arguments import flag, instance, integers, number, one_of, per_row
from anchorlens.errors import AnchorlensError, reraised_as
from anchorlens.sweeps import storage
from anchorlens.tokens.batch import chosen_rows

# pandas, SciPy and Plotly are imported on first use, so that a sweep does not wait for them.
if TYPE_CHECKING:
    from pandas import DataFrame
    from plotly.graph_objects import Figure

# The columns of `to_frame` and `summary` that are not axes.
_COLUMNS = ["example", "token", "baseline", "intervened", "effect"]
_COLUMNS += ["group", "value", "low", "high", "n"]
# How far rounding may carry a probability or its logarithm out of its range.
_SLACK = 1e-3


@dataclass(frozen=True, repr=False, eq=False)
class EffectCurve:
    """A readout without and with an edit, for each example and each step of a schedule.

    `curve[rows]` is the curve of some examples, by index, slice, list or mask.

    Attributes:
        baseline: The readout without the edit.
        intervened: The readout with it. It is NaN for a step that edits nothing, such as a position
            that a row's anchor lacks.
        axes: What follows the example axis. In this order, they are `anchor` or `strength` for a
            dict of edits, `position`, `layer`, `head`, and the readout's own axes.
        anchors: The names along the anchor axis.
        title: The edit and the schedule.
        label: The quantity that `effect` holds.
        gap: What the effect is divided by, if it is normalised.
        estimate: Whether `intervened` is a first-order estimate rather than a run.
        route: `engine` or `plain`.
        coordinates: The values along each other axis that does not simply count from 0, such as
            the strengths.
        tokens: In a sweep by position, the text of each edited token, or `None` for a gap. It has
            the curve's axes up to `position`.
        probabilistic: False if the readout is known to be neither a probability nor its logarithm.
        exponential: Whether `effect` is `exp(intervened - baseline) - 1`, as `relative` makes it.

    Example:
        >>> curve
        EffectCurve(Knockout of subject, window of 3 layers: change in log P(answer),
        3 examples × 12 layers)
        >>> list(curve.summary().columns)
        ['layer', 'value', 'low', 'high', 'n']
        >>> curve[[0, 2]].effect.shape
        torch.Size([2, 12])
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
    coordinates: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    tokens: Shaped[np.ndarray, "example *position"] | None = None
    probabilistic: bool = True
    exponential: bool = False

    @property
    def effect(self) -> Float[Tensor, "example *step"]:
        """`intervened - baseline`, divided by the gap if there is one."""
        change = self.intervened - self.baseline
        change = change.expm1() if self.exponential else change
        return change if self.gap is None else change / self.gap

    def __len__(self) -> int:
        return len(self.intervened)

    def __getitem__(self, rows: Any) -> "EffectCurve":
        if isinstance(rows, tuple | str):
            raise AnchorlensError(
                "curve[...] takes examples, as in curve[[0, 2]]. For one step, write "
                "curve.at(layer=3), or index curve.effect."
            )
        if not len(index := chosen_rows(rows, len(self))):
            raise AnchorlensError("That chooses no example, and a curve needs at least one.")
        numbers = tuple(self._levels()["example"][row] for row in index.tolist())
        part = self._taken(0, index.numpy())
        return replace(part, coordinates={**self.coordinates, "example": numbers})

    def at(self, **steps: Any) -> "EffectCurve":
        """Take one step along some axes, which the result then lacks.

        Args:
            **steps: For an axis, one of its values: an anchor's name, a strength or a layer.

        Returns:
            The curve along the other axes.

        Raises:
            AnchorlensError: If the curve has no such axis or value.

        Example:
            >>> edits = {s: al.Rescale("subject", None, s) for s in (0, 0.5, 2)}
            >>> strengths = al.sweep(model, batch, edits, al.LogProb("answer"))
            >>> strengths.axes, strengths.at(layer=9).axes
            (('strength', 'layer'), ('strength',))
        """
        curve = self
        for axis, given in steps.items():
            values = curve._levels()[one_of(axis, "axis", curve.axes)]
            place = _place(given, axis, values)
            name = values[place] if axis == "anchor" else f"{axis} {values[place]}"
            part = curve._taken(1 + curve.axes.index(axis), place)
            curve = replace(
                part,
                axes=tuple(other for other in curve.axes if other != axis),
                anchors=() if axis == "anchor" else curve.anchors,
                coordinates={a: kept for a, kept in curve.coordinates.items() if a != axis},
                tokens=None if axis == "position" else part.tokens,
                title=f"{curve.title}, {name}".removeprefix(", "),
            )
        return curve

    def relative(self) -> "EffectCurve":
        """Returns the curve whose effect is the relative change in probability, (p′ − p) / p.

        An effect of −0.6 means that the edit takes away 60% of an example's probability.

        Raises:
            AnchorlensError: If the readout is neither a log-probability nor a probability.

        Example:
            >>> before, after = curve.baseline.exp(), curve.intervened.exp()
            >>> torch.allclose(curve.relative().effect, (after - before) / before, atol=1e-5)
            True
        """
        known = self.baseline[~self.baseline.isnan()]
        probabilities = bool(((known >= 0) & (known <= 1 + _SLACK)).all())
        if not (self.probabilistic and (probabilities or (known <= _SLACK).all())):
            raise AnchorlensError(
                "A relative change in probability needs a sweep of log-probabilities or "
                f"probabilities, such as of LogProb('answer'). This curve holds {self.label}."
            )
        # A baseline of nothing but zeros is the logarithm of a certain answer.
        logarithms = not probabilities or not known.any()
        gap = None if logarithms else self.baseline.masked_fill(self.baseline == 0, torch.nan)
        label = "relative change in probability"
        return replace(self, label=label, gap=gap, exponential=logarithms)

    def to_frame(self) -> "DataFrame":
        """Returns a row for each example and step, with `baseline`, `intervened` and `effect`.

        In `curve[rows]`, an example keeps the number that it has in the whole curve.
        """
        from anchorlens.arrays import as_array
        from anchorlens.sweeps.tables import long_table

        columns = {n: as_array(getattr(self, n), n) for n in ("baseline", "intervened", "effect")}
        return long_table(self._levels(), columns, self.tokens)

    def summary(self, by: Any = None) -> "DataFrame":
        """Find the mean effect of each step, with a 95% band from a bootstrap over examples.

        Args:
            by: A label for each example, in their order. Each group is summarised on its own.

        Returns:
            A column for each axis, then `value`, `low`, `high` and `n`, which leaves out gaps.
            There is also a `group` with `by`, and a `token` in a sweep by position.

        Raises:
            AnchorlensError: If `by` lacks a label for an example.

        Example:
            >>> curve.summary(by=["short", "short", "long"]).groupby("group")["n"].max().to_dict()
            {'long': 1, 'short': 2}
        """
        from anchorlens.arrays import as_array
        from anchorlens.sweeps.tables import summarise

        levels = {axis: values for axis, values in self._levels().items() if axis != "example"}
        return summarise(levels, as_array(self.effect, "effect"), self.tokens, by)

    def plot(self, by: Any = None, *, lines: bool = False, x: str | None = None) -> "Figure":
        """Returns a Plotly figure of the mean effect. See `plots.plot_curve` for the arguments."""
        return plot_curve(self, by=by, lines=lines, x=x)

    def save(self, path: str | PathLike[str]) -> Path:
        """Write the curve to one safetensors file, which `load_curve` reads.

        Args:
            path: The file. One that is there already is replaced only once the new one is whole.

        Returns:
            The path of the file.

        Raises:
            AnchorlensError: If the file cannot be written.

        Example:
            >>> curve.save("knockout.safetensors").exists()
            True
        """
        saved = {entry.name: getattr(self, entry.name) for entry in fields(EffectCurve)}
        saved["tokens"] = None if self.tokens is None else self.tokens.tolist()
        if (path := _as_path(path)).is_dir():
            raise AnchorlensError(f"{path} is a folder. Name a file, such as 'curve.safetensors'.")
        storage.write(path, saved)
        return path

    def _levels(self) -> dict[str, Sequence[Any]]:
        """The values along each axis, the examples first."""
        if self.intervened.ndim != 1 + len(self.axes):
            raise AnchorlensError(f"This curve has more or fewer axes than it names: {self.axes}.")
        named = {"anchor": self.anchors, **self.coordinates}
        sizes = zip(("example", *self.axes), self.intervened.shape, strict=True)
        return {axis: named.get(axis) or range(size) for axis, size in sizes}

    def _taken(self, axis: int, index: Any) -> "EffectCurve":
        """The curve with its arrays indexed along one axis."""
        where, tokens = (*[slice(None)] * axis, index), self.tokens
        return replace(
            self,
            baseline=self.baseline[where],
            intervened=self.intervened[where],
            gap=None if self.gap is None else self.gap.expand_as(self.intervened)[where],
            tokens=tokens[where] if tokens is not None and axis < tokens.ndim else tokens,
        )

    def __repr__(self) -> str:
        shape = zip(("example", *self.axes), self.effect.shape, strict=False)
        sizes = " × ".join(f"{size} {axis}{'' if size == 1 else 's'}" for axis, size in shape)
        return f"EffectCurve({f'{_title(self)}: {self.label}'.removeprefix(': ')}, {sizes})"

    def _repr_mimebundle_(self, **options: Any) -> Any:
        drawable = 1 < self.effect.ndim == 1 + len(self.axes) <= 3 and "feature" not in self.axes
        return self.plot()._repr_mimebundle_(**options) if drawable else None


def as_curve(
    values: Any,
    *,
    label: str = "value",
    title: str = "",
    axes: Sequence[str] | None = None,
    layers: Sequence[int] | None = None,
) -> EffectCurve:
    """Make a curve of any result by example and layer, to summarise, plot or save it.

    Args:
        values: An `[example, layer]` or `[example, layer, head]` tensor or array, such as `read`
            returns. A dict of them adds an axis, as a dict of edits does.
        label: The name of the quantity.
        title: The figure's title.
        axes: The names of the axes after the first, if they are not `layer` and `head`.
        layers: The layers that the values are of, if they are not 0, 1, 2 and so on.

    Returns:
        A curve whose `effect` holds the values. Its baseline is zero.

    Raises:
        AnchorlensError: If the values have another number of axes, or of layers.

    Example:
        >>> norms = al.read(model, batch, al.Activations("resid_post", "subject")).norm(dim=-1)
        >>> al.as_curve(norms, label="norm").summary().shape
        (12, 5)
    """
    parts = list(values.values()) if isinstance(values, Mapping) else [values]
    tensors = [_as_tensor(part) for part in parts]
    if len(shapes := {tuple(tensor.shape) for tensor in tensors}) != 1:
        raise AnchorlensError(f"A dict needs results of one shape, not {sorted(shapes)}.")
    shape = shapes.pop()
    usual = ["layer", "head"][: max(1, len(shape) - 1)]
    names = usual if axes is None else [axes] if isinstance(axes, str) else per_row(axes, "axes")
    if len(shape) != 1 + len(names) or 0 in shape:
        raise AnchorlensError(
            f"The values have shape {list(shape)}, not [{', '.join(['example', *map(str, names)])}]"
            ". Reduce other axes first, as with .mean(-1), or name each in axes=."
        )
    levels: dict[str, tuple[Any, ...]] = {}
    if layers is not None:
        levels["layer"] = tuple(integers(layers, "layers"))
        size = shape[1 + names.index("layer")] if "layer" in names else 0
        if not size == len(levels["layer"]) == len(set(levels["layer"])):
            raise AnchorlensError(f"layers must name each of the {size} layers of the values once.")
    stacked = tensors[0]
    if isinstance(values, Mapping):
        axis, levels[axis] = dict_axis(list(values), None)
        names, stacked = [axis, *names], torch.stack(tensors, dim=1)
    return EffectCurve(
        torch.zeros_like(stacked),
        stacked,
        check_axes(names),
        anchors=levels.pop("anchor", ()),
        title=instance(title, "title", str, "Give it as text."),
        label=instance(label, "label", str, "Give it as text."),
        coordinates=levels,
        probabilistic=False,
    )


def load_curve(path: str | PathLike[str]) -> EffectCurve:
    """Read a curve that `curve.save` wrote. Nothing in the file is run as code.

    Args:
        path: The file.

    Returns:
        The curve.

    Raises:
        AnchorlensError: If the file is missing or damaged, holds no curve, or has a newer format.

    Example:
        >>> torch.equal(al.load_curve(curve.save("knockout.safetensors")).effect, curve.effect)
        True
    """
    saved = storage.read(_as_path(path))
    saved |= {name: tuple(saved[name]) for name in ("axes", "anchors")}
    saved["coordinates"] = {axis: tuple(values) for axis, values in saved["coordinates"].items()}
    saved["tokens"] = None if saved["tokens"] is None else np.array(saved["tokens"], dtype=object)
    return EffectCurve(**saved)


def plot_curve(
    curve: Any, *, by: Any = None, lines: bool = False, x: str | None = None
) -> "Figure":
    """Draw the mean effect of a sweep, or the mean of any result by example and layer.

    One axis gives a line with its 95% band. Two give a heat map on a scale that is centred on
    zero. Further axes give a panel for each of their values.

    Args:
        curve: An `EffectCurve`, or values that `as_curve` takes.
        by: A label for each example. Each group gets a line and a band, or a heat map of its own.
        lines: Draw a line for each anchor, strength or position instead of a heat map.
        x: Draw lines along this axis, such as `strength`. By default they run along the layers.

    Returns:
        A Plotly figure.

    Raises:
        AnchorlensError: If `lines` is asked of a sweep by head, if `by` lacks a label for an
            example, or if there would be too many panels.

    Example:
        >>> al.plots.plot_curve(curve).layout.title.text
        '...Knockout of subject...'
        >>> [line.name for line in curve.plot(by=["a", "b", "a"]).data if line.name]
        ['a', 'b']
    """
    from anchorlens.drawing.curves import draw_effects

    curve = curve if isinstance(curve, EffectCurve) else as_curve(curve)
    if not curve.axes:
        raise AnchorlensError("This curve has one step, so no axis to draw. See curve.summary().")
    if x is not None:
        one_of(x, "axis", curve.axes)
    elif flag(lines, "lines") and "head" in curve.axes and len(curve.axes) > 1:
        raise AnchorlensError(
            "A sweep by head is drawn as a heat map. Leave out lines=True, or add x='layer'."
        )
    return draw_effects(curve.summary(by), curve.axes, _title(curve), curve.label, lines, x)


def dict_axis(keys: Sequence[Any], name: str | None) -> tuple[str, tuple[Any, ...]]:
    """The name and the values of the axis that a dict adds. Keys that are numbers stay numbers."""
    plain = [key.item() if getattr(key, "ndim", None) == 0 else key for key in keys]
    numeric = all(isinstance(key, Real) and not isinstance(key, bool) for key in plain)
    if numeric:
        values = tuple(key if type(key) is int else number(key, "A dict's key") for key in plain)
    else:
        values = tuple(map(str, plain))  # type: ignore[arg-type]
    if len(set(values)) < len(values):
        raise AnchorlensError(f"Two keys of the dict read the same: {list(values)!r:.200}.")
    return ("strength" if numeric else "anchor") if name is None else name, values


def check_axes(names: Sequence[Any]) -> tuple[str, ...]:
    """Names that can each be a column of a curve's tables."""
    for place, name in enumerate(names):
        if not isinstance(name, str) or not name or name in (*_COLUMNS, *names[:place]):
            raise AnchorlensError(
                f"An axis cannot be named {name!r:.80}. Give it a name that no other axis or "
                "column of the curve has, such as 'factor'."
            )
    return tuple(names)


def _place(given: Any, axis: str, values: Sequence[Any]) -> int:
    """Where a value is along an axis. Negative layers, heads and positions count from the end."""
    if isinstance(values[0], str):
        return values.index(one_of(given if isinstance(given, str) else str(given), axis, values))
    value = number(given, axis)
    value += len(values) if isinstance(values, range) and value < 0 else 0
    distance = np.abs(np.array(values) - value)
    # A strength from a float32 tensor is not quite the number that the user types.
    if distance.min() > 1e-6 * abs(value):
        raise AnchorlensError(f"The curve has no {axis} {given}. It has {list(values)!r:.200}.")
    return int(distance.argmin())


def _as_tensor(values: Any) -> Float[Tensor, "..."]:
    from anchorlens.arrays import as_numbers

    if not isinstance(values, Tensor | list | tuple) and not hasattr(values, "__array__"):
        raise AnchorlensError(
            f"A {type(values).__name__} is not an array. Pass one result of sweep, attribute or "
            "read."
        )
    with reraised_as("The values are not an array of numbers", ValueError):
        return torch.tensor(as_numbers(values, "values").copy()).float()


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | PathLike):
        raise AnchorlensError(f"path must be the name of a file, not {path!r:.80}.")
    return Path(path).expanduser()


def _title(curve: EffectCurve) -> str:
    return f"{curve.title} (estimate)" if curve.estimate else curve.title
