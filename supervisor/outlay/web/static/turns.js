// What each worker said and did, turn by turn. Only what the reader has opened is drawn.

import { h } from "./dom.js";
import { counted, dollars, duration, firstWords } from "./format.js";
import { agentPill, card, fileNames, pill, workerName, workerPill } from "./widgets.js";

const PURPOSES = {
  wrap_up: "wrap-up",
  summary: "summary",
  renewal: "keeps the cache",
  probe: "probe",
  proxied_wrap_up: "wrap-up",
};

export function sectionName(worker, turn) {
  return `${turn?.index ?? "all"} of ${worker.id}`;
}

export function turnsCard(run, reader, controls) {
  const section = (worker) => {
    const summary = [
      h("span.who", { "--depth": worker.depth }, workerName(worker)),
      h("span.gist.muted", firstWords(worker.goal, 200)),
      agentPill(worker),
      workerPill(worker, run),
      h("span.figure.muted.count", counted(worker.turns.length, "turn")),
      h("span.figure", dollars(worker.spent.nano_usd)),
    ];
    return reader.details(sectionName(worker), summary, () => [
      h("p.prose.goal", worker.goal),
      story(worker, reader),
      worker.outcome ? ending(worker.outcome) : controls?.forWorker(worker),
    ]);
  };
  return card("turns", "Turns", null, run.notes.map(note), run.tree.map(section));
}

function story(worker, reader) {
  const turn = (each) =>
    reader.details(sectionName(worker, each), turnSummary(each), () => turnBody(each));
  const items = [...worker.turns, ...worker.notes].sort((a, b) => a.time - b.time);
  return items.map((item) => (item.type === "called" ? turn(item) : note(item)));
}

function note({ time, kind, text }) {
  return h("p.note", { "data-kind": kind }, h("span.time", duration(time)), h("span.prose", text));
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
    h("span.figure", reply ? dollars(reply.cost.nano_usd) : `${dollars(held)} held`),
  ];
}

function turnBody({ model, held, reply, calls, span }) {
  const facts = [model, `${dollars(held)} held`];
  if (reply) facts.push(counted(reply.cost.tokens, "token"), duration(span.to - span.from));
  if (reply?.unconfirmed) facts.push(`${dollars(reply.unconfirmed)} of the cost is a worst case`);
  return [
    h("p.muted.facts", facts.join(" · ")),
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
