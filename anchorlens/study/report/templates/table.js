// The table of all examples: search, filters, sorting and export.

const FIRST_ROWS = 12;
const MORE_ROWS = 50;
const MOST_ALIASES = 3;
// Letters and marks that Unicode does not split into a plain one and an accent.
const PLAIN = { ı: "i", ł: "l", ø: "o", đ: "d", ð: "d", ħ: "h", þ: "th", ß: "ss", æ: "ae", œ: "oe", ς: "σ", "’": "'", "‘": "'", "“": '"', "”": '"', "–": "-", "—": "-" };
const UNUSUAL = new RegExp(`[${Object.keys(PLAIN).join("")}]`, "g");
const COLLATOR = new Intl.Collator("en", { numeric: true, sensitivity: "base" });

/** Text without case, accents, invisible marks or stray spaces. */
function folded(text) {
  const bare = text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f\p{Cf}]/gu, "");
  return bare.replace(UNUSUAL, (letter) => PLAIN[letter]).replace(/\s+/g, " ").trim();
}

/** Every word must be in the row's own text. A passage has so many that it must hold the phrase. */
function mentions(row, phrase) {
  row.text ??= folded([row.id, wholeText(row.question), wholeText(row.response), ...row.aliases, row.excluded].join(" "));
  if (phrase.split(" ").every((word) => row.text.includes(word))) return true;
  row.part.searchable ??= row.part.passages.map((passage) => folded(passage ?? ""));
  return row.part.searchable[row.context].includes(phrase);
}

/** A line is a row with the layer, the pathway and the values that the table shows of it. */
const SORT_KEYS = {
  question: ({ row }) => wholeText(row.question).trim(),
  response: ({ row }) => wholeText(row.response).trim(),
  grade: ({ row }) => row.grade,
  pathway: ({ pathway }) => pathway,
  shown: ({ values }) => values[0]?.value ?? null,
  score: ({ row }) => row.score,
  split: ({ row }) => row.split,
};

/** Lines without a value come last in either direction. */
function sorted(lines, key, direction) {
  const compare = (a, b) => (typeof a === "string" ? COLLATOR.compare(a, b) : a - b);
  const keyed = lines.map((line) => [key(line), line]);
  keyed.sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : direction * compare(a, b)));
  return keyed.map(([, line]) => line);
}

function counted(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

class ExampleTable {
  constructor(root, parts, onOpen) {
    Object.assign(this, { root, parts, onOpen, point: null, order: null, find: (selector) => root.querySelector(selector) });
    this.form = this.find("form");
    this.form.oninput = () => this.refresh();
    this.form.onreset = () => setTimeout(() => this.form.dispatchEvent(new Event("input")));
    this.form.onsubmit = (event) => event.preventDefault();
    this.find(".more").onclick = () => this.extend(MORE_ROWS)?.querySelector("button").focus({ preventScroll: true });
    this.find(".export").onclick = () => this.save();
    for (const button of root.querySelectorAll("[data-sort]")) button.onclick = () => this.sortBy(button);
  }

  /** List only the rows behind a point, or with null all of them. The filters stay as they are. */
  setPoint(point) {
    this.point?.unmark();
    this.point = point;
    Object.assign(this.find("#point"), { textContent: point?.title ?? "", hidden: !point });
    this.refresh();
  }

  /** Each press of a heading sorts up, then down, and then as the run had it. */
  sortBy(button) {
    const was = button.parentNode.getAttribute("aria-sort");
    const direction = was === null ? 1 : was === "ascending" ? -1 : 0;
    this.find("[aria-sort]")?.removeAttribute("aria-sort");
    if (direction) button.parentNode.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    this.order = direction ? [SORT_KEYS[button.dataset.sort], direction] : null;
    this.refresh();
  }

  /** The lines before any filter, with their `parts`, and the `label` and number of their values. */
  source() {
    const { point } = this;
    const controls = readControls();
    const position = point?.position ?? controls.position;
    const line = (row, layer, grids, at) => {
      const readings = row.readings(position);
      const values = (grids ?? readings?.experiments[0].slice(1) ?? []).map((grid) => row.read(grid, at ?? readings?.layer ?? 0));
      return { row, layer: readings && (layer ?? readings.layer), pathway: row.pathway(position, layer), values: values.every(Boolean) ? values : [] };
    };
    if (!point) {
      const parts = this.parts.filter((part) => [part.dataset, ""].includes(controls.dataset));
      return { position, parts, label: "knockout", width: 2, lines: parts.flatMap((part) => part.rows.map((row) => line(row))) };
    }
    const part = this.parts.find(({ model, dataset }) => model === point.model && dataset === point.dataset);
    const { label, members, shown, sweep } = part.listings[point.key] ?? { shown: [] };
    const rows = part.rows.filter((row) => members && row.split === "test" && row.within(members, point.index));
    const lines = rows.map((row) => line(row, sweep ? null : point.layer, shown, point.layer));
    return { position, parts: [part], label, width: shown.length, lines };
  }

  refresh() {
    const { lines, ...source } = this.source();
    const { words, model, grade, pathway, split, least, most } = Object.fromEntries(new FormData(this.form));
    const phrase = folded(words);
    const is = (wanted, value) => !wanted || wanted === value;
    const scored = ({ score }) => !(least || most) || (score !== null && (least || 0) / 100 <= score && score <= (most || 100) / 100);
    const matches = lines.filter(
      ({ row, ...line }) =>
        is(model, row.part.model) && is(grade, row.grade) && is(split, row.split) && is(pathway, line.pathway) &&
        scored(row) && (!phrase || mentions(row, phrase)),
    );
    Object.assign(this, { shown: source, lines: this.order ? sorted(matches, ...this.order) : matches });
    this.describe(lines);
    this.find("tbody").replaceChildren();
    this.find(".list").scrollTop = 0;
    this.extend(FIRST_ROWS);
  }

  /** Write the status line, and say under the headings what their columns hold. */
  describe(all) {
    const { parts, label, width, position } = this.shown;
    const some = this.lines.length < all.length ? `${this.lines.length.toLocaleString("en")} of ` : "";
    let status = some + counted(all.length, "example");
    if (this.point) status += ` behind this point, from ${parts[0].model} on ${parts[0].dataset}`;
    const { rows, ...shares } = parts[0].shares;
    const details = position === readControls().defaultPosition ? shares.details : shares.other_positions;
    if (rows < 1) status += `. To stay small, this file holds ${scoreText(rows)} of the rows; the figures use them all`;
    else if (details < 1) status += `. To stay small, this file has these probabilities for only ${scoreText(details)} of the rows`;
    this.find("[role=status]").textContent = status;
    const layers = new Set(all.flatMap(({ layer }) => layer ?? []));
    this.find("th.pathway small").textContent = layers.size === 1 ? `at layer ${[...layers]}` : "at the chosen layer";
    this.find("th.shown button").textContent = width === 2 ? "P(correct)" : "Score";
    this.find("th.shown small").textContent = width === 2 ? `before and after ${label}` : width ? label : "";
  }

  /** Add rows, and return the first of them. */
  extend(number) {
    const body = this.find("tbody");
    const added = this.lines.slice(body.rows.length, body.rows.length + number).map((line) => this.tableRow(line));
    body.append(...added);
    this.find(".more").hidden = body.rows.length === this.lines.length;
    return added[0];
  }

  tableRow({ row, pathway, values }) {
    const cell = (name, ...children) => element("td", { class: name }, ...children);
    const labelled = (name, label, ...children) => element("td", { class: name, "data-label": label }, ...children);
    const small = (...words) => words.some(Boolean) && element("small", {}, words.filter(Boolean).join(" · "));
    const { parts } = this.shown;
    const origin = ["model", "dataset"].map((name) => parts.some((part) => part[name] !== row.part[name]) && row.part[name]);
    const others = row.aliases.length > MOST_ALIASES ? ` and ${row.aliases.length - MOST_ALIASES} more` : "";
    const gold = row.aliases.length > 0 && `Gold: ${row.aliases.slice(0, MOST_ALIASES).join(" / ")}${others}`;
    const verdicts = values.length === 2 ? new Set(values.map(({ trusted }) => (trusted ? "trusts" : "doubts"))) : [];
    const question = wholeText(row.question).trim() ? anchored(row.question) : ["(no question)"];
    const made = element(
      "tr",
      { "data-id": row.id },
      cell("question", element("button", {}, element("span", { class: "typed" }, ...question)), small(row.excluded && `Excluded: ${row.excluded}`, this.counted(row))),
      cell("response", element("span", { class: "typed" }, ...anchored(row.response)), small(gold)),
      cell("grade", gradeTag(row.grade)),
      cell("pathway", pathwayTag(pathway)),
      labelled("shown", this.shown.width === 2 ? "P(correct)" : this.shown.label ?? "", changeText(values), small([...verdicts].join(", then "))),
      labelled("score", "Detector", scoreText(row.score), small(row.withheld && "withheld")),
      cell("split", row.split, small(...origin)),
    );
    made.onclick = ({ target }) => {
      const selecting = !getSelection().isCollapsed && made.contains(getSelection().anchorNode);
      if (target.closest("button") || !selecting) this.onOpen(row, this.shown.position);
    };
    return made;
  }

  /** What the picked point measures of a row, if no column shows it. */
  counted({ idk, popularity }) {
    if (this.point?.measure.endsWith("idk")) return idk ? "abstains when it may" : "does not abstain";
    return this.point?.measure.endsWith("popularity") && `popularity ${popularity.toLocaleString("en")}`;
  }

  /** Download every line that passes the filters, in the table's order. */
  save() {
    const { label, width, position } = this.shown;
    const names = width === 2 ? ["p_correct", `p_correct after ${label}`] : [label].slice(0, width);
    const columns = {
      model: ({ row }) => row.part.model,
      dataset: ({ row }) => row.part.dataset,
      id: ({ row }) => row.id,
      split: ({ row }) => row.split,
      excluded: ({ row }) => row.excluded,
      passage: ({ row }) => row.passage,
      question: ({ row }) => wholeText(row.question),
      response: ({ row }) => wholeText(row.response),
      gold: ({ row }) => row.aliases.join(" | "),
      grade: ({ row }) => row.grade,
      detector: ({ row }) => row.score,
      withheld: ({ row }) => row.withheld,
      position: ({ pathway }) => pathway && position,
      layer: ({ layer }) => layer,
      pathway: ({ pathway }) => pathway,
      ...Object.fromEntries(names.map((name, i) => [name, ({ values }) => values[i] && Number(values[i].value.toPrecision(6))])),
    };
    const table = Object.fromEntries(Object.entries(columns).map(([name, cell]) => [name, this.lines.map(cell)]));
    download(csvFile(table), ["examples", this.point?.title, position], "csv");
  }
}
