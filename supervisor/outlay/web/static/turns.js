// What each worker said and did, turn by turn. Only what the reader has opened is drawn.

import { h } from "./dom.js";
import { counted, dollars, duration, firstWords } from "./format.js";
import { placeOf } from "./reader.js";
import { pill } from "./status.js";
import { agentPill, card, fileNames, unconfirmedPill, workerName, workerPill } from "./widgets.js";

const PURPOSES = {
  wrap_up: "wrap-up",
  summary: "summary",
  renewal: "keeps the cache",
  probe: "probe",
  proxied_wrap_up: "wrap-up",
};

export function turnsCard(run, reader, controls) {
  const section = (worker) => {
    const summary = [
      h("span.who", { "--depth": worker.depth }, workerName(worker)),
      h("span.gist.muted", firstWords(worker.goal, 200)),
      agentPill(worker),
      unconfirmedPill(worker.unconfirmed),
      workerPill(worker, run),
      h("span.figure.muted.count", counted(worker.turns.length, "turn")),
      h("span.figure", dollars(worker.spent.nano_usd)),
    ];
    return reader.details(placeOf({ worker }), summary, () => [
      h("p.prose.goal", worker.goal),
      story(worker, reader),
      worker.outcome ? ending(worker.outcome) : controls?.forWorker(worker),
    ]);
  };
  const runNote = (each) => note(each, { id: placeOf({ note: each }), tabindex: -1 });
  return card("turns", "Turns", null, run.notes.map(runNote), run.tree.map(section));
}

function story(worker, reader) {
  const turn = (each) => {
    const place = placeOf({ worker, turn: each });
    return reader.details(place, turnSummary(each), () => turnBody(each, reader.linkTo(place)));
  };
  const items = [...worker.turns, ...worker.notes].sort((a, b) => a.time - b.time);
  return items.map((item) => (item.type === "called" ? turn(item) : note(item)));
}

function note({ time, kind, text }, properties) {
  const content = [h("span.time", duration(time)), h("span.prose", text)];
  return h("p.note", { "data-kind": kind, ...properties }, content);
}

function turnSummary({ time, turn, purpose, model, unusual, held, reply, calls }) {
  const called = calls.map((call) => `${call.tool} ${call.arguments}`).join(", ");
  const gist = firstWords(called || reply?.said || reply?.error || "…", 200);
  const problem = reply?.error
    ? "error"
    : calls.find((call) => call.answer?.problem)?.answer.problem;
  return [
    h("span.time", duration(time)),
    h("span.number", `Turn ${turn}`),
    h(called ? "code.gist" : "span.gist", gist),
    unusual && pill(model, "idle"),
    purpose in PURPOSES && pill(PURPOSES[purpose], "idle"),
    problem && pill(problem.replaceAll("_", " "), "warn"),
    reply?.unconfirmed > 0 && pill("unconfirmed", "warn"),
    h("span.figure", reply ? dollars(reply.cost.nano_usd) : `${dollars(held)} held`),
  ];
}

function turnBody({ model, held, reply, calls, span }, link) {
  const facts = [model, `${dollars(held)} held`];
  if (reply) facts.push(counted(reply.cost.tokens, "token"), duration(span.to - span.from));
  if (reply?.unconfirmed) facts.push(`${dollars(reply.unconfirmed)} of the cost is unconfirmed`);
  return [
    h("p.muted.facts", facts.join(" · "), h("a.permalink", link, "Link to this turn")),
    reply?.said && h("p.prose", reply.said),
    reply?.error && h("p.prose.error", reply.error),
    calls.map(({ tool, arguments: given, answer }) =>
      h(
        "div.call",
        h("pre", h("b", tool), ` ${given}`),
        h("pre.result", { "data-problem": !!answer?.problem }, answer?.result ?? "No result yet."),
        answer && fileNames("Attached", answer.attachments),
      ),
    ),
  ];
}

function ending({ status, because, answer, error }) {
  return h(
    "div.ending",
    h("h3", status === "completed" ? "Result" : `Stopped because ${because}`),
    error && error !== answer && h("p.prose.error", error),
    h("p.prose", answer),
  );
}
