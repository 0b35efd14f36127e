"""Curves as data: subsets, groups, relative change, files, and the figures of each."""

import pickle
from dataclasses import fields, replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

import anchorlens as al
from anchorlens import AnchorlensError, EffectCurve, plots
from anchorlens.sweeps import storage

TOKENS = np.array([["<b>", " 1984", "\n", " 1984"], ["<b>", " 1985", "\n", None]] * 3, object)
LABELS = ["b", "a", "b", "a", "b", "b"]


def curve(*shape, axes=("layer",), **options):
    before, after = -torch.rand((2, 6, *shape), generator=torch.Generator().manual_seed(0))
    return EffectCurve(before, after, axes, title="Patch", **options)


def by_position():
    swept = curve(4, 3, axes=("position", "layer"), tokens=TOKENS, gap=torch.full((1, 1, 3), 2.0))
    swept.intervened[1::2, 3] = torch.nan
    return swept


def by_strength(*strengths):
    return curve(len(strengths), 3, axes=("strength", "layer"), coordinates={"strength": strengths})


def same(one, other):
    torch.testing.assert_close(one, other, equal_nan=True)


MASK = [False, True, False, False, True, False]


@pytest.mark.parametrize(
    "rows",
    [[1, 4], [1, -2], slice(1, None, 3), MASK, torch.tensor(MASK), pd.Series(MASK, list("uvwxyz"))],
)
def test_some_rows_keep_their_effects_tokens_and_numbers(rows):
    part = by_position()[rows]
    same(part.effect, by_position().effect[[1, 4]])
    assert part.tokens.tolist() == TOKENS[[1, 4]].tolist()
    assert part.to_frame()["example"].unique().tolist() == [1, 4]
    assert part[1].to_frame()["example"].unique().tolist() == [4]
    assert [len(row) for row in part] == [1, 1]


def test_each_group_is_summarised_and_drawn_as_its_own_subset():
    swept = curve(5)
    table, traces = swept.summary(by=LABELS), swept.plot(by=LABELS).data
    for place, name in enumerate("ab"):
        alone = swept[np.array(LABELS) == name].summary()
        np.testing.assert_array_equal(table[table["group"] == name].iloc[:, 1:], alone)
        band, line = traces[place], traces[2 + place]
        assert (line.name, line.y) == (name, tuple(alone["value"]))
        assert band.y[:5] == tuple(alone["high"])
    assert traces[2].line.color != traces[3].line.color


@pytest.mark.parametrize(
    ("by", "names"),
    [
        (torch.tensor(MASK), ["False", "True"]),
        (pd.Series([10, 9, 10, 9, 9, 9], range(6, 0, -1)), ["9", "10"]),
        (pd.Categorical(LABELS, ["b", "c", "a"]), ["b", "a"]),
        (pd.cut(pd.Series(range(6)), [-1, 2, 5]), ["(-1, 2]", "(2, 5]"]),
        (["<b>", "%{x}"] * 3, ["&#37;{x}", "&lt;b&gt;"]),
    ],
)
def test_labels_of_any_kind(by, names):
    assert [trace.name for trace in curve(3).plot(by=by).data if trace.name] == names


def test_groups_get_lines_for_each_edit_and_maps_for_positions():
    edits = curve(2, 3, axes=("anchor", "layer"), anchors=("x", "y")).plot(by=LABELS)
    assert [note.text for note in edits.layout.annotations] == ["x", "y"]
    assert {trace.type for trace in edits.data} == {"scatter"}
    maps = by_position().plot(by=LABELS)
    assert [note.text for note in maps.layout.annotations] == ["a", "b"]
    assert maps.data[0].z[3] == [None] * 3


def test_positions_are_labelled_with_their_tokens_as_typed():
    swept = by_position()
    ticks = "&lt;b&gt; (0)", "␣1984|␣1985 (1)", r"\n (2)", "␣1984 (3)"
    assert swept.plot().layout.yaxis.ticktext == ticks
    assert swept.at(layer=-1).plot().layout.xaxis.ticktext == ticks
    assert swept[0].plot().layout.yaxis.ticktext[1::2] == ("␣1984 (1)", "␣1984 (3)")
    np.testing.assert_allclose(swept.plot().data[0].z, swept.effect.nanmean(0), rtol=1e-5)
    assert swept.summary()["n"].tolist() == [6] * 9 + [3] * 3
    assert swept.to_frame().query("example == 1 and layer == 2")["token"].iloc[1] == " 1985"


def test_strengths_are_drawn_where_they_lie():
    swept = by_strength(8, -1, 0.5)
    mean = swept.effect.mean(0)[[1, 2, 0]]
    assert swept.plot().data[0].y == (-1, 0.5, 8)
    np.testing.assert_allclose(swept.plot().data[0].z, mean, rtol=1e-5)
    lines = [trace for trace in swept.plot(x="strength").data if trace.name]
    assert [(line.name, line.x) for line in lines] == [
        (f"layer {k}", (-1, 0.5, 8)) for k in range(3)
    ]
    np.testing.assert_allclose([line.y for line in lines], mean.T, rtol=1e-5)
    assert swept.at(layer=1).plot().layout.xaxis.title.text == "Strength"
    assert by_strength(0.1, 1, 10).at(layer=1).plot().layout.xaxis.type == "log"


def test_names_alone_are_dots_with_their_intervals():
    swept = curve(2, axes=("anchor",), anchors=("x", "y"))
    (dots,), table = swept.plot().data, swept.summary()
    np.testing.assert_allclose(np.add(dots.y, dots.error_y.array), table["high"])
    assert len(swept.at(anchor="y").summary()) == 1


def test_relative_change_in_probability():
    logs = EffectCurve(
        *torch.tensor([[[0.5], [0.2]], [[0.25], [0.3]]]).log(), gap=torch.ones(1) * 9
    )
    probabilities = EffectCurve(logs.baseline.exp(), logs.intervened.exp())
    improbable = EffectCurve(logs.baseline - 200, logs.intervened - 200)
    for swept in (logs, probabilities, improbable, logs.relative()):
        assert swept.relative().effect[:, 0].tolist() == pytest.approx([-0.5, 0.5], abs=1e-4)


def test_any_result_is_summarised_and_drawn():
    values = torch.rand(6, 2, 4, requires_grad=True)
    assert plots.plot_curve(values).data[0].type == "heatmap"
    lines = plots.plot_curve(values[..., 0].detach().numpy(), by=LABELS).data
    assert lines[2].y == pytest.approx(values[[1, 3], :, 0].mean(0).tolist())
    named = al.as_curve({"x": values, "y": -values}, layers=[3, 9])
    assert named.axes == ("anchor", "layer", "head")
    same(named.at(anchor="y", layer=9).effect, -values[:, 1].detach())
    assert named.summary()["layer"].unique().tolist() == [3, 9]


@pytest.mark.parametrize(
    "swept",
    [
        replace(by_position()[[4, 1]], estimate=True, route="plain"),
        by_strength(1, 0.1).relative(),
        curve(2, 3, axes=("anchor", "layer"), anchors=("東京", "\n")).at(layer=1),
    ],
)
def test_a_saved_curve_comes_back_the_same(swept, tmp_path):
    path = swept.save(str(tmp_path / "new" / "curve"))
    loaded = al.load_curve(path)
    assert list(path.parent.iterdir()) == [path]
    same(loaded.effect, swept.effect)
    pd.testing.assert_frame_equal(loaded.to_frame(), swept.to_frame())
    for name in {f.name for f in fields(swept)} - {"baseline", "intervened", "gap", "tokens"}:
        assert getattr(loaded, name) == getattr(swept, name)


def test_no_damage_goes_unnoticed(tmp_path):
    path = curve(1)[0].save(tmp_path / "curve")
    whole = path.read_bytes()
    places = range(len(whole) - 1, 0, -7)
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in places]
    others = [b"", whole[:-1], pickle.dumps(1), safetensors.torch.save({"x": torch.ones(1)})]
    for content in flipped + others:
        path.write_bytes(content)
        with pytest.raises(AnchorlensError, match=r"damaged|holds no curve|has format"):
            al.load_curve(path)


def test_a_newer_format_is_refused_and_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    path = curve(3).save(tmp_path / "curve")
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT", "2")
        newer = curve(3).save(tmp_path / "newer")
    with pytest.raises(AnchorlensError, match="has format 2.*Upgrade"):  # noqa: RUF043
        al.load_curve(newer)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(AnchorlensError, match="No space"):
        curve(5).save(path)
    assert al.load_curve(path).effect.shape == (6, 3)


SLIPS = [
    (lambda c: c[9], "There are 6 rows"),
    (lambda c: c[[True, False]], "an entry for each"),
    (lambda c: c[[False] * 6], "no example"),
    (lambda c: c[:, 1], r"curve.at\(layer=3\)"),
    (lambda c: c.at(head=1), "Choose from 'layer'"),
    (lambda c: c.at(layer=3), "no layer 3"),
    (lambda c: c.at(layer=0).plot(), "no axis"),
    (lambda c: c.plot(x="strength"), "Choose from 'layer'"),
    (lambda c: c.plot(by="group"), "put it in a list"),
    (lambda c: c.plot(by=LABELS[1:]), "each of the 6 examples"),
    (lambda c: c.plot(by=torch.ones(6, 3)), "each of the 6 examples"),
    (lambda c: c.summary(by=[*LABELS[1:], None]), "no label for example 5"),
    (lambda c: replace(c, baseline=c.baseline + 5).relative(), "needs a sweep of log-prob"),
    (lambda c: c.save("."), "is a folder"),
    (lambda c: c.save(None), "name of a file"),
    (lambda c: al.load_curve("no such curve"), "There is no file"),
    (lambda c: al.as_curve(torch.ones(6)), r"not \[example, layer\]"),
    (lambda c: al.as_curve(torch.ones(6, 2, 2, 2)), "Reduce other axes"),
    (lambda c: al.as_curve(c.effect, layers=[1, 2]), "each of the 3 layers"),
    (lambda c: al.as_curve(c.effect, axes=["value"]), "cannot be named"),
    (lambda c: al.as_curve({"a": c.effect, "b": c.effect[:2]}), "one shape"),
    (lambda c: al.as_curve([[1, 2], [3]]), "not an array of numbers"),
    (lambda c: al.as_curve(torch.ones(2, 99, 1, 1), axes="abc"), "Reduce other axes"),
    (lambda c: al.as_curve(torch.ones(2, 99, 1, 1), axes=list("abc")).plot(), "99 panels"),
]


@pytest.mark.parametrize(("call", "message"), SLIPS)
def test_a_slip_is_refused(call, message):
    with pytest.raises(AnchorlensError, match=message):
        call(curve(3))
