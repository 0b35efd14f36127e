// Picks a point of a figure by mouse, finger or keyboard, and marks it.
// A spot is {curve, row, column}: a trace's number, a heat map's row or else null, and a place in it.

const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0], Home: [0, -Infinity], End: [0, Infinity] };

/** The lines of a figure, each as the spots that have a value. A row of a heat map is a line. */
function spotsByLine(plot) {
  return plot.data.flatMap((trace, curve) => {
    if (!trace.meta?.measure) return [];
    const rows = trace.z?.map((values, row) => [values, row]) ?? [[trace.y, null]];
    const lines = rows.map(([values, row]) => values.flatMap((value, column) => (value === null ? [] : { curve, row, column })));
    if (trace.meta.methods) lines[0].sort((a, b) => trace.y[b.column] - trace.y[a.column]);
    return lines.filter((spots) => spots.length);
  });
}

/** What a spot shows, and the `key` and `index` under which examples.py lists its rows. */
function describePoint(plot, { curve, row, column }) {
  const trace = plot.data[curve];
  const { model, dataset, position, measure, series, label, methods, labels, datasets } = trace.meta;
  const [x, y] = [trace.x[column], trace.y[row ?? column]];
  const [, , n, layer = null] = row === null ? trace.customdata[column] : trace.customdata[row][column];
  const point = { model, dataset, position, measure, n, layer, index: column, value: trace.z?.[row][column] ?? y };
  if (methods) return { ...point, key: `|${measure}|${methods[column]}`, value: x, words: [labels[column]] };
  if (datasets) return { ...point, key: `|${measure}|${datasets[y]}`, dataset: datasets[x], words: [`fitted on ${datasets[y]}`] };
  const key = [position, measure, series].join("|");
  if (row !== null) return { ...point, key: `${key}|${y}`, index: layer, words: [`layer ${layer}`, `head ${y}`] };
  const along = trace.meta.along && `${trace.meta.along} ${shortNumber(x)}`;
  return { ...point, key, words: [label, layer === null ? "" : `layer ${layer}`, along].filter(Boolean) };
}

function shortNumber(value) {
  return value.toLocaleString("en", { maximumSignificantDigits: 3 }).replace("-", "−");
}

/** A spot's place in pixels, from the figure's top left corner. */
function pixelOf(plot, { curve, row, column }) {
  const trace = plot.data[curve];
  const at = { x: trace.x[column], y: trace.y[row ?? column] };
  if (trace.type === "bar") {
    const below = plot.data.slice(0, curve).filter((other) => other.xaxis === trace.xaxis);
    at.y = below.reduce((sum, other) => sum + other.y[column], at.y / 2);
  }
  return ["x", "y"].map((side) => {
    const axis = plot._fullLayout[trace[`${side}axis`].replace(side, `${side}axis`)];
    return axis._offset + Math.min(Math.max(axis.d2p(at[side]), 0), axis._length);
  });
}

/** A figure's two rings: where the keyboard is, and the point that the table lists. */
class Pointer {
  constructor(card, onPick) {
    const find = (selector) => card.querySelector(selector);
    Object.assign(this, { onPick, plot: find(".plot"), readout: find(".readout"), title: find(".title").textContent });
    this.rings = { cursor: element("i", { class: "ring", hidden: "" }), picked: element("i", { class: "ring picked", hidden: "" }) };
    this.plot.after(...Object.values(this.rings));
    this.spots = { cursor: null, picked: null };
    this.plot.onkeydown = (event) => this.press(event);
    this.plot.onfocus = () => this.say(this.plot.matches(":focus-visible") ? document.getElementById("keys").textContent : "");
    this.plot.onblur = () => {
      this.say("");
      this.rings.cursor.hidden = true;
    };
  }

  /** Listen to a figure that has just been drawn. */
  attach() {
    const listed = ({ points }) => points.find((point) => point.data.meta?.measure);
    this.plot.on("plotly_click", (event) => {
      if (!listed(event)) return;
      const { curveNumber, pointNumber } = listed(event);
      const [row, column] = Array.isArray(pointNumber) ? pointNumber : [null, pointNumber];
      this.pick({ curve: curveNumber, row, column });
    });
    this.plot.on("plotly_hover", (event) => this.plot.classList.toggle("pointing", Boolean(listed(event))));
    this.plot.on("plotly_unhover", () => this.plot.classList.remove("pointing"));
    this.plot.on("plotly_afterplot", () => this.mark("picked", this.spots.picked));
    this.mark("cursor", null);
    this.mark("picked", this.spots.picked);
  }

  mark(name, spot) {
    this.spots[name] = spot;
    this.rings[name].hidden = !spot;
    if (!spot) return;
    const [left, top] = pixelOf(this.plot, spot);
    Object.assign(this.rings[name].style, { left: `${left}px`, top: `${top}px` });
  }

  say(words) {
    this.readout.textContent = words;
  }

  pick(spot) {
    const point = describePoint(this.plot, spot);
    const [{ left, top, width }, [x, y]] = [this.plot.getBoundingClientRect(), pixelOf(this.plot, spot)];
    const around = { x: left + x, y: top + y, middle: left + width / 2 };
    const marking = { mark: () => this.mark("picked", spot), unmark: () => this.mark("picked", null) };
    this.onPick({ ...point, ...marking, title: [this.title, ...point.words].join(" · ") }, around);
  }

  press(event) {
    const picking = ["Enter", " "].includes(event.key);
    if (!this.plot.data || event.altKey || event.metaKey || !(picking || event.key in MOVES)) return;
    event.preventDefault();
    const spot = this.step(...(MOVES[event.key] ?? [0, 0]));
    if (!spot) return;
    this.mark("cursor", spot);
    this.rings.cursor.scrollIntoView({ block: "nearest" });
    const { model, dataset, words, value, n } = describePoint(this.plot, spot);
    this.say(`${[model, dataset, ...words].join(" · ")}: ${shortNumber(value)} (n = ${n})`);
    if (picking) this.pick(spot);
  }

  /** The spot some lines and some points away from the cursor, which starts at the first one. */
  step(down, across) {
    const lines = spotsByLine(this.plot);
    const from = this.spots.cursor;
    if (!from) return lines[0]?.[0];
    const own = lines.findIndex(([first]) => first.curve === from.curve && first.row === from.row);
    const line = lines.at((own + down) % lines.length);
    const distances = line.map((spot) => Math.abs(spot.column - from.column));
    const nearest = distances.indexOf(Math.min(...distances));
    return line[Math.min(Math.max(nearest + across, 0), line.length - 1)];
  }
}
