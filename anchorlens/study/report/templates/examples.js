// Lists the examples behind a point. Users' text only ever enters the page as text nodes.

const ABSENT = 255;
const PAGE_ROWS = 50;
const CLEARANCE = 80; // pixels kept between the clicked point and the sheet

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** The rows that a point counts, each with its codes for P(correct) before and after. */
function rowsBehind(part, listing, arrays, point, layer) {
  const bits = listing.members + Math.min(point, listing.points - 1) * Math.ceil(part.rows.length / 8);
  return part.rows.flatMap((row, i) => {
    const member = ((arrays[bits + (i >> 3)] >> (i & 7)) & 1) !== listing.flip;
    const codes = listing.planes.map((start) => arrays[start + i * listing.layers + layer]);
    return member && !codes.includes(ABSENT) ? [{ row, codes }] : [];
  });
}

function anchored(pieces) {
  return pieces.map((piece) => (piece[0] === " " ? piece.slice(1) : element("mark", { className: piece[0] }, piece.slice(1))));
}

/** A code is whole percent, plus one if the verdict is "correct". */
function verdictOf(code) {
  const correct = code > 50;
  return { correct, percent: `${code - correct}%`, word: correct ? "correct" : "wrong" };
}

function exampleRow({ row: [id, question, response, aliases, others, right, idk, popularity], codes }, labels, measure) {
  const cell = (label, className, ...children) => {
    const made = element("td", { className }, ...children);
    if (label) made.dataset.label = label;
    return made;
  };
  const aside = (text) => element("span", { className: "grade" }, text);
  let counted = "";
  if (measure.endsWith("idk")) counted = idk ? "abstains" : "answers";
  if (measure.endsWith("popularity")) counted = `popularity ${popularity.toLocaleString("en")}`;
  const verdicts = codes.map(verdictOf);
  const made = element(
    "tr",
    { title: id },
    cell("", "typed question", ...anchored(question), counted ? aside(counted) : ""),
    cell("Response", "typed response", ...anchored(response), aside(right ? "✓ right" : "✕ wrong")),
    cell("Gold", "typed gold", aliases.join(" / "), others ? aside(`+${others} more`) : ""),
    ...verdicts.map(({ correct, percent, word }, i) =>
      verdicts.length === 1
        ? cell(labels[i], "verdict", percent)
        : cell(labels[i], correct === verdicts[0].correct ? "verdict" : "verdict flipped", word, aside(`P = ${percent}`)),
    ),
  );
  made.dataset.id = id;
  return made;
}

function searchable({ row: [, question, response, aliases] }) {
  const whole = (pieces) => pieces.map((piece) => piece.slice(1)).join("");
  return [whole(question), whole(response), ...aliases].join("\n").toLowerCase();
}

/** The sheet at the foot of the page. */
class ExampleSheet {
  constructor(root, parts, arrays) {
    Object.assign(this, { root, parts, arrays, find: (selector) => root.querySelector(selector) });
    this.find(".close").onclick = () => this.close();
    this.find(".more").onclick = () => this.extend();
    this.find("input").oninput = () => this.filter();
    addEventListener("keydown", (event) => event.key === "Escape" && this.close());
  }

  open(point, card, clickedAt) {
    const { model, dataset, position, measure, series } = point.data.meta;
    const part = this.parts.find((part) => part.model === model && part.dataset === dataset);
    const layer = point.customdata[3];
    const head = point.data.type === "heatmap" ? [point.y] : [];
    const listing = part.listings[[position, measure, series, ...head].join("|")];
    this.rows = rowsBehind(part, listing, this.arrays, head.length ? layer : point.pointNumber, layer ?? 0);
    this.measure = measure;
    this.labels = layer === null ? [`Score of ${listing.change}`] : ["Verdict before", `After ${listing.change}`];
    const place = [layer === null ? "" : `layer ${layer}`, ...head.map((n) => `head ${n}`)];
    if (point.data.type === "bar") place.push(`ΔP near ${point.x}`);
    const group = /Anchored|judged/.test(series) ? series : "";
    this.find("h3").textContent = [card.querySelector("h3").textContent, group, ...place].filter(Boolean).join(" · ");
    this.source = `${model} on ${dataset}.`;
    if (part.rows.length < part.total) {
      this.source += ` To stay small, this file holds ${part.rows.length} of the ${part.total} test rows; the figures use them all.`;
    }
    this.find("th.before").textContent = this.labels[0];
    Object.assign(this.find("th.after"), { textContent: this.labels[1] ?? "", hidden: !this.labels[1] });
    this.root.hidden = false;
    this.find("input").value = "";
    this.filter();
    const covered = clickedAt + CLEARANCE - this.root.getBoundingClientRect().top;
    if (covered > 0) scrollBy(0, covered);
  }

  filter() {
    const words = this.find("input").value.toLowerCase();
    this.matches = words ? this.rows.filter((row) => searchable(row).includes(words)) : this.rows;
    const counted = `${this.rows.length} ${this.rows.length === 1 ? "example" : "examples"}`;
    this.find("[role=status]").textContent = `${words ? `${this.matches.length} of ` : ""}${counted}: ${this.source}`;
    this.find("tbody").replaceChildren();
    this.find(".list").scrollTop = 0;
    this.extend();
  }

  extend() {
    const body = this.find("tbody");
    const next = this.matches.slice(body.rows.length, body.rows.length + Math.max(PAGE_ROWS, body.rows.length));
    body.append(...next.map((row) => exampleRow(row, this.labels, this.measure)));
    this.find(".more").hidden = body.rows.length === this.matches.length;
  }

  close() {
    this.root.hidden = true;
  }
}
