// Unpacks the data, and keeps the page in step with its controls.

async function unpack(name) {
  const bytes = Uint8Array.from(atob(document.getElementById(`data-${name}`).textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

function readControls() {
  const [dataset, position] = ["dataset", "position"].map((id) => document.getElementById(id));
  const usual = [...position.options].find((option) => option.defaultSelected);
  return { dataset: dataset.value, position: position.value, defaultPosition: usual.value, defaultLabel: usual.text };
}

/** Hide the findings and the rows of tables that belong to another data set or position. */
function filterText({ dataset, position }) {
  for (const item of document.querySelectorAll("[data-dataset]")) {
    const own = item.dataset;
    item.hidden = (dataset !== "" && own.dataset !== dataset) || (own.position ?? position) !== position;
  }
  const shown = [...document.querySelectorAll(".findings:not([hidden])")];
  if (shown.length && !shown.some((block) => block.open)) shown[0].open = true;
}

function distanceFromView(card) {
  const { top, bottom } = card.getBoundingClientRect();
  return Math.max(0, top - innerHeight, -bottom);
}

async function main() {
  const { template, cards: variants } = await (await unpack("figures")).json();
  const arrays = new Uint8Array(await (await unpack("arrays")).arrayBuffer());
  const sheet = new ExampleSheet(document.getElementById("examples"), await (await unpack("examples")).json(), arrays);
  const cards = [...document.querySelectorAll(".card")];
  const waiting = new Map();
  const widths = new Map();

  // One figure at a time, the nearest first, so that the page answers at once.
  async function drawWaiting() {
    document.body.setAttribute("aria-busy", "true");
    while (waiting.size) {
      const [card] = [...waiting.keys()].sort((a, b) => distanceFromView(a) - distanceFromView(b));
      const shown = waiting.get(card);
      waiting.delete(card);
      await draw(card, shown, sheet.open.bind(sheet));
      await new Promise((resume) => setTimeout(resume));
    }
    document.body.setAttribute("aria-busy", "false");
  }

  function update() {
    const choice = readControls();
    const before = cards.map((card) => card.figure);
    const shown = cards.map((card) => prepare(card, variants[card.id], choice, template));
    document.querySelectorAll(".cards").forEach(fillRows);
    filterText(choice);
    cards.forEach((card, i) => {
      const changed = card.figure !== before[i] || card.clientWidth !== widths.get(card);
      if (shown[i] && changed) waiting.set(card, shown[i]);
      if (!shown[i]) waiting.delete(card);
      widths.set(card, card.clientWidth);
    });
    if (document.body.getAttribute("aria-busy") !== "true") drawWaiting();
  }

  for (const control of document.querySelectorAll(".controls select")) {
    control.onchange = () => (sheet.close(), update());
  }
  for (const button of document.querySelectorAll(".save button")) {
    button.onclick = () => save(button.closest(".card"), button.dataset.format, template);
  }
  addEventListener("resize", update);
  update();
}

main();
