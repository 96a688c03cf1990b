// The answer as it is written, read from the run's event stream.

import { streamed } from "./api.js";

export class Draft {
  text = "";
  #connection;
  #frame;

  constructor(id, { redraw, refresh }) {
    Object.assign(this, { id, redraw, refresh });
  }

  /** Call it at each update: a stream that has broken off is then opened again. */
  follow({ seq, view }) {
    if (view.status !== "running") this.text = "";
    // A browser has few connections to each host, so a tab that is out of sight gives up its own.
    if (view.status !== "running" || document.hidden) this.close();
    else if (!this.#connection) this.#read(seq);
  }

  close() {
    this.#connection?.abort();
    this.#connection = null;
  }

  async #read(after) {
    const connection = (this.#connection = new AbortController());
    const path = `runs/${encodeURIComponent(this.id)}/events?text=true`;
    for await (const { type, text } of streamed(path, after, connection.signal)) {
      if (type === "text") this.#show(this.text + text);
      if (type === "text_withdrawn") this.#show("");
      if (type === "run_ended") {
        this.refresh();
        break;
      }
    }
    if (this.#connection === connection) this.close();
  }

  #show(text) {
    this.text = text;
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(this.redraw);
  }
}
