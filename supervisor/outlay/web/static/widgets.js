// The small pieces that every view uses.

import { h } from "./dom.js";
import { dollars } from "./format.js";
import { currentSpan } from "./run.js";
import { pill, statusPill } from "./status.js";

export const UNCONFIRMED =
  "An unconfirmed charge is the most that a call could have cost, for one that was cut off or " +
  "never reported its cost. It counts against budgets and caps.";

export function workerPill(worker, run) {
  const { outcome, replaced, spans } = worker;
  if (replaced) return pill("replaced", "idle");
  if (outcome) return statusPill(outcome.status, outcome.stop_reason);
  if (run.view.questions.some((question) => question.worker === worker.id)) {
    return statusPill("waiting");
  }
  if (!spans.length) return pill("not started", "idle");
  if (run.view.status === "running") return pill(currentSpan(worker)?.label ?? "working", "busy");
  if (run.standing === "waiting") return pill("waiting", "idle");
  return statusPill(run.standing, run.result?.stop_reason);
}

export function unconfirmedPill(nano) {
  return nano > 0 && pill(`${dollars(nano)} unconfirmed`, "warn");
}

/** Outlay's own workers have names in brackets, which read better without. */
export function nameOf(worker) {
  return worker.id.match(/\((.*)\)$/)?.[1] ?? worker.id;
}

export function workerName(worker) {
  const properties = { "--colour": worker.colour, "data-own": String(worker.own) };
  return h("span.worker-name", properties, nameOf(worker));
}

export function agentPill({ agent }) {
  return agent && h("span.pill.agent", { title: "Its agent" }, agent);
}

export function fileNames(label, names) {
  const listed = names.map((name) => h("code", name));
  return names.length > 0 && h("p.files.muted", `${label}: `, listed);
}

export function meter(used, limit, held = 0, unconfirmed = 0) {
  const part = (value) => (limit ? Math.min(value / limit, 1) : 1);
  const sure = part(used - unconfirmed);
  return h("span.meter", { "--sure": sure, "--used": part(used), "--held": part(used + held) });
}

export function card(name, title, aside, ...content) {
  const heading = h("header", h("h2", title), aside);
  return h(`section.card.${name}`, { "aria-label": title }, heading, content);
}

/** For what may be too wide. It can be reached, and so scrolled, with the keyboard. */
export function scroller(label, content) {
  return h("div.scrolls", { tabindex: 0, role: "group", "aria-label": label }, content);
}

export function legend(items) {
  const item = ([key, label]) => h("li", h("i.key", { "data-key": key }), label);
  return h("ul.legend", Object.entries(items).map(item));
}
