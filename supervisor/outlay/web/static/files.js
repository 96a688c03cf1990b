// The files that a run changed, to download, and its diff.

import { download, get, getText } from "./api.js";
import { diffLines } from "./diff.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { form } from "./forms.js";
import { pill } from "./status.js";
import { card } from "./widgets.js";

const FILES_SHOWN = 20;
const LONGEST_DIFF = 200_000;
const CHANGE_TONES = { added: "good", changed: "busy", deleted: "bad" };

export class Files {
  /** Each is a `value` or an `error`, once it has come. */
  #list;
  #diff;
  #seq;

  constructor(id, reader, { redraw }) {
    Object.assign(this, { id, reader, redraw, path: `runs/${encodeURIComponent(id)}` });
  }

  /** Call it at each update. They are listed while the run stands still. */
  follow({ result, seq }) {
    if (!result?.changed_files.length) this.#list = this.#seq = null;
    else if (seq !== this.#seq || this.#list.passing) {
      [this.#seq, this.#diff] = [seq, null];
      this.#list = this.#fetched(get(`${this.path}/files`), this.#list?.error);
    }
    if (this.#diff?.passing) this.#diff = null;
  }

  draw() {
    const { value: files, error } = this.#list ?? {};
    if (error) return card("changes", "Files", null, h("p.error", error));
    if (!files?.length) return null;
    const list = (some) => h("ul.changed", some.map(this.#row, this));
    const rest = files.slice(FILES_SHOWN);
    const save = () => download(`${this.path}/diff`, `outlay-${this.id}.patch`);
    return card(
      "changes",
      "Files",
      form("save", {}, save, h("button.small", "Download the diff")),
      list(files.slice(0, FILES_SHOWN)),
      rest.length > 0 &&
        this.reader.details("files", counted(rest.length, "more file"), () => list(rest)),
      this.reader.details("diff", "The diff", () => this.#drawDiff()),
    );
  }

  #row({ path, change, bytes, unavailable }) {
    const parts = path.split("/");
    const address = `${this.path}/files/${parts.map(encodeURIComponent).join("/")}`;
    const button = h("button.small", { "aria-label": `Download ${path}` }, "Download");
    return h(
      "li",
      { key: path },
      h("code", path),
      pill(change, CHANGE_TONES[change]),
      change !== "deleted" && [
        h("span.figure.muted", counted(bytes, "byte")),
        unavailable
          ? h("span.muted", unavailable)
          : form("save", {}, () => download(address, parts.at(-1)), button),
      ],
    );
  }

  #drawDiff() {
    const drawn = (patch) => [
      h("pre", diffLines(patch.slice(0, LONGEST_DIFF))),
      patch.length > LONGEST_DIFF && h("p.muted", "That is its start. Download it for the rest."),
    ];
    this.#diff ??= this.#fetched(getText(`${this.path}/diff?binary=false`).then(drawn));
    const { value, error } = this.#diff;
    return value ?? (error ? h("p.error", error) : h("p.muted", "Loading…"));
  }

  /** An error that may be `passing` is shown until another try has worked. */
  #fetched(promise, lastError) {
    const outcome = { error: lastError };
    const got = (value) => Object.assign(outcome, { value, error: null });
    const failed = ({ message, status }) =>
      Object.assign(outcome, { error: message, passing: !(status < 500) });
    promise.then(got, failed).then(this.redraw);
    return outcome;
  }
}
