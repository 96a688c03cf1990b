// What the person reading a run has opened and chosen.

import { h } from "./dom.js";
import { sectionName } from "./turns.js";

export class Reader {
  part = "nano_usd";
  #open = new Set();

  constructor(redraw) {
    this.redraw = redraw;
  }

  choose(part) {
    this.part = part;
    this.redraw();
  }

  /** A section whose `content` is called only while it is open. */
  details(name, summary, content) {
    const open = this.#open.has(name);
    const ontoggle = ({ target }) => {
      if (target.open === this.#open.has(name)) return;
      this.#open[target.open ? "add" : "delete"](name);
      this.redraw();
    };
    const properties = { key: name, id: encodeURIComponent(name), open, ontoggle };
    return h("details", properties, h("summary", summary), open && h("div.inside", content()));
  }

  /** Opens a worker, or one of its turns, and moves there. */
  reveal(worker, turn) {
    const name = sectionName(worker, turn);
    this.#open.add(sectionName(worker)).add(name);
    this.redraw();
    const section = document.getElementById(encodeURIComponent(name));
    section.firstChild.focus({ preventScroll: true });
    section.scrollIntoView();
  }
}
