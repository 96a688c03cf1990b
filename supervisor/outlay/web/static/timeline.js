// A lane for each worker: its model calls, tool calls and waits, and what was done to it.

import { timeAxis, timeSpan } from "./axis.js";
import { h } from "./dom.js";
import { dollars, duration, firstWords } from "./format.js";
import { placeOf } from "./reader.js";
import { card, legend, workerName } from "./widgets.js";

const KEYS = {
  model: "model",
  tool: "tool",
  wait: "wait",
  killed: "killed",
  warning: "warning",
  person: "person",
  server: "server",
};

/** A long run has thousands, and one that is over seldom changes. */
const settledBars = new WeakMap();

export function timelineCard(run, reader) {
  const lanes = run.tree.map((worker) => {
    const onclick = () => reader.reveal(placeOf({ worker }));
    const bars = worker.spans.map((span) => {
      const known = settledBars.get(span);
      if (known && known.to === span.to) return known.drawn;
      const drawn = bar(span, worker, run, reader);
      const settled = span.to !== undefined && (!span.turn || span.turn.reply);
      if (settled) settledBars.set(span, { to: span.to, drawn });
      return drawn;
    });
    return h(
      "div.lane",
      { key: worker.id, "--colour": worker.colour },
      h("button.lane-name", { "--depth": worker.depth, onclick }, workerName(worker)),
      track([...bars, ...marks(worker.notes, worker, reader)]),
    );
  });
  const ofRun = marks(run.notes, null, reader);
  const runLane = h("div.lane", h("span.lane-name.muted", "whole run"), track(ofRun));
  const properties = { "--span": timeSpan(run), onkeydown: moveFocus };
  const all = h("div.lanes", properties, ofRun.length > 0 && runLane, lanes);
  return card("timeline", "Timeline", legend(KEYS), all, timeAxis(run));
}

/** Tab stops once in each, and the arrow keys do the rest. */
function track(items) {
  const [first, ...rest] = items.sort((a, b) => a.properties["--from"] - b.properties["--from"]);
  const stop = first && { ...first, properties: { ...first.properties, tabindex: 0 } };
  return h("div.track", stop, rest);
}

function bar({ kind, from, to, turn, label }, worker, run, reader) {
  const length = (to ?? run.elapsed) - from;
  const cost = turn?.reply ? `, ${dollars(turn.reply.cost.nano_usd)}` : "";
  const model = turn?.unusual ? `, ${turn.model}` : "";
  return h("a.bar", {
    ...reader.linkTo(placeOf({ worker, turn })),
    tabindex: -1,
    "data-key": kind,
    "--from": from,
    "--length": length,
    title: `${kind === "model" ? `Turn ${turn.turn}${model}${cost}` : label}, ${duration(length)}`,
  });
}

function marks(notes, worker, reader) {
  const mark = (note) => {
    const link = reader.linkTo(placeOf({ worker, turn: note.turn, note }));
    const title = firstWords(note.text, 300);
    const properties = { ...link, tabindex: -1, "--from": note.time, title };
    return h("a.mark", properties, h("i.key", { "data-key": note.kind }));
  };
  return notes.filter((note) => note.kind in KEYS).map(mark);
}

function moveFocus(event) {
  const { target, key } = event;
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const lane = target.closest(".lane");
  const stops = (each) => [...(each?.querySelectorAll("button, a") ?? [])];
  const left = (each) => each.getBoundingClientRect().left;
  const distance = (each) => Math.abs(left(each) - left(target));
  const nearest = (each) => stops(each).sort((a, b) => distance(a) - distance(b))[0];
  const along = stops(lane);
  const moves = {
    ArrowLeft: () => along[along.indexOf(target) - 1],
    ArrowRight: () => along[along.indexOf(target) + 1],
    Home: () => lane.querySelector("a"),
    End: () => along.at(-1),
    ArrowUp: () => nearest(lane.previousElementSibling),
    ArrowDown: () => nearest(lane.nextElementSibling),
  };
  if (!(key in moves)) return;
  event.preventDefault();
  moves[key]()?.focus();
}
