// One example, opened. example.html writes the same markup for Jupyter, and a test compares them.

function anchored(pieces) {
  return pieces.map((piece) => (piece[0] === " " ? piece.slice(1) : element("mark", { class: piece[0] }, piece.slice(1))));
}

function gradeTag(grade) {
  return grade && element("span", { class: `grade ${grade}` }, grade);
}

function pathwayTag(pathway) {
  return pathway && element("span", { class: `pathway ${pathway[0]}` }, pathway);
}

function scoreText(score) {
  return score === null ? "" : `${Math.floor(100 * score + 0.5)}%`;
}

function changeText(values) {
  return values.map((value) => value.text).join(" → ");
}

/** The experiments that a row took part in, each with its values before and after at every layer. */
function experimentsOf(row, readings) {
  const all = (readings?.experiments ?? []).map(([label, ...grids]) => ({
    label,
    pairs: Array.from({ length: grids[0].layers }, (_, layer) => grids.map((grid) => row.read(grid, layer))),
  }));
  return all.filter(({ pairs }) => pairs.flat().every(Boolean));
}

function experimentPanel({ label, pairs }, layer) {
  const line = (name, side) =>
    element("polyline", { class: name, points: pairs.map((pair, k) => `${k + 0.5},${100 - pair[side].percent} `).join("") });
  const flips = pairs.map(([before, after], k) => (before.trusted === after.trusted ? "" : `M${k} 0h1v100h-1z`));
  const drawing = element(
    "svg",
    { viewBox: `0 0 ${pairs.length} 100`, preserveAspectRatio: "none", "aria-hidden": "true" },
    element("path", { class: "flips", d: flips.join("") }),
    element("path", { class: "guides", d: `M0 50H${pairs.length}M${layer + 0.5} 0V100` }),
    line("before", 0),
    line("after", 1),
  );
  const caption = [element("b", {}, label), element("span", {}, `${changeText(pairs[layer])} at layer ${layer}`)];
  return element("figure", {}, element("figcaption", {}, ...caption), element("div", { class: "axes", "data-last": pairs.length - 1 }, drawing));
}

function numbersTable(experiments) {
  const line = (tag, first, cell) =>
    element("tr", {}, element(tag, {}, first), ...experiments.map((each) => element(tag, { class: "number" }, cell(each))));
  const head = element("thead", {}, line("th", "Layer", (each) => each.label));
  const lines = experiments[0].pairs.map((_, k) => line("td", `${k}`, (each) => changeText(each.pairs[k])));
  const frame = { class: "scroll", tabindex: 0, role: "group", "aria-label": "P(correct) by layer" };
  const table = element("div", frame, element("table", {}, head, element("tbody", {}, ...lines)));
  return element("details", { class: "fold" }, element("summary", {}, "The numbers at every layer"), table);
}

function exampleView(row, { position, positionLabel }) {
  const [anchorKey, curveKey] = document.querySelector("#example template").content.cloneNode(true).children;
  curveKey.querySelector(".where").textContent = positionLabel;
  const readings = row.readings(position);
  const experiments = experimentsOf(row, readings);
  const text = (name, ...content) => [element("dt", {}, name), element("dd", { class: "typed" }, ...content)];
  const figure = (name, value) => value && element("div", {}, element("dt", {}, name), element("dd", {}, value));
  const missing = readings
    ? "To stay small, this file leaves out this row's curves. study.example(id) shows them in Python."
    : "No probe read this row at this position.";
  const panels = element("div", { class: "panels" }, ...experiments.map((each) => experimentPanel(each, readings.layer)));
  return element(
    "div",
    { class: "example" },
    element("p", { class: "muted" }, [row.id, row.part.model, row.part.dataset, row.split].join(" · ")),
    element(
      "dl",
      { class: "texts" },
      ...(row.passage ? text("Passage", element("mark", { class: "p" }, row.passage)) : []),
      ...text("Question", ...anchored(row.question)),
      ...text("Response", ...anchored(row.response)),
      ...(row.aliases.length ? text("Gold answer", row.aliases.join(" / ")) : []),
    ),
    anchorKey,
    element(
      "dl",
      { class: "figures" },
      figure("Excluded", row.excluded),
      figure("Grade", gradeTag(row.grade)),
      figure(`Pathway at layer ${readings?.layer}`, pathwayTag(row.pathway(position))),
      figure("Detector's score", scoreText(row.score)),
      figure("Score withheld in use", row.withheld),
    ),
    ...(experiments.length ? [curveKey, panels, numbersTable(experiments)] : [element("p", { class: "muted" }, missing)]),
  );
}
