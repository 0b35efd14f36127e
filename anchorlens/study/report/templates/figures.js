// Shows the figures that Python drew. Nothing here decides what a figure holds.

const NARROW = matchMedia("(max-width: 760px)");
const PLOT_OPTIONS = { displayModeBar: false, showTips: false };
const TITLE_ROOM = 40; // pixels; the page has its own heading for each figure
const LEGEND_LINE = 19;

/** The variant for the chosen data set, at the chosen position if it was measured there. */
function chooseVariant(variants, { dataset, position, defaultPosition }) {
  const byDataset = variants.some((variant) => variant.dataset !== "");
  const own = variants.filter((variant) => variant.dataset === (byDataset ? dataset : ""));
  const at = (name) => own.find((variant) => variant.position === name);
  return at("") ?? at(position) ?? at(defaultPosition);
}

/** Put the panels in one column, each with its own labels, and make room for a longer legend. */
function stack({ data, layout }) {
  const axes = Object.keys(layout).filter((key) => key.startsWith("yaxis"));
  const entries = data.filter((trace) => trace.showlegend).length;
  layout.height *= (axes.length / layout.grid.rows) * 0.92;
  layout.height += LEGEND_LINE * Math.ceil(entries / 2);
  Object.assign(layout.grid, { rows: axes.length, columns: 1 });
  Object.assign(layout.margin, { l: 0, r: 6 });
  Object.assign(layout.legend, { font: { size: 11 }, itemwidth: 30 });
  for (const key of axes) {
    Object.assign(layout[key], { title: layout.yaxis.title, showticklabels: true });
  }
  layout.dragmode = false; // a finger on the figure should scroll the page
}

/** A copy of a figure without its title, arranged for this screen. Plotly writes to what it draws. */
function onPage(figure, template) {
  const { meta, title, ...layout } = figure.layout;
  const copy = JSON.parse(JSON.stringify({ data: figure.data, layout: { ...layout, template } }));
  copy.layout.height -= TITLE_ROOM;
  copy.layout.margin.t -= TITLE_ROOM;
  if (NARROW.matches) stack(copy);
  return copy;
}

/** Widen a card that would otherwise sit beside a hole. */
function fillRows(section) {
  const halves = [...section.querySelectorAll(".card:not(.wide, [hidden])")];
  if (halves.length % 2) halves.at(-1).classList.add("wide");
}

/** Size a card for its figure before anything is drawn, so that the page does not jump. */
function prepare(card, variants, choice, template) {
  const variant = chooseVariant(variants, choice);
  card.hidden = !variant;
  if (!variant) return null;
  const elsewhere = variant.position !== "" && variant.position !== choice.position;
  card.querySelector(".note").textContent = elsewhere ? `Measured only at: ${choice.defaultLabel}.` : "";
  card.classList.toggle("wide", variant.figure.layout.grid.columns > 1);
  card.figure = variant.figure;
  const shown = onPage(variant.figure, template);
  card.querySelector(".plot").style.height = `${shown.layout.height}px`;
  return shown;
}

async function draw(card, shown, onPoint) {
  const plot = card.querySelector(".plot");
  await Plotly.newPlot(plot, shown.data, shown.layout, PLOT_OPTIONS);
  const listed = ({ points }) => points.find((point) => point.data.meta?.measure);
  plot.on("plotly_click", (event) => listed(event) && onPoint(listed(event), card, event.event?.clientY));
  plot.on("plotly_hover", (event) => plot.classList.toggle("pointing", Boolean(listed(event))));
  plot.on("plotly_unhover", () => plot.classList.remove("pointing"));
}

/** A cell of CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe. */
function csvCell(value) {
  if (typeof value !== "string") return value ?? "";
  return `"${value.replace(/^(?=\s*[=+\-@]|[\t\r])/, "'").replaceAll('"', '""')}"`;
}

function csv(table) {
  const columns = Object.values(table);
  const rows = columns[0].map((_, row) => columns.map((column) => column[row]));
  return [Object.keys(table), ...rows].map((row) => row.map(csvCell).join(",")).join("\n") + "\n";
}

/** Download a card's figure as for a paper, whatever the screen, or its data. */
async function save(card, format, template) {
  const { data, layout } = JSON.parse(JSON.stringify(card.figure));
  const size = { width: 440 + 200 * layout.grid.columns, height: layout.height, scale: format === "png" ? 2 : 1 };
  const href =
    format === "csv"
      ? `data:text/csv;charset=utf-8,${encodeURIComponent(csv(layout.meta.table))}`
      : await Plotly.toImage({ data, layout: { ...layout, template } }, { format, ...size });
  const blob = await (await fetch(href)).blob();
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: `${card.id}.${format}` }).click();
}
