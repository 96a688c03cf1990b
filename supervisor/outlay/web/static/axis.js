// The axis of running time, which the timeline and the charts share.

import { h } from "./dom.js";
import { duration } from "./format.js";

const STEPS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600];
const MOST_TICKS = 6;

export function timeSpan(run) {
  return Math.max(run.elapsed, STEPS[0]);
}

export function timeAxis(run) {
  const span = timeSpan(run);
  const least = span / MOST_TICKS;
  const step = STEPS.find((each) => each >= least) ?? 3600 * Math.ceil(least / 3600);
  // The last label is left out if it would hang over the edge.
  const ticks = Array.from({ length: Math.floor((0.94 * span) / step) + 1 }, (_, n) => n * step);
  const tick = (time) => h("span", { "--at": time / span }, duration(time));
  return h("div.axis", { "aria-hidden": "true" }, ticks.map(tick));
}
