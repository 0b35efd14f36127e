// Shows the figures that Python drew. Nothing here decides what a figure holds.

const NARROW = matchMedia("(max-width: 760px)");
// A tap can count as a double click, which by default would rescale the axes under the finger.
const PLOT_OPTIONS = { displayModeBar: false, showTips: false, doubleClick: "reset" };
const LEGEND_LINE = 19; // pixels
const STACKED_HEIGHT = 0.86; // of a panel's usual height

let plotlyLoaded;

function loadPlotly() {
  plotlyLoaded ??= unpack("plotly").then(async (source) => document.head.append(element("script", {}, await source.text())));
  return plotlyLoaded;
}

/** Put the panels in one column, each with its own labels. */
function stack(layout, panels) {
  Object.assign(layout.grid, { rows: panels, columns: 1 });
  Object.assign(layout.margin, { l: 0, r: 14 });
  Object.assign(layout.legend, { font: { size: 11 }, itemwidth: 30 });
  for (const key of Object.keys(layout).filter((key) => key.startsWith("yaxis"))) {
    Object.assign(layout[key], { title: layout.yaxis.title, showticklabels: true });
  }
  layout.dragmode = false; // a finger on the figure should scroll the page
}

/** One figure of the page. It is unpacked only when it is first drawn. */
class Card {
  constructor(root, onPick) {
    Object.assign(this, { root, plot: root.querySelector(".plot"), outlines: INDEX.cards[root.id] });
    this.pointer = new Pointer(root, onPick);
    for (const button of root.querySelectorAll(".save button")) button.onclick = () => this.save(button.dataset.format);
  }

  /** Take the variant for the chosen data set and position, and make room so that nothing jumps. */
  choose({ dataset, position, defaultPosition, defaultLabel }) {
    const byDataset = this.outlines.some((outline) => outline.dataset !== "");
    const own = this.outlines.filter((outline) => outline.dataset === (byDataset ? dataset : ""));
    const at = (name) => own.find((outline) => outline.position === name);
    this.outline = at("") ?? at(position) ?? at(defaultPosition);
    this.root.hidden = !this.outline;
    if (!this.outline) return;
    const { height, rows, columns, panels, entries } = this.outline;
    const elsewhere = ![position, ""].includes(this.outline.position);
    this.root.querySelector(".note").textContent = elsewhere ? `Measured only with probes on the ${defaultLabel}.` : "";
    this.root.classList.toggle("wide", columns > 1);
    this.root.classList.toggle("wider", columns > 2);
    const stacked = height * (panels / rows) * STACKED_HEIGHT + LEGEND_LINE * Math.ceil(entries / 2);
    this.height = NARROW.matches ? stacked : height;
    this.plot.style.height = `${this.height}px`;
    this.plot.classList.toggle("outdated", this.drawn?.outline !== this.outline);
  }

  /** Whether what is drawn is not what the controls and the screen call for. */
  get stale() {
    const folded = this.root.closest("details:not([open])");
    return Boolean(this.outline) && !folded && (this.drawn?.outline !== this.outline || this.drawn.width !== this.plot.clientWidth);
  }

  /** A copy of the chosen variant, because Plotly writes to what it draws. */
  async figure() {
    const place = this.outlines.indexOf(this.outline);
    this.variants ??= unpack(`figure-${this.root.id}`).then((block) => block.json());
    const [variants] = await Promise.all([this.variants, loadPlotly()]);
    return JSON.parse(JSON.stringify({ data: variants[place].data, layout: { ...variants[place].layout, template: INDEX.template } }));
  }

  async draw() {
    const { outline, height } = this;
    const figure = await this.figure();
    const { meta, title, ...layout } = figure.layout;
    layout.height = height;
    layout.margin.t -= meta.title_room;
    if (NARROW.matches) stack(layout, outline.panels);
    this.drawn = { outline, width: this.plot.clientWidth };
    await Plotly.newPlot(this.plot, figure.data, layout, PLOT_OPTIONS);
    this.plot.classList.toggle("outdated", outline !== this.outline);
    this.pointer.attach();
  }

  /** Download the figure as for a paper, whatever the screen, or its data. */
  async save(format) {
    const { position, dataset, columns } = this.outline;
    const { data, layout } = await this.figure();
    const models = [...new Set(layout.meta.table.model)];
    const name = [this.root.id, models.length === 1 ? models[0] : "", dataset, position];
    if (format === "csv") return download(csvFile(layout.meta.table), name, format);
    const size = { width: 440 + 200 * columns, height: layout.height, scale: format === "png" ? 2 : 1 };
    const image = await Plotly.toImage({ data, layout }, { format, ...size });
    download(await (await fetch(image)).blob(), name, format);
  }
}

/** Widen a card that would otherwise sit beside a hole. */
function fillRows(cards) {
  const halves = [...cards.querySelectorAll(".card:not(.wide, [hidden])")];
  if (halves.length % 2) halves.at(-1).classList.add("wide");
}
