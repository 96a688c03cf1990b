// The small pieces that every view uses.

import { h } from "./dom.js";
import { currentSpan } from "./run.js";

const TONES = { completed: "good", running: "busy", failed: "bad", cancelled: "idle" };
const REASONS = {
  usd: "out of money",
  tokens: "out of tokens",
  steps: "out of steps",
  tool_calls: "out of tool calls",
  deadline: "out of time",
  tenant: "tenant's cap",
};

export function pill(text, tone) {
  return h("span.pill", { "data-tone": tone }, text);
}

export function statusPill(status, reason) {
  if (status === "waiting") return pill("needs approval", "warn");
  const detail = status === "partial" && reason ? `: ${REASONS[reason] ?? reason}` : "";
  return pill(status + detail, TONES[status] ?? "warn");
}

export function workerPill(worker, run) {
  const { outcome, replaced, spans } = worker;
  if (replaced) return pill("replaced", "idle");
  if (outcome) return statusPill(outcome.status, outcome.stop_reason);
  if (run.view.questions.some((question) => question.worker === worker.id)) {
    return statusPill("waiting");
  }
  if (!spans.length) return pill("not started", "idle");
  if (run.view.status !== "running") return pill("paused", "idle");
  return pill(currentSpan(worker)?.label ?? "working", "busy");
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

export function meter(used, limit, held = 0) {
  const part = (value) => (limit ? Math.min(value / limit, 1) : 1);
  return h("span.meter", { "--used": part(used), "--held": part(used + held) });
}

export function card(name, title, aside, ...content) {
  const heading = h("header", h("h2", title), aside);
  return h(`section.card.${name}`, { "aria-label": title }, heading, content);
}

export function legend(items) {
  const item = ([key, label]) => h("li", h("i.key", { "data-key": key }), label);
  return h("ul.legend", Object.entries(items).map(item));
}

export function field(label, input) {
  return h("label.field", h("span", label), input);
}

export function dollarInput(properties) {
  return h("input", { name: "usd", type: "number", min: 0, step: "any", ...properties });
}

/** A form that calls `send(values, button, element)` once at a time, and keeps what was typed if it
 * fails. What `send` returns or throws is shown under it. */
export function form(name, properties, send, ...content) {
  async function onsubmit(event) {
    event.preventDefault();
    const element = event.target;
    const output = element.querySelector("output");
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    try {
      const values = Object.fromEntries(new FormData(element));
      const said = await send(values, event.submitter?.value, element);
      element.reset();
      Object.assign(output, { className: "", textContent: said ?? "" });
    } catch (error) {
      Object.assign(output, { className: "error", textContent: error.message });
    } finally {
      element.ariaBusy = null;
    }
  }
  return h(`form.${name}`, { ...properties, onsubmit }, content, h("output"));
}
