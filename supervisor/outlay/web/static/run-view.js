// The whole view of one run. The report draws it with no `controls` or `draft`.

import { answerCard, draftCard } from "./answer.js";
import { diffLines } from "./diff.js";
import { h } from "./dom.js";
import { PARTS, date, duration, firstWords } from "./format.js";
import { sharesCard, spendCard } from "./money.js";
import { planCard } from "./plan.js";
import { pill, statusPill } from "./status.js";
import { stopCard } from "./stop.js";
import { timelineCard } from "./timeline.js";
import { turnsCard } from "./turns.js";
import { UNCONFIRMED, card, fileNames, meter } from "./widgets.js";

const LONGEST_TITLE = 160;

export function runView(run, reader, controls, draft) {
  const { questions, run_id } = run.view;
  return h(
    "main.run",
    { key: run_id },
    heading(run, reader, controls),
    controls?.forNotices(),
    questions.map((question, index) => questionCard(question, index, controls)),
    run.outage && outageCard(run.outage),
    stopCard(run, controls),
    controls?.canResume && controls.forRun(),
    totals(run),
    run.ending ? answerCard(run.ending, !controls) : draft && draftCard(draft),
    controls?.forAnswer(),
    controls && !controls.canResume && controls.forRun(),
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
  const { run_id, tenant, created } = run.view;
  const title = firstWords(run.task, LONGEST_TITLE);
  const standing = statusPill(run.standing, run.result?.stop_reason);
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
  const tile = (label, show, used, limit, held, unconfirmed) =>
    h(
      "div",
      h("dt", label),
      h(
        "dd",
        h("b", show(used)),
        " ",
        h("span.muted", `of ${show(limit)}`),
        meter(used, limit, held, unconfirmed),
        unconfirmed > 0 &&
          h(
            "span.split",
            h("span", `${show(used - unconfirmed)} confirmed`),
            " ",
            h("span.doubt", `+ ${show(unconfirmed)} unconfirmed`),
          ),
      ),
    );
  const parts = Object.entries(PARTS).map(([part, { label, show }]) => {
    const doubts = part === "nano_usd" ? [run.held, run.unconfirmed] : [];
    return tile(label, show, run.spent[part], run.limit[part], ...doubts);
  });
  return [
    h("dl.totals", parts, tile("Time", duration, run.elapsed, run.seconds)),
    run.unconfirmed > 0 && h("p.muted.facts", UNCONFIRMED),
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

function questionCard(question, index, controls) {
  const { id, worker, tool, effect, description, expires } = question;
  const lines = description.startsWith("diff --git ") ? diffLines(description) : description;
  return h(
    "section.card.question",
    { key: id, "aria-label": `Needs approval${index ? ` (${index + 1})` : ""}` },
    h(
      "header",
      h("h2", `${worker} asks to call `, h("code", tool)),
      pill(effect, effect === "irreversible" ? "bad" : "idle"),
    ),
    h("pre", lines),
    controls?.forQuestion(question),
    h("p.muted", `With no answer by ${date(expires)}, it expires, and the call is not made.`),
  );
}
