// Keeps the page in step with its controls.

const DRAW_AHEAD = 500; // pixels beyond the screen

function readControls() {
  const [dataset, position] = ["dataset", "position"].map((id) => document.getElementById(id));
  const usual = [...position.options].find((option) => option.defaultSelected);
  return { dataset: dataset.value, position: position.value, defaultPosition: usual.value, defaultLabel: usual.text };
}

/** Hide the text that belongs to another data set or position, and say what does not follow. */
function filterText({ dataset, position, defaultPosition }) {
  for (const item of document.querySelectorAll("[data-dataset], [data-position]")) {
    const own = item.dataset;
    item.hidden = (dataset !== "" && (own.dataset ?? dataset) !== dataset) || (own.position ?? position) !== position;
  }
  for (const note of document.querySelectorAll("#own-positions, #fewer-claims")) note.hidden = position === defaultPosition;
  document.getElementById("whole-run").hidden = dataset === "";
}

function distanceFromView({ root }) {
  const { top, bottom } = root.getBoundingClientRect();
  return Math.max(0, top - innerHeight, -bottom);
}

/** A figure waits until it comes near, except that a new page draws all that it would print. */
function isWanted(card) {
  return distanceFromView(card) <= DRAW_AHEAD || !(card.drawn || card.root.closest("details"));
}

/** Open the fold that holds the target of the address, such as a claim's figure. */
function revealTarget() {
  const target = document.getElementById(location.hash.slice(1));
  if (!target?.closest("details")) return;
  target.closest("details").open = true;
  target.scrollIntoView();
}

/** The table, with the ways into it. Returns the table and its dock. */
async function startExamples() {
  const [overlays, dialog, search] = [new Overlays(), ...["example", "search"].map((id) => document.getElementById(id))];
  const table = new ExampleTable(document.getElementById("table"), await loadExamples(), exampleOpener(dialog, overlays));
  const dock = new Dock(table, overlays);
  search.oninput = () => {
    table.form.words.value = search.value;
    dock.show(null, { y: search.getBoundingClientRect().bottom });
  };
  search.onkeydown = (event) => {
    if (event.key !== "Enter") return;
    search.oninput();
    table.root.focus({ preventScroll: true });
  };
  table.form.addEventListener("input", () => (search.value = table.form.words.value));
  addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || !overlays.closers.length) return;
    event.preventDefault();
    overlays.close();
  });
  if (search.value) search.oninput();
  else table.refresh();
  return { table, dock };
}

function main() {
  let examples;
  let drawing = false;
  const cards = [...document.querySelectorAll(".card")].map((root) => new Card(root, listPoint));

  async function listPoint(point, around) {
    const { table, dock } = await examples;
    dock.show(point, around);
    point.mark();
    table.root.focus({ preventScroll: true });
  }

  // One figure at a time, the nearest first, so that the page answers at once.
  async function drawNearby() {
    if (drawing) return;
    drawing = true;
    const waiting = () => cards.filter((card) => card.stale && isWanted(card));
    for (let next = waiting(); next.length; next = waiting()) {
      document.body.setAttribute("aria-busy", "true");
      await next.sort((a, b) => distanceFromView(a) - distanceFromView(b))[0].draw();
      await new Promise((resume) => setTimeout(resume));
      examples ??= startExamples();
    }
    drawing = false;
    await (examples ??= startExamples());
    document.body.setAttribute("aria-busy", drawing);
  }

  function arrange() {
    const choice = readControls();
    filterText(choice);
    for (const card of cards) card.choose(choice);
    document.querySelectorAll(".cards").forEach(fillRows);
    drawNearby();
  }

  for (const control of document.querySelectorAll(".controls select")) {
    control.onchange = () => {
      examples?.then(({ table }) => table.setPoint(null));
      arrange();
    };
  }
  addEventListener("resize", arrange);
  addEventListener("scroll", drawNearby, { passive: true });
  addEventListener("toggle", drawNearby, { capture: true });
  addEventListener("hashchange", revealTarget);
  arrange();
  revealTarget();
}

main();
