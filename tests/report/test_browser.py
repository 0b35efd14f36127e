"""The report as a reader uses it. The shared page has two models, two data sets and exclusions."""

import io
import re
import shutil

import pandas as pd
import pytest
from scipy.special import expit

import anchorlens as al
from anchorlens import pathways, plots
from anchorlens.study.report import write_report
from tests.report.browser import (
    LAPTOP,
    PATIENCE,
    PHONE,
    choose,
    click,
    counts_of_every_line,
    listed,
    opened,
    point_at,
    save,
    saved_table,
    settle,
    show,
)
from tests.report.made_up import MARKUP, ODD_DATASET, ODD_MODEL, made_up_study
from tests.report.rows import PASSAGE, knocked_out
from tests.study.make_fixture import FIXTURES

playwright = pytest.importorskip("playwright.sync_api")
axe = pytest.importorskip("axe_playwright_python.sync_playwright")
CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]

ODD = {"model": ODD_MODEL, "dataset": "popqa"}
ELSEWHERE = "attn_out/final"


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])


@pytest.fixture(scope="module")
def path(study, deeper, tmp_path_factory):
    return write_report([study, deeper], tmp_path_factory.mktemp("page") / "report.html")


@pytest.fixture(scope="module")
def shared_page(browser, path):
    with opened(browser, path, LAPTOP) as page:
        yield page


@pytest.fixture
def page(shared_page):
    """Each test leaves the page as it found it, apart from the figures that it has drawn."""
    yield shared_page
    while shared_page.locator(".docked, dialog[open]").count():
        shared_page.keyboard.press("Escape")
        settle(shared_page)
    shared_page.evaluate("""() => {
      document.querySelector("form").reset();
      for (let sorted; (sorted = document.querySelector("[aria-sort] button")); ) sorted.click();
      for (const fold of document.querySelectorAll("details")) fold.open = false;
      scrollTo(0, 0);
    }""")
    choose(shared_page)


def in_view(page, selector):
    box, screen = page.locator(selector).first.bounding_box(), page.viewport_size
    return box["y"] >= 0 and box["y"] + box["height"] <= screen["height"]


def assert_marked(page, x, y):
    """One ring marks the point, and nothing covers it."""
    box = page.locator(".ring.picked:visible").bounding_box()
    free = page.evaluate("([x, y]) => !document.elementFromPoint(x, y).closest('#table')", [x, y])
    assert [box["x"] + 10, box["y"] + 10] == pytest.approx([x, y], abs=1)
    assert free


def serious_faults(page, within=None):
    found = axe.Axe().run(page, within).response["violations"]
    serious = [fault for fault in found if fault["impact"] in ("serious", "critical")]
    return [(fault["id"], [node["html"] for node in fault["nodes"][:3]]) for fault in serious]


def test_the_first_screen_has_the_conclusion_and_the_main_figure(page, study):
    first = page.locator(".sentence:visible").first
    assert first.inner_text() == pathways.conclusion(study.summary)[0]
    assert all(in_view(page, part) for part in ("h1", ".facts", ".sentence", "#knockout .main-svg"))
    assert "360 answers to popqa (facts from Wikidata)" in page.inner_text(".facts")
    assert {"Probe", "ΔP", "AUROC"} < set(page.locator("#result dt").all_text_contents())
    assert not page.locator(".finding:visible, .settings:visible").count()


def test_axe_finds_no_serious_fault(page):
    choose(page, ODD_DATASET)
    page.evaluate("for (const fold of document.querySelectorAll('details')) fold.open = true")
    click(page, "knockout", 2, series="A-Anchored")
    assert not serious_faults(page)
    page.click("#table tbody tr")
    page.click("dialog summary")
    assert page.is_visible("dialog table")
    assert not serious_faults(page, "dialog")


def test_everything_follows_the_position_or_says_that_it_does_not(page, study):
    assert not page.locator(".note:visible").count()
    choose(page, ODD_DATASET, ELSEWHERE)
    sentences = page.locator(".sentence:visible").all_inner_texts()
    assert sentences == pathways.conclusion(study.summary, ELSEWHERE)
    assert "no probes at this position" in page.locator(".conclusion:visible").last.inner_text()
    assert "over all data sets" in page.text_content("#result h2:has(span:visible)")
    [block] = page.locator(".findings:visible").all()
    assert block.locator(".who").inner_text() == f"{ODD_MODEL} on {ODD_DATASET}"
    assert block.get_attribute("data-position") == ELSEWHERE
    assert "n/a" not in block.text_content()
    layer = page.locator(".overview tr:visible span:visible")
    assert layer.get_attribute("data-position") == ELSEWHERE
    assert page.is_visible("#own-positions")
    assert page.is_visible("#fewer-claims")
    assert "MLP output" in page.text_content("#answer_only .note")
    assert page.text_content("#knockout .note") == ""


def test_a_point_of_one_row_has_no_interval(page, study):
    bars = study.summary.query("measure == 'knockout_distribution' and series != 'all'")
    bars = bars.query("position == 'mlp_out/answer' and dataset == 'popqa'")
    bars = bars.assign(column=bars.groupby("series").cumcount())
    for wanted, has_interval in (("n == 1", False), ("n > 1", True)):
        bar = bars.query(wanted).iloc[0]
        at = point_at(
            page, "knockout_distribution", int(bar["column"]), series=bar["series"], **ODD
        )
        page.mouse.move(*at)
        label = page.locator("#knockout_distribution .hovertext", has_text=f"n = {bar['n']})")
        assert ("95%" in label.text_content()) == has_interval


def test_a_click_lists_the_rows_of_the_chosen_data_set_and_position(page, study):
    choose(page, ODD_DATASET, ELSEWHERE)
    at = point_at(page, "accuracy", 2, series="Q-Anchored")
    scrolled = page.evaluate("scrollY")
    click(page, "accuracy", 2, series="Q-Anchored")
    assert page.evaluate("scrollY") == scrolled
    assert_marked(page, *at)
    rows, truth = dict(listed(page)), knocked_out(study, ODD_DATASET, ELSEWHERE, 2)
    default = knocked_out(study, ODD_DATASET, "mlp_out/answer", 2)
    assert set(rows) == set(truth.query("flipped").index) != set(default.query("flipped").index)
    examples = study.examples[study.examples["dataset"] == ODD_DATASET].set_index("id")
    for name, cells in rows.items():
        example, chances = examples.loc[name], truth.loc[name]
        assert [cells["question"], cells["response"]] == list(example[["question", "response"]])
        assert cells["grade"] == ("right" if example["correct"] else "wrong")
        assert cells["shown"] == f"{chances['before']:.0%} → {chances['after']:.0%}"
        assert cells["pathway"] == "Q-Anchored"
    verdicts = set(page.locator("td.shown small").all_text_contents())
    assert verdicts <= {"trusts, then doubts", "doubts, then trusts"}


@pytest.mark.parametrize(
    ("figure", "series", "check"),
    [
        ("refitted", "refitted", "refitted"),
        ("baselines", "question_only", "question_only"),
        ("baselines", "shuffled", None),
        ("self_awareness", "probe", "self_awareness"),
    ],
)
def test_a_line_of_another_probe_lists_its_own_values(page, study, figure, series, check):
    click(page, figure, 3, series=series, **ODD)
    shown = {name: cells["shown"] for name, cells in listed(page)}
    own = study.tables["checks"].query("check == @check and dataset == 'popqa' and layer == 3")
    expected = {row.id: f"{expit(row.value):.0%}" for row in own.itertuples()}
    # The shuffled line stands for many probes, so no row has a value of its own.
    assert shown == (expected if check else dict.fromkeys(shown, ""))
    assert len(shown) == 60


def test_every_line_of_every_figure_lists_as_many_rows_as_it_counts(page):
    lines = counts_of_every_line(page, plots.CHARTS)
    assert set(lines["figure"]) == set(plots.CHARTS)
    wrong = lines[lines["listed"] != lines["n"]]
    assert wrong.empty, wrong.to_string()


@pytest.mark.parametrize(
    ("figure", "column", "row", "line"),
    [
        ("share", 3, None, {"series": "Q-Anchored", **ODD}),
        ("matched", 3, None, {"series": "matched", **ODD}),
        ("knockout_distribution", None, None, {"series": "Q-Anchored", **ODD}),
        ("heads", 2, 1, ODD),
        ("detectors", 1, None, ODD),
        ("risk_coverage", 20, None, {"series": "default", **ODD}),
        ("transfer", 1, 0, {"model": ODD_MODEL}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_n_on_hover_is_the_number_of_rows_in_the_table(page, figure, column, row, line):
    page.mouse.move(*(at := point_at(page, figure, column, row, **line)))
    n = re.search(r"n = (\d+)", page.text_content(f"#{figure} .hovertext"))[1]
    click(page, figure, column, row, **line)
    assert len(listed(page)) == int(n) > 0
    assert_marked(page, *at)


def test_a_search_from_the_top_finds_any_row_and_outlasts_a_click(page):
    found = {
        " kenya ": "row 2",
        "DIYARBAKIR province": "row 3",
        "tome  sao": "row 5",
        "athi</i> plains": "row 3",
    }
    for words, name in found.items():
        page.fill("#search", words[:-2])
        page.keyboard.type(words[-2:])
        assert page.input_value("#table [name=words]") == words
        assert [each for each, _ in listed(page)] == [name, name]
        assert in_view(page, "#table tbody tr")
    page.keyboard.press("Escape")
    click(page, "probe_auroc", 1, series="untouched", **ODD)
    assert page.inner_text("#table [role=status]").startswith("1 of 60 examples")


def test_the_table_holds_train_test_and_excluded_rows(page):
    table = saved_table(page)
    assert table["split"].value_counts().to_dict() == {"test": 180, "train": 162, "excluded": 18}
    page.select_option("[name=split]", "excluded")
    assert len(listed(page)) == 18
    assert "Excluded: no exact answer" in page.text_content("#table tbody tr")


def test_confident_mistakes_can_be_filtered_sorted_and_saved(page, deeper):
    page.select_option("[name=model]", "tiny")
    page.select_option("[name=grade]", "wrong")
    page.fill("[name=least]", "30")
    page.click("[data-sort=score]", click_count=2)
    truth = deeper.scores.query("method == 'default' and not correct and score >= 0.3")
    truth = truth.sort_values("score", ascending=False)
    assert [name for name, _ in listed(page)] == list(truth["id"]) != []
    assert list(saved_table(page)["detector"]) == pytest.approx(list(truth["score"]), abs=1e-4)
    page.select_option("[name=pathway]", "A-Anchored")
    kept = knocked_out(deeper, "popqa", "mlp_out/answer", 4).query("not flipped").index
    assert {name for name, _ in listed(page)} == set(kept) & set(truth["id"]) != set()
    page.click("[data-sort=question]")
    questions = [cells["question"] for _, cells in listed(page)]
    assert questions == sorted(questions)


def test_markup_shows_as_typed_and_is_inert_in_a_spreadsheet(page):
    assert page.inner_text("h1") == f"{ODD_MODEL} and tiny"
    assert page.text_content("#knockout .annotation-text") == ODD_MODEL
    legend = page.locator("#knockout .legendtext").all_text_contents()
    assert f"{ODD_DATASET} · Q-Anchored" in legend
    page.fill("#search", "</SCRIPT> lodz")
    assert {cells["question"] for _, cells in listed(page)} == {MARKUP}
    assert page.text_content("#table tr[data-id='row 1'] mark.s") == "Łódź"
    assert set(saved_table(page)["question"]) == {f"'{MARKUP}"}
    cells = page.evaluate("['+1', ' @a', '\\t=1', 'a\"b', -2].map(csvCell)")
    assert cells == ['"\'+1"', '"\' @a"', '"\'\t=1"', '"a""b"', -2]


@pytest.mark.parametrize("name", ["row 1", "row 3", "row 4"])
def test_an_opened_example_is_the_one_that_jupyter_shows(page, study, name):
    page.fill("#search", name)
    page.click(f"#table tr[data-id='{name}'] button")
    both = page.evaluate(
        """(html) => [document, new DOMParser().parseFromString(html, "text/html")].map((root) =>
          root.querySelector(".example").outerHTML.replace(/>\\s+</g, "><"))""",
        study.example(name, "popqa")._repr_html_(),
    )
    assert both[0] == both[1]
    assert (page.locator("dialog polyline").count() > 10) == (name != "row 4")
    assert (PASSAGE in page.inner_text("dialog")) == (name == "row 3")


def test_the_keyboard_alone_reaches_a_point_its_rows_and_an_example(browser, path, study):
    def tab_to(selector):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("wanted => document.activeElement.matches(wanted)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    with opened(browser, path, LAPTOP) as page:
        assert page.locator(".plot[tabindex='0']").count() == len(plots.CHARTS)
        tab_to("#knockout .plot")
        for key in ("ArrowRight", "ArrowDown", "End", "ArrowLeft"):
            page.keyboard.press(key)
        assert "popqa · A-Anchored · layer 2" in page.inner_text("#knockout .readout")
        page.keyboard.press("Enter")
        tab_to("#table tbody button")
        page.keyboard.press("Enter")
        assert page.is_visible("dialog svg")
        page.keyboard.press("Escape")
        assert page.evaluate("document.activeElement.matches('#table tbody button')")
        truth = knocked_out(study, "popqa", "mlp_out/answer", 2).query("not flipped")
        assert {name for name, _ in listed(page)} == set(truth.index)
        page.keyboard.press("Escape")
        assert page.evaluate("document.activeElement.matches('#knockout .plot')")
        assert not page.locator(".docked, .ring.picked:visible").count()


def test_a_phone_answers_a_tap_and_back_closes_what_it_opened(browser, path, deeper):
    line = {"model": "tiny", "series": "Q-Anchored"}
    with opened(browser, path, PHONE) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        first, second = (box.bounding_box() for box in page.locator("#knockout .nsewdrag").all())
        assert second["y"] > first["y"] + first["height"] > first["y"] + 150
        at, scrolled = point_at(page, "knockout", 5, **line), page.evaluate("scrollY")
        page.touchscreen.tap(*at)
        page.wait_for_selector("#point")
        settle(page)
        assert_marked(page, *at)
        assert not page.is_visible("dialog")
        assert not serious_faults(page, "#table")
        page.tap("#table tbody tr")
        assert page.is_visible("dialog svg")
        page.go_back()
        assert not page.is_visible("dialog")
        truth = knocked_out(deeper, "popqa", "mlp_out/answer", 5).query("flipped")
        assert {name for name, _ in listed(page)} == set(truth.index)
        page.go_back()
        assert not page.locator(".docked").count()
        assert (page.url, page.evaluate("scrollY")) == (path.as_uri(), scrolled)
        page.tap("nav >> text=Claims")
        assert in_view(page, "nav")
        assert in_view(page, "#claims h2")


def test_the_knockout_and_its_control_share_a_scale(page):
    ranges = [
        show(page, name).evaluate("plot => plot.layout.yaxis.range")
        for name in ("knockout", "random_knockout")
    ]
    page.mouse.dblclick(*point_at(page, "knockout", 3, series="Q-Anchored", **ODD))
    assert ranges[0] == ranges[1] == show(page, "knockout").evaluate("p => p.layout.yaxis.range")
    colours = "plot => plot.data.filter((t) => t.showlegend).map((t) => t.line.color)"
    assert len(set(show(page, "knockout").evaluate(colours))) == 4


def test_a_claim_unfolds_its_figure(page):
    page.click(".findings:visible summary")
    page.click(".claim[href='#refitted']:visible")
    settle(page)
    assert in_view(page, "#refitted h3")
    assert page.is_visible("#refitted .main-svg")


def test_a_saved_figure_says_what_it_shows(page, study):
    names = set()
    for position, words in {"mlp_out/answer": b"MLP output", ELSEWHERE: b"final token"}.items():
        choose(page, ODD_DATASET, position)
        name, picture = save(page, "#knockout [data-format=svg]")
        assert position.replace("/", "-") in name
        assert words in picture
        names.add(name)
    assert len(names) == 2
    assert save(page, "#knockout [data-format=png]")[1].startswith(b"\x89PNG")
    table = pd.read_csv(io.BytesIO(save(page, "#knockout [data-format=csv]")[1]))
    rows = study.summary.query("measure == 'knockout' and series != 'all'")
    rows = rows[(rows["position"] == ELSEWHERE) & (rows["dataset"] == ODD_DATASET)]
    assert list(table["value"]) == pytest.approx(list(rows["value"]), abs=1e-4, nan_ok=True)


def test_detectors_have_plain_names_and_a_result_in_words(page, deeper):
    ticks = show(page, "detectors").locator(".ytick").all_text_contents()
    assert {"Saved detector", "Published probe", "Asking the model", "my_own"} < set(ticks)
    auroc = deeper.detectors.set_index("method")["auroc"]["default"]
    assert f"reaches AUROC {auroc:.2f}" in page.locator(".result").last.inner_text()


def test_a_run_of_format_1_lists_the_rows_that_it_counted(browser, tmp_path):
    study = al.load_study(FIXTURES / "format-1" / "run")
    figures = ["share", "knockout_distribution", "baselines", "heads", "detectors"]
    with opened(browser, write_report(study, tmp_path / "old.html"), LAPTOP) as page:
        lines = counts_of_every_line(page, figures)
    wrong = lines[lines["listed"] != lines["n"]]
    assert list(lines["figure"].unique()) == figures
    assert wrong.empty, wrong.to_string()


def test_ten_thousand_rows_stay_under_15_mb_and_are_all_listed(browser, study, tmp_path):
    positions = sorted(pathways.POSITIONS, key=lambda name: name != pathways.DEFAULT_POSITION)
    # A summary's size does not depend on the number of rows, and its bootstrap is the slow part.
    one = made_up_study(tmp_path / "few", layers=32, positions=positions[:1]).summary
    elsewhere = one[one["measure"].isin(study.summary.query("position == @ELSEWHERE")["measure"])]
    summary = pd.concat([one, *(elsewhere.assign(position=name) for name in positions[1:])])
    large = made_up_study(tmp_path, rows=10_000, layers=32, positions=positions, summary=summary)
    path = write_report(large, tmp_path / "report.html")
    assert path.stat().st_size < 15e6
    with browser.new_context(offline=True, **LAPTOP) as context:
        page = context.new_page()
        page.goto(path.as_uri(), timeout=PATIENCE)
        settle(page)
        assert page.locator("#knockout .point").count()
        assert page.inner_text("#table [role=status]") == "10,000 examples"
