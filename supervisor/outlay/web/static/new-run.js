// The forms that start a run: afresh, or as a follow-up.

import { amountInput, typedDollars } from "./amounts.js";
import { post } from "./api.js";
import { h } from "./dom.js";
import { field, form } from "./forms.js";
import { card } from "./widgets.js";

/** In base64, this much is just under the largest body that the service takes. */
const MOST_MEGABYTES = 22;
/** Sending a form again, after its answer was lost, must not pay for a second run. */
const keys = new Map();

export function startCard() {
  const planned = h("input", { name: "plan", type: "checkbox", checked: true });
  const rest = [h("label.check", planned, "Plan it first"), h("button.primary", "Start run")];
  const choices = ({ plan }) => ({ plan: Boolean(plan) });
  return card("new", "New run", null, runForm("new run", "Task", choices, rest));
}

export function followUpCard(id) {
  const button = h("button.primary", "Send follow-up");
  const fields = runForm(`after ${id}`, "Next message", () => ({ follows: id }), button);
  return card("new", "Follow up", null, fields);
}

/** `choices` turns the form's values into the request's other fields. */
function runForm(draft, label, choices, rest) {
  async function start(values, _, element) {
    const budget = { usd: typedDollars(values.usd) };
    if (!keys.has(draft)) keys.set(draft, crypto.getRandomValues(new Uint32Array(4)).join("-"));
    const attachments = await uploads([...element.elements.files.files]);
    const body = { task: values.task, budget, attachments, ...choices(values) };
    const run = await post("runs", body, { "Idempotency-Key": keys.get(draft) });
    keys.delete(draft);
    location.hash = new URLSearchParams({ run: run.run_id });
  }
  const chooser = h("input", { name: "files", type: "file", multiple: true });
  return form(
    "start",
    { draft, edited: () => keys.delete(draft) },
    start,
    field(label, h("textarea", { name: "task", rows: 3, required: true })),
    field("Budget ($)", amountInput("usd", { value: "1.00", required: true })),
    field("Attach pictures, PDFs or text", chooser),
    rest,
  );
}

function uploads(files) {
  if (files.reduce((sum, file) => sum + file.size, 0) > MOST_MEGABYTES * 1e6) {
    throw new Error(`The files are over ${MOST_MEGABYTES} MB in all: attach less.`);
  }
  return Promise.all(files.map(async (file) => ({ name: file.name, data: await base64(file) })));
}

function base64(file) {
  const { promise, resolve, reject } = Promise.withResolvers();
  const reader = new FileReader();
  reader.onload = () => resolve(file.size ? reader.result.split(",").at(-1) : "");
  reader.onerror = () => reject(new Error("A file can't be read: choose it again."));
  reader.readAsDataURL(file);
  return promise;
}
