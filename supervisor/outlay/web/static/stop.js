// Why a run is not going on, and what can be done about it.

import { h } from "./dom.js";
import { NANO, count, date, dollars } from "./format.js";
import { card } from "./widgets.js";

export const LIMIT_NOUNS = {
  steps: "steps",
  tokens: "tokens",
  tool_calls: "tool calls",
  deadline: "seconds",
};
const SET_ASIDE = {
  queued: ["Queued", "It goes on by itself as soon as a place is free."],
  decided: ["Ready to resume", "Nothing is left to approve. Resume it to carry on."],
  parked: ["Parked when the server shut down", "Its work so far is kept, and it can be resumed."],
  interrupted: ["Interrupted", "Its server stopped without warning. It can be resumed."],
};
const NEXT_STEPS = {
  stuck: "Resume it with an instruction that points to another way.",
  unverified: "Resume it with an instruction on what to put right.",
  blocked: "Ask whoever runs the server to let the sandbox reach what it needs, then resume it.",
  refusal: "Start a new run, with the task put another way.",
  error: "Resume it once the cause is put right. Its work so far is kept.",
  cancelled: "Resume it to carry on from where it stopped.",
};
const CANCELLED_WORKERS =
  " A worker that was cancelled singly is taken up again only once no other has work to do.";
const AT_THE_MAXIMUM =
  "It has had the most that this server allows a run. Send a follow-up to carry on, or ask " +
  "whoever runs the server to allow more.";

export function stopCard(run, controls) {
  const { ending, standing } = run;
  if (standing in SET_ASIDE) {
    const [title, text] = SET_ASIDE[standing];
    return card("stop", title, null, h("p", text));
  }
  if (!ending || standing === "completed") return null;
  const workers = run.subtasks.filter(({ id }) => ending.unfinished.includes(id));
  const left = run.subtasks.length > 1 && workers.map(({ id }) => id).join(", ");
  return card(
    "stop.short",
    `Stopped because ${ending.because}`,
    null,
    ending.error && h("p.prose.error", ending.error),
    left && h("p.muted", `Unfinished: ${left}`),
    h("p", nextStep(run, controls?.tenant)),
  );
}

/** The total that would probably finish a run that one of its own limits stopped. */
export function wantedTotal({ ending, limit, seconds }) {
  const name = ending?.stop_reason;
  const had = { ...limit, usd: limit.nano_usd / NANO, deadline: seconds }[name];
  // A journal of format 1 has no estimate.
  return had ? [name, Number((had + (ending.shortfall?.more ?? had)).toFixed(9))] : [];
}

/** The name and the value of that total, or of as much of it as the server allows. */
export function suggestedTotal(run) {
  const [name, wanted] = wantedTotal(run);
  const advice = run.ending?.advice;
  const total = advice ? advice.budget?.[name] : wanted;
  if (!total) return [];
  return [name, name === "usd" ? total : Math.ceil(total)];
}

/** Whether the tenant's cap stopped the run, and still has no room for a call. */
export function stillCapped({ ending, tree }, tenant) {
  if (ending?.stop_reason !== "tenant" || !tenant || tenant.usd === null) return false;
  const needs = tree.map(({ outcome }) => outcome?.needed).filter(Boolean);
  return (tenant.usd - tenant.spent_usd) * NANO < (needs.length ? Math.min(...needs) : 1);
}

function nextStep(run, tenant) {
  const reason = run.ending.stop_reason;
  if (reason === "tenant") return aboutTheCap(run, tenant);
  if (run.outside) return "An outside program's run can't be resumed: start the program again.";
  const [name, wanted] = wantedTotal(run);
  const caveat = reason === "cancelled" && run.subtasks.length > 1 && CANCELLED_WORKERS;
  if (!name) return [NEXT_STEPS[reason], caveat];
  const [, total] = suggestedTotal(run);
  if (!total) return AT_THE_MAXIMUM;
  const amount = name === "usd" ? dollars(total * NANO) : `${count(total)} ${LIMIT_NOUNS[name]}`;
  const hope = total < wanted ? "is the most that this server allows" : "would probably finish it";
  return `Resume it with a higher total: ${amount} ${hope}.`;
}

function aboutTheCap(run, tenant) {
  const who = ["Only whoever runs the server can raise it, with ", h("code", "outlay tenant set")];
  if (!tenant) return ["The cap resets each day or month. ", who, "."];
  const again = run.outside ? "start the program again" : "resume the run";
  if (tenant.usd === null) return `The cap has been lifted, so you can ${again}.`;
  const left = dollars(Math.max(tenant.usd - tenant.spent_usd, 0) * NANO);
  const cap = `The cap of ${dollars(tenant.usd * NANO)} a ${tenant.per} has ${left} left`;
  const resets = `. It resets on ${date(tenant.resets_at)}.`;
  if (stillCapped(run, tenant)) return [`${cap}, which is too little to go on. `, who, resets];
  return [`${cap}, so you can ${again}. `, who, resets];
}
