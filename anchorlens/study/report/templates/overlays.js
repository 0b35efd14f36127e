// What opens over the page: the docked table and an example. Back and Escape close the topmost.

const CLEARANCE = 28; // pixels between a picked point and the docked table
const WIDE = matchMedia("(min-width: 1081px)");
const SIDE_WIDTH = 0.39; // of the screen, which leaves a figure in the other column whole

function covers({ left, right, top, bottom }, { x, y }) {
  return left - CLEARANCE < x && x < right + CLEARANCE && top - CLEARANCE < y && y < bottom + CLEARANCE;
}

/** The edge to dock at, and the pixels to take there. `middle` is that of the point's figure. */
function roomiestEdge({ x, y, middle }) {
  if (middle !== undefined && WIDE.matches) {
    const centred = Math.abs(middle - innerWidth / 2) < CLEARANCE;
    return [(centred ? x : middle) > innerWidth / 2 ? "left" : "right", SIDE_WIDTH * innerWidth];
  }
  return y > innerHeight / 2 ? ["top", y - CLEARANCE] : ["bottom", innerHeight - y - CLEARANCE];
}

/** Each open overlay has an entry in the browser's history. */
class Overlays {
  constructor() {
    this.closers = [];
    history.replaceState(null, "");
    addEventListener("popstate", () => {
      this.closeDownTo(history.state?.overlays ?? 0);
      // Forward may lead to the entry of an overlay that has since been closed.
      history.replaceState({ overlays: this.closers.length }, "");
      if (!this.closers.length) setTimeout(() => (history.scrollRestoration = "auto"));
    });
  }

  open(closer) {
    history.scrollRestoration = "manual"; // closing must not undo the reader's scrolling
    history.pushState({ overlays: this.closers.push(closer) }, "");
  }

  close() {
    if (!this.closers.length) return;
    this.closeDownTo(this.closers.length - 1);
    history.back();
  }

  closeDownTo(number) {
    while (this.closers.length > number) this.closers.pop()();
  }
}

/** Brings the table to the reader, so that the page need not scroll to it. */
class Dock {
  constructor(table, overlays) {
    Object.assign(this, { table, overlays, root: table.root });
    table.find(".close").onclick = () => overlays.close();
  }

  /** Show the table beside `around`: a place on the screen that must stay in view. */
  show(point, around) {
    const docked = this.root.classList.contains("docked");
    const box = this.root.getBoundingClientRect();
    if (!docked) {
      this.root.parentNode.style.height = `${box.height}px`;
      this.root.classList.add("docked");
      this.overlays.open(() => this.hide());
    }
    if (!docked || !point || covers(box, around)) {
      const [edge, room] = roomiestEdge(around);
      this.root.dataset.edge = edge;
      this.root.style.setProperty("--room", `${room}px`);
    }
    if (!this.root.contains(document.activeElement)) this.opener = document.activeElement;
    this.table.setPoint(point);
  }

  hide() {
    this.root.classList.remove("docked");
    this.table.setPoint(null);
    this.root.parentNode.style.height = "";
    this.opener?.focus({ preventScroll: true });
  }
}

/** Returns the function that opens a row in the dialog. */
function exampleOpener(dialog, overlays) {
  dialog.oncancel = dialog.querySelector(".close").onclick = () => overlays.close();
  dialog.onclick = (event) => {
    if (event.target === dialog) overlays.close(); // on the backdrop
  };
  return (row, position) => {
    const positionLabel = [...document.getElementById("position").options].find((option) => option.value === position).text;
    dialog.querySelector(".body").replaceChildren(exampleView(row, { position, positionLabel }));
    dialog.showModal();
    dialog.scrollTop = 0;
    overlays.open(() => dialog.close());
  };
}
