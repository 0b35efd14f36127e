"""A figure's data as a table, and a figure as a file."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go
from plotly.basedatatypes import BaseFigure

from anchorlens.arguments import instance, number
from anchorlens.errors import AnchorlensError

_FORMATS = (".svg", ".png", ".pdf")
_FIGURE = "Pass a Plotly figure, such as curve.plot() or study.figure(name)."


def to_frame(figure: go.Figure) -> pd.DataFrame:
    """Returns the rows that a `figure` was drawn from, with NaN where it has a gap.

    Raises:
        AnchorlensError: If anchorlens did not draw the figure.

    Example:
        >>> curve = al.sweep(model, batch, al.Knockout("subject"), al.LogProb("answer"))
        >>> al.plots.to_frame(curve.plot()).columns.tolist()
        ['layer', 'value', 'low', 'high', 'n']
    """
    meta = instance(figure, "figure", BaseFigure, _FIGURE).layout.meta
    if not isinstance(meta, dict) or "table" not in meta:
        raise AnchorlensError("This figure holds no table: it was not drawn by anchorlens.")
    table = pd.DataFrame(meta["table"])
    return table.astype({name: float for name in table if table[name].isna().all()})


def save(
    figure: go.Figure,
    path: str | PathLike[str],
    *,
    width: int | None = None,
    height: int | None = None,
    scale: float = 2,
) -> Path:
    """Write a figure as SVG, PNG or PDF. Needs `anchorlens[export]` and Chrome or Chromium.

    Args:
        figure: Any Plotly figure.
        path: Its suffix chooses the format.
        width: In pixels. The default suits the number of panels.
        height: In pixels. The default is the figure's own.
        scale: The pixels of a PNG for each of those pixels.

    Returns:
        The path of the file.

    Raises:
        AnchorlensError: For another suffix, for a size that is not in pixels, and without Kaleido.

    Example:
        >>> curve = al.sweep(model, batch, al.Knockout("subject"), al.LogProb("answer"))
        >>> al.plots.save(curve.plot(), "knockout.svg").exists()
        True
    """
    instance(figure, "figure", BaseFigure, _FIGURE)
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    if suffix not in _FORMATS:
        raise AnchorlensError(f"Cannot write {path.name}: end it in one of {', '.join(_FORMATS)}.")
    # These bounds catch inches and dots per inch, which is what Matplotlib takes.
    for name, size in {"width": width, "height": height}.items():
        if size is not None:
            number(size, f"{name}, in pixels,", 50)
    number(scale, "scale, a multiple of the width and height,", 0.1, 50)
    if find_spec("kaleido") is None:
        raise AnchorlensError("Saving a figure needs Kaleido: pip install kaleido.")
    width = width or figure.layout.width or 440 + 200 * (figure.layout.grid.columns or 1)
    scale = scale if suffix == ".png" else 1
    image = figure.to_image(suffix[1:], width, height or figure.layout.height, scale)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(image)
    return path
