// Where the money goes: spend against the cap, and each worker's share as it moves.

import { timeAxis, timeSpan } from "./axis.js";
import { h } from "./dom.js";
import { PARTS, counted, dollars, duration } from "./format.js";
import { card, legend, nameOf, scroller, workerName } from "./widgets.js";

const SIZE = 1000;

export function spendCard(run) {
  const plot = plotter(run, "nano_usd");
  const summary = `${dollars(run.spent.nano_usd)} spent of ${dollars(run.limit.nano_usd)}`;
  const doubt = run.unconfirmed > 0 && { unconfirmed: "unconfirmed" };
  const chart = plot.chart(summary, [
    h("path.held", { d: plot.area(run.spending, ({ spent, held }) => spent + held) }),
    doubt && h("path.unconfirmed", { d: plot.area(run.spending, ({ spent }) => spent) }),
    h("path.spent", { d: plot.area(run.spending, (at) => at.spent - at.unconfirmed) }),
  ]);
  const keys = legend({ spent: "spent", ...doubt, held: "held for calls", cap: "cap" });
  return card("spend", "Spend", keys, chart);
}

export function sharesCard(run, reader) {
  const { part } = reader;
  const plot = plotter(run, part);
  // Each band is drawn down to the axis, so the highest goes first.
  const bands = run.top.map((worker, index) => {
    const height = ({ each }) => each.slice(0, index + 1).reduce((sum, one) => sum + one[part], 0);
    const d = plot.area(run.shares, height);
    return h("path.band", { key: worker.id, "--colour": worker.colour, d });
  });
  const choice = ([name, { label }]) =>
    h("button", { "aria-pressed": `${name === part}`, onclick: () => reader.choose(name) }, label);
  return card(
    "shares",
    "Shares",
    h("div.choices", { role: "group", "aria-label": "Unit" }, Object.entries(PARTS).map(choice)),
    h("p.facts.muted", "What each worker has, spent or not. The gap under the cap is the pool."),
    plot.chart("Each worker's share over time", bands.reverse()),
    scroller("Shares by worker", ledger(run, part)),
    reader.details("moves", "Every move", () => moves(run)),
  );
}

/** Draws values that change in steps, on a scale from nothing to the run's highest cap. */
function plotter(run, part) {
  const top = Math.max(...run.limits.map(({ limit }) => limit[part]));
  const x = (time) => ((SIZE * time) / timeSpan(run)).toFixed(1);
  const y = (value) => (SIZE - (SIZE * value) / top).toFixed(1);
  const steps = (points, value) => points.map((point) => `H${x(point.time)}V${y(value(point))}`);
  const cap = steps(run.limits, ({ limit }) => limit[part]).join("");
  const frame = { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", role: "img" };
  return {
    area: (points, value) => `M0 ${SIZE}${steps(points, value).join("")}H${SIZE}V${SIZE}Z`,
    chart: (summary, paths) =>
      h(
        "div.chart",
        h(
          "div.scale",
          [top, 0].map((value) => h("span", PARTS[part].show(value))),
        ),
        h(
          "svg",
          { ...frame, "aria-label": summary },
          h("path.grid", { d: `M0 ${SIZE / 2}H${SIZE}M0 ${SIZE}H${SIZE}` }),
          paths,
          h("path.cap", { d: `M0 ${y(run.limits[0].limit[part])}${cap}H${SIZE}` }),
        ),
        timeAxis(run),
      ),
  };
}

function ledger(run, part) {
  const columns = {
    allocated: "Given",
    borrowed: "Borrowed",
    spent: "Spent",
    reclaimed: "Returned",
  };
  // A worker often borrows steps and no money, which would otherwise look like no loan at all.
  const instead = ({ steps }) => h("span.muted", steps ? counted(steps, "step") : "–");
  const cell = (amount, column) =>
    h(
      "td",
      amount[part] ? PARTS[part].show(amount[part]) : instead(column === "borrowed" && amount),
    );
  const row = (worker) =>
    h(
      "tr",
      { key: worker.id },
      h("th", { scope: "row" }, workerName(worker)),
      Object.keys(columns).map((column) => cell(worker[column], column)),
    );
  const headings = ["Worker", ...Object.values(columns)].map((name) => h("th", name));
  return h("table.figures.ledger", h("thead", h("tr", headings)), h("tbody", run.top.map(row)));
}

function moves(run) {
  const line = ({ time, kind, amount, worker, other }) => {
    const ends = [other ? nameOf(other) : "pool", nameOf(worker)];
    const [from, to] = kind === "reclaimed" ? ends.reverse() : ends;
    const text = `${from} → ${to}${kind === "borrowed" ? " (borrowed)" : ""}`;
    const sums = Object.entries(PARTS)
      .filter(([part]) => amount[part])
      .map(([part, { noun }]) => (noun ? counted(amount[part], noun) : dollars(amount[part])));
    const what = h("span", text, h("span.sums.muted", sums.join(" · ")));
    return sums.length > 0 && h("li", h("span.time", duration(time)), what);
  };
  return h("ol.moves", run.moves.map(line));
}
