// The plan as a graph: a column for each stage, and an arrow for each dependency.

import { h } from "./dom.js";
import { dollars, firstWords } from "./format.js";
import { placeOf } from "./reader.js";
import { agentPill, card, scroller, workerName, workerPill } from "./widgets.js";

/** The part of a cell's width that is left for arrows. */
const GUTTER = 0.14;

export function planCard(run, reader) {
  const places = layOut(run.subtasks);
  if (!places.size) return null;
  const extent = (axis) => 1 + Math.max(...[...places.values()].map((place) => place[axis]));
  const [columns, rows] = [extent("column"), extent("row")];
  const arrows = run.subtasks.flatMap(({ id, after }) =>
    after.map((other) => h("path", { d: route(places.get(other), places.get(id)) })),
  );
  const frame = { viewBox: `0 0 ${columns} ${rows}`, preserveAspectRatio: "none" };
  const graph = h(
    "div.graph",
    {
      "data-flat": columns === 1,
      "data-deep": columns > 3,
      "--columns": columns,
      "--gutter": columns > 1 ? GUTTER : 0,
    },
    h("svg", { ...frame, "aria-hidden": "true" }, arrows),
    run.subtasks.map((worker) => node(worker, places.get(worker.id), run, reader)),
  );
  return card("plan", "Plan", null, scroller("Subtasks", graph));
}

function layOut(subtasks) {
  const byId = new Map(subtasks.map((worker) => [worker.id, worker]));
  const places = new Map();
  const heights = [];
  const place = (id) => {
    if (!places.has(id)) {
      const column = Math.max(-1, ...byId.get(id).after.map((other) => place(other).column)) + 1;
      heights[column] = (heights[column] ?? 0) + 1;
      places.set(id, { column, row: heights[column] - 1 });
    }
    return places.get(id);
  };
  for (const id of byId.keys()) place(id);
  return places;
}

/** An arrow that skips a column runs between the rows, so that no node hides it. */
function route(from, to) {
  const curve = (column, y0, y1) => {
    const middle = column - GUTTER / 2;
    return `H${column - GUTTER} C${middle} ${y0} ${middle} ${y1} ${column} ${y1}`;
  };
  const [start, end, lane] = [from.row + 0.5, to.row + 0.5, from.row + 1];
  const move = `M${from.column + 1 - GUTTER} ${start}`;
  if (to.column === from.column + 1) return move + curve(to.column, start, end);
  return move + curve(from.column + 1, start, lane) + curve(to.column, lane, end);
}

function node(worker, { column, row }, run, reader) {
  const after = worker.after.length ? `\nAfter ${worker.after.join(", ")}` : "";
  const cost = h("span.figure", dollars(worker.spent.nano_usd));
  return h(
    "button.node",
    {
      key: worker.id,
      title: worker.goal + after,
      "data-follows": worker.after.length > 0,
      "--column": column + 1,
      "--row": row + 1,
      onclick: () => reader.reveal(placeOf({ worker })),
    },
    workerName(worker),
    after && h("span.node-after.muted", after.trim()),
    h("span.node-line", h("span.node-goal", firstWords(worker.goal, 120)), cost),
    h("span.node-pills", workerPill(worker, run), agentPill(worker)),
  );
}
