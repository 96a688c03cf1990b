// What the person reading a run has opened and chosen, and the links that lead there.

import { h } from "./dom.js";

/** Names a worker, one of its turns, or a note on the whole run: in a link, and as an id. */
export function placeOf({ worker, turn, note }) {
  const parts = worker ? { worker: worker.id, turn: turn?.name } : { note: note.number };
  return placeNamed(new URLSearchParams(Object.entries(parts).filter(([, value]) => value)));
}

function placeNamed(address, names = ["worker", "turn", "note"]) {
  const parts = names.filter((name) => address.has(name));
  return String(new URLSearchParams(parts.map((name) => [name, address.get(name)])));
}

export class Reader {
  part = "nano_usd";
  #open = new Set();
  #printing = false;
  #cameFrom;
  #listening = new AbortController();

  /** `address` has the fields that every link to this run begins with. */
  constructor(redraw, address = {}) {
    Object.assign(this, { redraw, address });
    const listen = (type, handler) =>
      addEventListener(type, handler, { signal: this.#listening.signal });
    listen("beforeprint", () => this.#print(true));
    listen("afterprint", () => this.#print(false));
    listen("keydown", ({ key, target }) => {
      if (key === "Escape" && target.closest(".turns")) this.#cameFrom?.focus();
    });
  }

  close() {
    this.#listening.abort();
  }

  choose(part) {
    this.part = part;
    this.redraw();
  }

  /** A section whose `content` is called only while it is open. On paper, all are. */
  details(name, summary, content) {
    const ontoggle = ({ target }) => {
      if (target.open === this.#isOpen(name)) return;
      this.#open[target.open ? "add" : "delete"](name);
      this.redraw();
    };
    const open = this.#isOpen(name);
    const properties = { key: name, id: name, open, ontoggle };
    return h("details", properties, h("summary", summary), open && h("div.inside", content()));
  }

  /** The properties of a link. Following it adds nothing to the history, so Back leaves the run. */
  linkTo(place) {
    const onclick = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      this.reveal(place);
    };
    return { href: this.#href(place), onclick };
  }

  reveal(place) {
    this.#cameFrom = document.activeElement;
    history.replaceState(null, "", this.#href(place));
    this.followAddress();
  }

  /** Opens the place that the address names and moves there. Says whether there is one. */
  followAddress() {
    const address = new URLSearchParams(location.hash.slice(1));
    const place = placeNamed(address);
    if (!place) return false;
    this.#open.add(placeNamed(address, ["worker"])).add(place);
    this.redraw();
    const section = document.getElementById(place);
    (section?.querySelector("summary") ?? section)?.focus({ preventScroll: true });
    section?.scrollIntoView();
    return Boolean(section);
  }

  #href(place) {
    return `#${[String(new URLSearchParams(this.address)), place].filter(Boolean).join("&")}`;
  }

  #isOpen(name) {
    return this.#printing || this.#open.has(name);
  }

  #print(printing) {
    this.#printing = printing;
    this.redraw();
  }
}
