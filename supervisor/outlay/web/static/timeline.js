// A lane for each worker: its model calls, tool calls and waits, and what was done to it.

import { timeAxis, timeSpan } from "./axis.js";
import { h } from "./dom.js";
import { dollars, duration } from "./format.js";
import { card, legend, workerName } from "./widgets.js";

const KEYS = {
  model: "model",
  tool: "tool",
  wait: "wait",
  killed: "killed",
  warning: "warning",
  person: "person",
};

/** A long run has thousands, and one that is over never changes. */
const settledBars = new WeakMap();

export function timelineCard(run, reader) {
  const lanes = run.tree.map((worker) => {
    const label = { "--depth": worker.depth, onclick: () => reader.reveal(worker) };
    const bars = worker.spans.map((span) => {
      const drawn = settledBars.get(span) ?? bar(span, worker, run, reader);
      if (span.to !== undefined && (!span.turn || span.turn.reply)) settledBars.set(span, drawn);
      return drawn;
    });
    return h(
      "div.lane",
      { key: worker.id, "--colour": worker.colour },
      h("button.lane-name", label, workerName(worker)),
      h("div.track", bars, marks(worker.notes)),
    );
  });
  const ofRun = marks(run.notes);
  const runLane = h("div.lane", h("span.lane-name.muted", "whole run"), h("div.track", ofRun));
  const all = h("div.lanes", { "--span": timeSpan(run) }, ofRun.length > 0 && runLane, lanes);
  return card("timeline", "Timeline", legend(KEYS), all, timeAxis(run));
}

function bar({ kind, from, to, turn, label }, worker, run, reader) {
  const length = (to ?? run.elapsed) - from;
  const cost = turn?.reply ? `, ${dollars(turn.reply.cost.nano_usd)}` : "";
  const model = turn?.unusual ? `, ${turn.model}` : "";
  return h("i.bar", {
    "data-key": kind,
    "--from": from,
    "--length": length,
    title: `${kind === "model" ? `Turn ${turn.turn}${model}${cost}` : label}, ${duration(length)}`,
    onclick: () => reader.reveal(worker, turn),
  });
}

function marks(notes) {
  const mark = ({ kind, time, text }) =>
    h("i.mark", { "--from": time, title: text, role: "img" }, h("i.key", { "data-key": kind }));
  return notes.filter((note) => note.kind in KEYS).map(mark);
}
