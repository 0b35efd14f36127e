import numpy as np
import plotly.graph_objects as go
import pytest
import torch

from anchorlens import plots
from anchorlens.sweeps.curves import EffectCurve

ANCHORS = ("subject", "<b>1984</b>")


def curve(*shape, axes=("layer",), **options):
    effect = torch.randn(shape, generator=torch.Generator().manual_seed(0)) - 3
    return EffectCurve(torch.zeros(shape), effect, axes, ANCHORS, "Knockout", "Δ log p", **options)


def test_a_layer_sweep_is_the_mean_inside_its_band():
    swept = curve(20, 5)
    figure = swept.plot()
    band, line = figure.data
    assert type(figure) is go.Figure
    assert line.y == pytest.approx(swept.effect.mean(0).tolist())
    assert (np.array(band.y[:5]) > line.y).all()
    assert (np.array(band.y[:4:-1]) < line.y).all()
    assert (figure.layout.xaxis.title.text, figure.layout.yaxis.title.text) == ("Layer", "Δ log p")


def test_one_example_has_a_line_but_no_band():
    band, line = curve(1, 5).plot().data
    assert not band.y
    assert len(line.y) == 5
    assert "95%" not in line.hovertemplate


@pytest.mark.parametrize("axes", [("anchor", "layer"), ("layer", "head")])
def test_two_axes_give_a_heat_map_centred_on_zero(axes):
    swept = curve(6, 2, 3, axes=axes)
    figure = swept.plot()
    np.testing.assert_allclose(figure.data[0].z, swept.effect.mean(0), rtol=1e-6)
    assert figure.layout.coloraxis.cmid == 0
    assert figure.layout.xaxis.title.text.lower() == axes[1]
    assert plots.to_frame(figure).equals(swept.summary())


def test_anchors_keep_their_order_and_show_as_typed():
    swept = curve(6, 2, 3, axes=("anchor", "layer"))
    typed = ("subject", "&lt;b&gt;1984&lt;/b&gt;")
    assert swept.plot().layout.yaxis.ticktext == typed
    assert tuple(t.name for t in plots.plot_curve(swept, lines=True).data if t.name) == typed


def test_heads_of_several_anchors_get_a_panel_each():
    swept = curve(4, 2, 3, 5, axes=("anchor", "layer", "head"))
    maps = [trace.z for trace in swept.plot().data]
    np.testing.assert_allclose(maps, swept.effect.mean(0), rtol=1e-6)


def test_an_estimate_is_marked():
    assert curve(4, 3).plot().layout.title.text == "Knockout"
    assert curve(4, 3, estimate=True).plot().layout.title.text == "Knockout (estimate)"
