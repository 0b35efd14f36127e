// Unpacks what packing.py stored. Users' text only ever enters the page as text nodes.

const ABSENT = 255;
const arrivals = new Map();

/** A promise that a block of data has been read, which the page announces after the block. */
function arrival(name) {
  if (!arrivals.has(name)) {
    let announce;
    arrivals.set(name, Object.assign(new Promise((resolve) => (announce = resolve)), { announce }));
  }
  return arrivals.get(name);
}

function fromBase64(encoded) {
  if (Uint8Array.fromBase64) return Uint8Array.fromBase64(encoded); // several times as fast
  const text = atob(encoded);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
}

async function unpack(name) {
  await arrival(name);
  const bytes = fromBase64(document.getElementById(`data-${name}`).textContent);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("gzip")));
}

function element(tag, attributes, ...children) {
  const drawn = ["svg", "path", "polyline"].includes(tag);
  const made = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.filter(Boolean));
  return made;
}

/** A text is a list of pieces, each of which opens with its anchor's letter or a space. */
function wholeText(pieces) {
  return pieces.map((piece) => piece.slice(1)).join("");
}

/** One row of a study. `slot` is its place among the rows of its split, over which arrays run. */
class Row {
  constructor(part, index, slot, arrays) {
    for (const [name, column] of Object.entries(part.columns)) this[name] = column[index];
    Object.assign(this, { part, slot, arrays, passage: part.passages[this.context] });
    this.grade = this.correct === null ? null : this.correct ? "right" : "wrong";
  }

  /** Whether a mask holds the row at a point. A mask of one point serves them all. */
  within({ start, points, stride, flip }, point) {
    const byte = this.arrays.getUint8(start + Math.min(point, points - 1) * stride + (this.slot >> 3));
    return Boolean((byte >> (this.slot & 7)) & 1) !== flip;
  }

  /** Its value at a layer, or null. A coded one is a probability, and comes with its verdict. */
  read({ start, layers, coded }, layer) {
    const place = this.slot * layers + Math.min(layer, layers - 1);
    if (!coded) {
      const value = this.arrays.getFloat32(start + 4 * place, true);
      return Number.isNaN(value) ? null : { value, text: value.toLocaleString("en", { maximumSignificantDigits: 3 }) };
    }
    const code = this.arrays.getUint8(start + place);
    const trusted = code > 50;
    const percent = code - trusted;
    return code === ABSENT ? null : { value: percent / 100, text: `${percent}%`, percent, trusted };
  }

  readings(position) {
    return this.part.readings[this.split]?.[position];
  }

  /** Its pathway at a layer, by default the chosen one. Null if no probe read it at this position. */
  pathway(position, layer) {
    const readings = this.readings(position);
    if (!readings) return null;
    return this.within(readings.flipped, layer ?? readings.layer) ? "Q-Anchored" : "A-Anchored";
  }
}

/** A part for each model and data set, with its `rows`. */
async function loadExamples() {
  const parts = await (await unpack("examples")).json();
  const arrays = new DataView(await (await unpack("arrays")).arrayBuffer());
  for (const part of parts) {
    const taken = {};
    part.rows = part.columns.split.map((split, index) => {
      taken[split] ??= 0;
      return new Row(part, index, taken[split]++, arrays);
    });
  }
  return parts;
}
