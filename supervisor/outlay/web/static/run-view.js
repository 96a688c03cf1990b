// The whole view of one run. The report draws it with no `controls` or `draft`.

import { h } from "./dom.js";
import { PARTS, date, dollars, duration, firstWords } from "./format.js";
import { sharesCard, spendCard } from "./money.js";
import { planCard } from "./plan.js";
import { timelineCard } from "./timeline.js";
import { turnsCard } from "./turns.js";
import { card, fileNames, meter, pill, statusPill } from "./widgets.js";

const LONGEST_TITLE = 160;

export function runView(run, reader, controls, draft) {
  const { questions, run_id } = run.view;
  return h(
    "main.run",
    { key: run_id },
    heading(run, reader, controls),
    controls?.forRefusal(),
    questions.map((question) => questionCard(question, controls)),
    run.outage && outageCard(run.outage),
    totals(run),
    run.result ? answerCard(run) : draft && draftCard(draft),
    controls?.forAnswer(),
    controls?.forRun(),
    run.workers.size > 0 && [
      timelineCard(run, reader),
      h(
        "div.columns",
        h("div.column", spendCard(run), planCard(run, reader)),
        h("div.column", sharesCard(run, reader)),
      ),
      turnsCard(run, reader, controls),
    ],
  );
}

export function titleOf(run) {
  const alert = run.view.questions.length ? "Needs approval: " : "";
  return `${alert}${firstWords(run.task, 60)} · Outlay`;
}

function heading(run, reader, controls) {
  const { run_id, tenant, created, status, questions } = run.view;
  const title = firstWords(run.task, LONGEST_TITLE);
  const standing = statusPill(questions.length ? "waiting" : status, run.result?.stop_reason);
  const link = { href: run.traceUrl, target: "_blank", rel: "noreferrer" };
  // A report has only the one run, so there is nowhere to link to.
  const earlier = controls ? { href: `#${new URLSearchParams({ run: run.follows })}` } : {};
  return h(
    "header.heading",
    h(
      "div",
      h("h1", title),
      h(
        "p.about",
        h("span", { role: "status" }, standing),
        h("code", run_id),
        h("span", tenant),
        h("span", date(created)),
        run.follows && h("span", "Follows ", h(controls ? "a" : "code", earlier, run.follows)),
        /^https?:/i.test(run.traceUrl) && h("a", link, "Trace in Jaeger"),
      ),
      fileNames("Attached", run.attachments),
      title !== run.task.trim() &&
        reader.details("task", "The whole task", () => h("p.prose", run.task)),
    ),
    controls?.forHeading(),
  );
}

function totals(run) {
  const tile = (label, show, used, limit, held) =>
    h(
      "div",
      h("dt", label),
      h("dd", h("b", show(used)), h("span.muted", ` of ${show(limit)}`), meter(used, limit, held)),
    );
  const parts = Object.entries(PARTS).map(([part, { label, show }]) =>
    tile(label, show, run.spent[part], run.limit[part], part === "nano_usd" ? run.held : 0),
  );
  const worstCase = " of the money spent is a worst case, for calls that never reported a cost.";
  return [
    h("dl.totals", parts, tile("Time", duration, run.elapsed, run.seconds)),
    run.unconfirmed > 0 && h("p.muted", dollars(run.unconfirmed), worstCase),
  ];
}

function outageCard(reason) {
  const patience = "It is tried again until it answers, or the run's time is up.";
  return card(
    "outage",
    "Waiting for the model",
    pill("outage", "warn"),
    h("p.prose", { role: "status" }, reason),
    h("p.muted", patience),
  );
}

function draftCard(text) {
  const prose = h("p.prose.scrolls", { tabindex: 0 }, text);
  return card("answer", "Answer", pill("draft", "busy"), prose);
}

function answerCard({ result, view }) {
  const { answer, error, verified, changed_files: files, warnings } = result;
  // A run that is waiting or parked has a result too, but its answer is still to come.
  if (view.status !== result.status || view.status === "waiting") return null;
  return card(
    "answer",
    "Answer",
    verified !== null && (verified ? pill("verified", "good") : pill("failed its check", "bad")),
    h("p.prose.scrolls", { tabindex: 0 }, answer),
    !answer.includes(error) && h("p.prose.error", error),
    warnings.map((warning) => h("p.prose.muted", warning)),
    fileNames("Changed", files),
  );
}

function questionCard(question, controls) {
  const { id, worker, tool, effect, description, expires } = question;
  const isDiff = description.startsWith("diff --git ");
  const line = (text) => h("span", { "data-sign": text[0] }, `${text}\n`);
  const lines = isDiff ? description.replace(/\n$/, "").split("\n").map(line) : description;
  return h(
    "section.card.question",
    { key: id, "aria-label": "Needs approval" },
    h(
      "header",
      h("h2", `${worker} asks to call `, h("code", tool)),
      pill(effect, effect === "irreversible" ? "bad" : "idle"),
    ),
    h("pre", lines),
    controls?.forQuestion(question),
    h("p.muted", `With no answer by ${date(expires)}, it is denied.`),
  );
}
