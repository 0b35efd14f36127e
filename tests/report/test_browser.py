"""The report in headless Chromium, with no network."""

import io
import shutil
from contextlib import contextmanager

import pandas as pd
import pytest

import anchorlens as al
from anchorlens.study.report import write_report
from tests.report.made_up import MARKUP, ODD_DATASET, ODD_MODEL
from tests.study import toy

playwright = pytest.importorskip("playwright.sync_api")
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]

LAPTOP = {"viewport": {"width": 1280, "height": 850}}
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
WHERE_IS_POINT = """(plot, [wanted, point]) => {
  plot.scrollIntoView({block: "start"});
  const has = (trace) => Object.keys(wanted).every((key) => trace.meta?.[key] === wanted[key]);
  const trace = plot.data.find(has), box = plot.getBoundingClientRect();
  const [x, y] = ["x", "y"].map((side) => {
    const axis = plot._fullLayout[trace[side + "axis"].replace(side, side + "axis")];
    return axis._offset + axis.d2p(trace[side][point]);
  });
  return [box.left + x, box.top + y];
}"""
# Opens the list for one point of every trace, and compares its length with the n on hover.
COUNT_EVERY_TRACE = """(plots) => plots.flatMap((plot) => plot.data.flatMap((data) => {
  if (!data.meta?.measure) return [];
  const cells = data.type === "heatmap";
  const pointNumber = cells ? 1 : data.y.findLastIndex((y) => y);
  if (pointNumber < 0) return [];
  const customdata = cells ? data.customdata[1][2] : data.customdata[pointNumber];
  const [x, y] = [data.x[pointNumber], data.y[pointNumber]];
  plot.emit("plotly_click", {points: [{data, customdata, pointNumber, x, y}]});
  const listed = parseInt(document.querySelector("#examples [role=status]").textContent);
  return [{...data.meta, listed, n: customdata[2], value: y}];
}))"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def path(study, tmp_path_factory):
    return write_report(study, tmp_path_factory.mktemp("page") / "report.html")


@contextmanager
def opened(browser, path, screen):
    """A page that must neither complain nor ask for anything but its own file."""
    page, trouble = browser.new_context(offline=True, **screen).new_page(), []
    page.on("console", lambda line: line.type == "error" and trouble.append(line.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda asked: asked.url.startswith("http") and trouble.append(asked.url))
    page.goto(path.as_uri())
    settle(page)
    yield page
    page.context.close()
    assert not trouble


@pytest.fixture(scope="module")
def page(browser, path):
    with opened(browser, path, LAPTOP) as page:
        yield page


def settle(page):
    page.wait_for_selector("body[aria-busy=false]", timeout=120_000)


def choose(page, dataset, position="mlp_out/answer"):
    page.select_option("#dataset", value=dataset)
    page.select_option("#position", value=position)
    settle(page)


def point_at(page, card, point, **meta):
    return page.locator(f"#{card} .plot").evaluate(WHERE_IS_POINT, [meta, point])


def listed(page):
    page.wait_for_selector("#examples:not([hidden])")
    while page.is_visible("#examples .more"):
        page.click("#examples .more")
    cells = "rows => rows.map(r => [r.dataset.id, ...[...r.cells].map(cell => cell.textContent)])"
    rows = page.locator("#examples tbody tr").evaluate_all(cells)
    return {row[0]: row[1:] for row in rows}


def knocked_out(study, dataset, position, layer):
    wanted = "dataset == @dataset and position == @position and layer == @layer"
    rows = study.positions.query(f"{wanted} and experiment == 'knockout'").set_index("id")
    return rows.assign(flipped=(rows["before"] > 0.5) != (rows["after"] > 0.5))


def test_a_click_lists_the_rows_of_the_chosen_data_set_and_position(page, study):
    choose(page, ODD_DATASET, "attn_out/final")
    page.mouse.click(*point_at(page, "knockout", 2, series="Q-Anchored"))
    rows, truth = listed(page), knocked_out(study, ODD_DATASET, "attn_out/final", 2)
    elsewhere = knocked_out(study, ODD_DATASET, "mlp_out/answer", 2)
    assert set(rows) == set(truth.query("flipped").index) != set(elsewhere.query("flipped").index)
    examples = study.examples[study.examples["dataset"] == ODD_DATASET].set_index("id")
    for name, (question, response, gold, *verdicts) in rows.items():
        example = examples.loc[name]
        assert question == example["question"]
        assert response == example["response"] + ("✓ right" if example["correct"] else "✕ wrong")
        assert gold.startswith(example["aliases"][0])
        chances = truth.loc[name, ["before", "after"]]
        assert verdicts == [f"{'correct' if p > 0.5 else 'wrong'}P = {p:.0%}" for p in chances]


def test_controls_filter_the_findings_and_mark_figures_that_stay(page):
    choose(page, ODD_DATASET, "attn_out/final")
    [block] = page.locator(".findings:visible").all()
    assert block.get_attribute("data-position") == "attn_out/final"
    assert block.locator(".who").inner_text() == f"{ODD_MODEL} on {ODD_DATASET}"
    assert block.locator(".finding").first.is_visible()
    assert "MLP output" in page.inner_text("#answer_only .note")
    assert page.text_content("#knockout .note") == ""


def test_markup_shows_as_typed(page):
    choose(page, ODD_DATASET)
    assert page.inner_text("h1") == ODD_MODEL
    assert page.text_content("#knockout .annotation-text") == ODD_MODEL
    assert (
        page.locator("#knockout .legendtext").first.text_content() == f"{ODD_DATASET} · Q-Anchored"
    )
    page.mouse.click(*point_at(page, "probe_auroc", 1, series="untouched"))
    assert page.text_content("#probe_auroc .hovertext").startswith(f"{ODD_DATASET}layer 1")
    assert "n = 60" in page.text_content("#probe_auroc .hovertext")
    assert listed(page)["row 1"][0] == MARKUP
    assert page.text_content("#examples tr[data-id='row 1'] mark.s") == "Łódź"
    assert MARKUP in page.text_content("#exclusions")
    page.fill("#examples input", "</SCRIPT>")
    assert list(listed(page)) == ["row 1"]


def test_every_line_lists_as_many_rows_as_it_counts(page):
    choose(page, "")
    points = pd.DataFrame(page.locator(".plot:visible").evaluate_all(COUNT_EVERY_TRACE))
    shares = points["measure"].isin(["share", "knockout_distribution"])
    expected = points["n"].mask(shares, (points["value"] * 60 / 100).round())
    # A matched gap draws on all rows, but counts only those that have a match.
    wrong = points[(points["listed"] != expected) & (points["series"] != "matched")]
    assert points["measure"].nunique() >= 30
    assert wrong.empty, wrong.to_string()


def test_a_figure_saves_as_picture_and_as_inert_csv(page, study):
    choose(page, "")
    saved = {}
    for kind in ("svg", "png", "csv"):
        with page.expect_download() as download:
            page.click(f"#accuracy [data-format={kind}]")
        saved[kind] = download.value.path().read_bytes()
    assert b"Answer accuracy" in saved["svg"]
    assert saved["png"].startswith(b"\x89PNG")
    rows = study.summary.query("measure == 'accuracy' and series != 'all'")
    rows = rows[rows["position"] == "mlp_out/answer"]
    table = pd.read_csv(io.BytesIO(saved["csv"]))
    assert list(table["value"]) == pytest.approx(list(rows["value"]), abs=1e-4, nan_ok=True)
    assert page.evaluate("['=1+1', '@a', 'a\"b', -2].map(csvCell)") == [
        '"\'=1+1"',
        '"\'@a"',
        '"a""b"',
        -2,
    ]


def test_a_phone_stacks_the_panels_and_answers_a_tap(browser, study, deeper, tmp_path):
    path = write_report([study, deeper], tmp_path / "both.html", depth=True)
    with opened(browser, path, PHONE) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        first, second = (box.bounding_box() for box in page.locator("#knockout .nsewdrag").all())
        assert second["y"] > first["y"] + first["height"] > first["y"] + 150
        page.locator("#knockout .nsewdrag").last.scroll_into_view_if_needed()
        page.touchscreen.tap(*point_at(page, "knockout", 5, model="tiny", series="Q-Anchored"))
        truth = knocked_out(deeper, "popqa", "mlp_out/answer", 5).query("flipped")
        assert set(listed(page)) == set(truth.index)


def test_the_report_of_a_real_run_lists_its_own_rows(browser, tmp_path):
    rows = toy.with_responses(64)
    rows["question"] += " </script><b>{x}</b>"
    rows.to_csv(tmp_path / "mine.csv", index=False)
    model = toy.save_speaker(tmp_path / "model")
    settings = {"out": tmp_path / "run", "skip": ["detectors"], **toy.SETTINGS}
    study = al.run_study(model, tmp_path / "mine.csv", **settings)
    with opened(browser, study.report, LAPTOP) as page:
        choose(page, "", "resid_post/final")
        page.mouse.click(*point_at(page, "knockout", 2, series="A-Anchored"))
        found = listed(page)
    truth = knocked_out(study, "mine", "resid_post/final", 2).query("not flipped")
    questions = study.examples.set_index("id")["question"][truth.index]
    assert {name: cells[0] for name, cells in found.items()} == dict(questions) != {}
    assert all(question.endswith("</script><b>{x}</b>") for question in questions)
