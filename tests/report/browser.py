"""Drives a report in headless Chromium, with no network."""

import io
from contextlib import contextmanager

import pandas as pd

PATIENCE = 120_000  # milliseconds, for a machine that runs many tests at once
LAPTOP = {"viewport": {"width": 1366, "height": 768}}
PHONE = {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True}

_WHERE_IS_POINT = """(plot, [wanted, column, row]) => {
  const has = (trace) => Object.keys(wanted).every((key) => trace.meta?.[key] === wanted[key]);
  const curve = plot.data.findIndex((trace) => trace.meta && has(trace)), trace = plot.data[curve];
  column ??= trace.y.indexOf(Math.max(...trace.y));
  const [x, y] = pixelOf(plot, {curve, row, column}), box = plot.getBoundingClientRect();
  return [box.left + x, box.top + y];
}"""
# Picks a point in the middle of every line, and reads how many rows the table then has.
_COUNT_EVERY_LINE = """async (plot) => {
  const found = [];
  for (const spots of spotsByLine(plot)) {
    const {curve, row, column} = spots[spots.length >> 1], data = plot.data[curve];
    const pointNumber = row === null ? column : [row, column];
    plot.emit("plotly_click", {points: [{data, curveNumber: curve, pointNumber}]});
    await null;  // the page awaits its examples once
    const listed = parseInt(document.querySelector("#table [role=status]").textContent);
    const n = (row === null ? data.customdata[column] : data.customdata[row][column])[2];
    found.push({figure: plot.closest(".card").id, ...data.meta, listed, n});
  }
  return found;
}"""
_ROWS = """(rows) => rows.map((row) => [row.dataset.id, Object.fromEntries(
  [...row.cells].map((cell) => [cell.className, cell.firstChild?.textContent ?? ""]))])"""


@contextmanager
def opened(browser, path, screen):
    """A page that must neither complain nor ask for anything but its own file."""
    page, trouble = browser.new_context(offline=True, **screen).new_page(), []
    page.on("console", lambda line: line.type == "error" and trouble.append(line.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda asked: asked.url.startswith("http") and trouble.append(asked.url))
    page.set_default_timeout(PATIENCE)
    page.goto(path.as_uri())
    settle(page)
    yield page
    page.context.close()
    assert not trouble


def settle(page):
    """Wait until the figures in view are drawn, and nothing moves."""
    page.evaluate("new Promise((go) => requestAnimationFrame(() => requestAnimationFrame(go)))")
    page.wait_for_selector("body[aria-busy=false]", timeout=PATIENCE)
    page.evaluate("Promise.allSettled(document.getAnimations().map((each) => each.finished))")


def choose(page, dataset="", position="mlp_out/answer"):
    page.select_option("#dataset", value=dataset)
    page.select_option("#position", value=position)
    settle(page)


def show(page, figure):
    """Unfold a figure, bring it into view, and return its plot."""
    plot = page.locator(f"#{figure} .plot")
    plot.evaluate("p => { (p.closest('details') ?? {}).open = true; p.scrollIntoView(false) }")
    settle(page)
    return plot


def point_at(page, figure, column, row=None, **meta):
    """Where on the screen a point of the first such line is. A `column` of None is its highest."""
    return show(page, figure).evaluate(_WHERE_IS_POINT, [meta, column, row])


def click(page, *point, **meta):
    page.mouse.click(*point_at(page, *point, **meta))
    page.wait_for_selector("#point")
    settle(page)


def listed(page):
    """The id and the cells of every row that the table holds."""
    page.locator("#table .more").evaluate("more => { while (!more.hidden) more.click() }")
    return page.locator("#table tbody tr").evaluate_all(_ROWS)


def counts_of_every_line(page, figures):
    lines = (line for name in figures for line in show(page, name).evaluate(_COUNT_EVERY_LINE))
    return pd.DataFrame(lines)


def save(page, button):
    """The name and the bytes of the file that a button saves."""
    with page.expect_download() as download:
        page.click(button)
    return download.value.suggested_filename, download.value.path().read_bytes()


def saved_table(page):
    return pd.read_csv(io.BytesIO(save(page, "#table .export")[1]))
