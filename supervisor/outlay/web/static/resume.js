// The form that resumes a run, with the totals that would probably finish it.

import { amountInput, typedCount, typedDollars } from "./amounts.js";
import { h } from "./dom.js";
import { NANO, count, dollars } from "./format.js";
import { field, form } from "./forms.js";
import { LIMIT_NOUNS, stillCapped, suggestedTotal, wantedTotal } from "./stop.js";

/** `resume` is given the request's body, and the form. */
export function resumeForm(run, tenant, resume) {
  const [name, value] = suggestedTotal(run);
  const usd = name === "usd" && value;
  const capped = stillCapped(run, tenant);
  function send(values, _, element) {
    if (capped) throw new Error("The tenant's cap must be raised, or must reset, before that.");
    const budget = totalsIn(values);
    requireMore(run, budget);
    return resume(Object.keys(budget).length ? { budget } : {}, element);
  }
  return form(
    "resume",
    { key: run.limits.length, about: `${run.standing} ${capped}` },
    send,
    field("New total ($)", amountInput("usd", { value: usd, placeholder: "unchanged" })),
    name in LIMIT_NOUNS && field(`Total ${LIMIT_NOUNS[name]}`, amountInput(name, { value })),
    h("button.primary", "Resume"),
  );
}

function totalsIn(values) {
  const read = (name, text) =>
    name === "usd" ? typedDollars(text) : typedCount(text, LIMIT_NOUNS[name]);
  const given = Object.entries(values).filter(([, text]) => text.trim());
  return Object.fromEntries(given.map(([name, text]) => [name, read(name, text)]));
}

/** With no more of what it ran out of, it would only stop again. More money brings more of a limit
 * that nobody stated, and an outage that used a limit up may be over. */
function requireMore(run, budget) {
  const [name] = wantedTotal(run);
  const [had, usd] = [run.limit[name], run.limit.nano_usd / NANO];
  if (run.ending?.error || budget.usd > usd || budget[name] > had) return;
  if (name && run.ending.advice && !run.ending.advice.budget) {
    throw new Error("It can have no higher total on this server.");
  }
  if (name === "usd") throw new Error(`Give a total above ${dollars(run.limit.nano_usd)}.`);
  if (had) throw new Error(`Give a total above ${count(had)} ${LIMIT_NOUNS[name]}.`);
}
