import shutil

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import plotly.io as pio
import pytest
from plotly.colors import hex_to_rgb

from anchorlens import AnchorlensError, plots
from anchorlens.drawing.style import PALETTE, plain
from anchorlens.plots.catalog import dataset_colours

Q, A = "Q-Anchored", "A-Anchored"


def summary(models=(("small", 5),), datasets=("popqa",)):
    """Q-Anchored has no members at layer 2."""
    lines = [
        (model, layers, dataset, series, layer, np.nan if (series, layer) == (Q, 2) else -layer - i)
        for model, layers in models
        for i, dataset in enumerate(datasets)
        for series in (Q, A, "all")
        for layer in range(layers)
    ]
    columns = ["model", "n_layers", "dataset", "series", "layer", "value"]
    table = pd.DataFrame(lines, columns=columns)
    band = {"low": table["value"] - 1, "high": table["value"] + 2, "n": table["value"].notna() * 37}
    return table.assign(position="mlp_out/answer", measure="knockout", x=np.nan, **band)


def lines(figure):
    return [trace for trace in figure.data if trace.name]


def test_an_empty_pathway_is_a_gap_in_the_line_and_in_its_band():
    figure = plots.figure("knockout", summary())
    line = lines(figure)[0]
    assert line.y == (0, -1, None, -3, -4)
    assert not line.connectgaps
    assert figure.data[0].x == (0, 1, 1, 0, None, 3, 4, 4, 3)
    assert figure.data[0].y == (2, 1, -2, -1, None, -1, -2, -5, -4)


def test_hover_gives_the_band_and_the_size_of_the_group():
    line = lines(plots.figure("knockout", summary()))[0]
    assert list(line.customdata[1][:3]) == [-2, 1, 37]
    assert "n = %{customdata[2]" in line.hovertemplate


def test_several_runs_get_a_panel_each_and_one_legend():
    table = summary([("small", 5), ("large", 9)], ["nq", "mine"])
    figure = plots.figure("knockout", table)
    assert [note.text for note in figure.layout.annotations] == ["small", "large"]
    assert [line.xaxis for line in lines(figure)] == ["x"] * 4 + ["x2"] * 4
    named = sorted(trace.name for trace in figure.data if trace.showlegend)
    assert named == sorted(f"{data} · {series}" for data in ("nq", "mine") for series in (Q, A))
    looks = {(line.name, line.line.color, line.marker.symbol) for line in lines(figure)}
    assert all(len(set(each)) == len(looks) == 4 for each in zip(*looks, strict=True))


def test_one_pathway_is_warm_and_solid_and_the_other_cool_and_dashed():
    for line in lines(plots.figure("knockout", summary(datasets="abcd"))):
        red, _, blue = hex_to_rgb(line.line.color)
        assert (red > blue) == (line.line.dash == "solid") == (line.meta["series"] == Q)


def test_a_colour_that_the_user_chose_is_used_for_both_pathways():
    figure = plots.figure("knockout", summary(), colours={"popqa": PALETTE[0]})
    assert {line.line.color for line in lines(figure)} == {PALETTE[0]}


def test_the_control_has_the_scale_of_the_knockout_at_its_own_position():
    table = summary()
    control = table.assign(measure="random_knockout", value=0.0, low=-0.1, high=3.0)
    elsewhere = table.assign(position="attn_out/final", low=-90.0)
    table = pd.concat([table, control, elsewhere])
    figures = [plots.figure(name, table) for name in ("knockout", "random_knockout")]
    assert [f.layout.yaxis.range for f in figures] == [pytest.approx((-5.32, 3.32))] * 2


def test_a_figure_names_its_position():
    table = summary().assign(position="attn_out/final")
    title = plots.figure("knockout", table, position="attn_out/final").layout.title
    assert title.subtitle.text == "Probes on the attention output, final token"


def test_a_point_of_one_row_has_neither_interval_nor_band():
    table = summary()
    table.loc[4, "n"] = 1
    figure = plots.figure("ungrouped", table.replace({"series": {"all": "none", Q: "all"}}))
    assert ["95%" in label for label in lines(figure)[0].hovertemplate[3:]] == [True, False]
    assert 4 not in figure.data[0].x


def test_a_tiny_pathway_is_faint_but_keeps_its_points_and_band():
    table = summary()
    table.loc[0, "n"] = 9
    figure = plots.figure("knockout", table)
    full, faint = lines(figure)[:2]
    assert (full.y[:2], full.showlegend, full.hoverinfo) == ((None, -1), True, "skip")
    assert (faint.y[:2], faint.showlegend, faint.customdata[0][2]) == ((0, -1), False, 9)
    assert 0 in figure.data[0].x


def test_relative_depth_runs_from_zero_to_one_in_every_model():
    figure = plots.figure("knockout", summary([("small", 5), ("large", 9)]), depth=True)
    assert [line.x[:2] + line.x[-1:] for line in lines(figure)[::2]] == [
        (0, 0.25, 1),
        (0, 0.125, 1),
    ]


def test_a_data_set_keeps_its_colour():
    def colours(name, **options):
        drawn = lines(plots.figure(name, summary(datasets=["b", "a", "nq"]), **options))
        return {line.meta["dataset"]: line.line.color for line in drawn}

    assert colours("knockout", dataset="b")["b"] == colours("knockout")["b"]
    assert colours("ungrouped") == dataset_colours(["nq", "a", "b"])
    assert colours("ungrouped")["nq"] == dataset_colours(["nq"])["nq"]
    assert len(set(dataset_colours(["popqa", "popqa_easy", *"abcdef"]).values())) == len(PALETTE)


def test_the_chosen_layer_has_the_largest_dot():
    table = summary()
    chosen = table.iloc[[3]].assign(measure="chosen_layer", series="probe")
    line = lines(plots.figure("knockout", pd.concat([table, chosen])))[0]
    assert np.argmax(line.marker.size) == 3


def test_a_tiny_groups_band_does_not_set_a_logarithmic_axis():
    table = summary().assign(measure="popularity", value=100.0, low=10.0, high=1000.0, n=500)
    table.loc[0, ["low", "high", "n"]] = 0.001, 1e9, 3
    assert plots.figure("popularity", table).layout.yaxis.range == pytest.approx((0.9, 3.1))


def test_users_text_is_neither_tag_nor_tex_nor_template():
    assert plain("<b>$x$ %{y} &lt;") == "&lt;b&gt;&#36;x&#36; &#37;{y} &amp;lt;"
    figure = plots.figure("knockout", summary([("<i>", 3)], ["<b>"]))
    line = lines(figure)[0]
    assert figure.layout.annotations[0].text == "&lt;i&gt;"
    assert line.name.startswith("&lt;b&gt;")
    assert line.hovertemplate.startswith("&lt;b&gt;")


def test_a_figure_gives_back_its_rows_even_after_json():
    table = summary(datasets=["<b>", "1984"])
    figure = pio.from_json(plots.figure("knockout", table).to_json())
    expected = table[table["series"] != "all"].reset_index(drop=True)
    pd.testing.assert_frame_equal(plots.to_frame(figure), expected, check_like=True)
    with pytest.raises(AnchorlensError, match="holds no table"):
        plots.to_frame(go.Figure())


def test_methods_are_ranked_and_transfer_is_fitted_by_tested():
    band = {"low": 0.5, "high": 1, "n": 9}
    methods = pd.DataFrame({"method": list("abc"), "auroc": [0.9, 0.6, np.nan], "dataset": "nq"})
    figure = plots.figure("detectors", methods.assign(**band))
    assert figure.layout.yaxis.ticktext == ("b", "a")
    assert (figure.data[0].x, figure.data[0].y) == ((0.9, 0.6), (1, 0))
    pairs = {"fitted_on": list("aabb"), "tested_on": list("abab"), "auroc": [0.9, 0.6, 0.7, 0.8]}
    matrix = plots.figure("transfer", pd.DataFrame(pairs).assign(**band))
    assert np.array(matrix.data[0].z).tolist() == [[0.9, 0.6], [0.7, 0.8]]
    assert matrix.layout.yaxis.title.text == "Fitted on"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("knockut", {}, "no figure 'knockut'.*knockout"),
        ("knockout", {"dataset": "nq"}, "no dataset 'nq'.*popqa"),
        ("knockout", {"position": "z"}, "no position 'z'.*mlp_out/answer"),
        ("accuracy", {}, "Nothing was measured"),
        ("detectors", {}, "detectors table.*method"),
    ],
)
def test_a_figure_that_cannot_be_drawn_says_why(name, options, message):
    with pytest.raises(AnchorlensError, match=message):
        plots.figure(name, summary(), **options)


def test_two_runs_under_one_name_are_refused():
    with pytest.raises(AnchorlensError, match="same point twice"):
        plots.figure("knockout", pd.concat([summary(), summary()]))


def test_an_unknown_format_is_refused(tmp_path):
    with pytest.raises(AnchorlensError, match=r"\.svg, \.png, \.pdf"):
        plots.save(go.Figure(), tmp_path / "figure.doc")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
@pytest.mark.filterwarnings("ignore:The kopts argument")
def test_a_figure_exports_for_a_paper(tmp_path, request):
    kaleido = pytest.importorskip("kaleido")
    kaleido.start_sync_server()  # one browser for all three
    request.addfinalizer(kaleido.stop_sync_server)
    figure = plots.figure("knockout", summary())
    for kind, start in {"svg": b"<svg", "png": b"\x89PNG", "pdf": b"%PDF"}.items():
        path = plots.save(figure, tmp_path / "new" / f"figure.{kind}")
        assert path.read_bytes().startswith(start)
