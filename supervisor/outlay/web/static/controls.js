// The forms that act on a run.

import { post } from "./api.js";
import { h } from "./dom.js";
import { NANO } from "./format.js";
import { dollarInput, field, form } from "./widgets.js";

const UNFINISHED = ["running", "waiting", "parked", "interrupted"];
const RESUMABLE = ["partial", "cancelled", "failed", "parked", "interrupted"];
const LIMITS = { steps: "steps", tokens: "tokens", tool_calls: "tool calls", deadline: "seconds" };

export function controlsOf(run, followUp, { refresh, redraw }) {
  const { run_id, status } = run.view;
  const send = (path, body) => post(path, body).finally(refresh);
  const tell = (verb, body) => send(`runs/${encodeURIComponent(run_id)}/${verb}`, body);
  const cancel = (label, body) =>
    form("cancel", {}, async () => void (await tell("cancel", body)), h("button", label));

  async function decide(id, decision) {
    run.refusal = null;
    try {
      await send(`approvals/${encodeURIComponent(id)}`, decision);
    } catch (error) {
      if (error.status !== 409) throw error;
      // The form is about to go, and would take the news with it.
      run.refusal = "Your answer did not count: that request was already decided, or had expired.";
      redraw();
    }
  }

  async function steer({ text }) {
    await tell("steer", { text });
    return status === "running" ? "Sent." : "Saved, for when the run carries on.";
  }

  async function resume(values) {
    const totals = Object.entries(values).filter(([, value]) => value);
    const budget = Object.fromEntries(totals.map(([name, value]) => [name, Number(value)]));
    await tell("resume", totals.length ? { budget } : {});
  }

  return {
    forHeading: () => UNFINISHED.includes(status) && cancel("Cancel run", {}),
    forWorker: ({ id }) => status === "running" && cancel("Cancel this worker", { worker: id }),
    forQuestion: (asked) => decisionForm(asked, (decision) => decide(asked.id, decision)),
    forAnswer: () => !UNFINISHED.includes(status) && followUp,
    forRefusal: () => run.refusal && h("p.error", { role: "alert" }, run.refusal),
    forRun: () =>
      status !== "completed" &&
      h(
        "section.card.controls",
        { "aria-label": "Controls" },
        form(
          "steer",
          {},
          steer,
          field("Instruction for the workers", h("input", { name: "text", required: true })),
          h("button", "Steer"),
        ),
        RESUMABLE.includes(status) &&
          form("resume", {}, resume, newTotals(run), h("button.primary", "Resume")),
      ),
  };
}

/** Money, and whichever other limit stopped the run. */
function newTotals(run) {
  const name = run.result?.stop_reason;
  const placeholder = name === "deadline" ? run.seconds : run.limit[name];
  return [
    field("New total ($)", dollarInput({ placeholder: run.limit.nano_usd / NANO })),
    name in LIMITS &&
      field(`Total ${LIMITS[name]}`, h("input", { name, type: "number", min: 1, placeholder })),
  ];
}

function decisionForm({ each_time }, decide) {
  // The second half of a double click could land on the next request, unread.
  const onclick = (event) => void (event.detail > 1 && event.preventDefault());
  // Enter in the field would press the first button, which is no way to approve anything.
  const onkeydown = (event) => void (event.key === "Enter" && event.preventDefault());
  const title = "For the rest of this run, allow this tool, or for the shell, this very command.";
  return form(
    "decision",
    {},
    ({ reason }, choice) => {
      const always = choice === "always";
      return decide({ approved: always || choice === "approve", reason, always });
    },
    field("Reason, for the model (optional)", h("input", { name: "reason", onkeydown })),
    h("button.primary", { value: "approve", onclick }, "Approve"),
    h("button", { value: "deny", onclick }, "Deny"),
    !each_time && h("button", { value: "always", title, onclick }, "Always approve"),
  );
}
