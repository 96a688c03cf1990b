// How a run or a worker stands, in a word or two.

import { h } from "./dom.js";

const TONES = {
  completed: "good",
  running: "busy",
  failed: "bad",
  cancelled: "idle",
  queued: "idle",
};
const WORDS = { waiting: "needs approval", decided: "ready to resume" };
const REASONS = {
  usd: "out of money",
  tokens: "out of tokens",
  steps: "out of steps",
  tool_calls: "out of tool calls",
  deadline: "out of time",
  tenant: "tenant's cap",
};

/** A run is `waiting` only while there is something to approve. After that its service takes it
 * up again; with no service it is `decided`, and a person must resume it. */
export function standingOf({ status, service }, asking) {
  if (asking) return "waiting";
  if (status !== "waiting") return status;
  return service ? "queued" : "decided";
}

export function pill(text, tone) {
  return h("span.pill", { "data-tone": tone }, text);
}

export function statusPill(standing, reason) {
  const detail = standing === "partial" && reason ? `: ${REASONS[reason] ?? reason}` : "";
  return pill((WORDS[standing] ?? standing) + detail, TONES[standing] ?? "warn");
}
