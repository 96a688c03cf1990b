// Each screen loads its data with `load`, which says how many milliseconds to wait before the next
// call and whether to draw again. One that holds a connection has `close`.

import { get } from "./api.js";
import { controlsOf } from "./controls.js";
import { h } from "./dom.js";
import { Draft } from "./draft.js";
import { NANO, date, dollars, firstWords } from "./format.js";
import { followUpCard, startCard } from "./new-run.js";
import { Reader } from "./reader.js";
import { Run } from "./run.js";
import { runView, titleOf } from "./run-view.js";
import { card, meter, statusPill } from "./widgets.js";

const BUSY_MS = 500;
const IDLE_MS = 2_000;
const RUNS_PER_PAGE = 50;

export function runScreen(id, page) {
  const run = new Run();
  const reader = new Reader(page.redraw);
  const draft = new Draft(id, page);
  const followUp = followUpCard(id);
  let closed = false;
  return {
    title: () => (run.view ? titleOf(run) : "Outlay"),
    draw: () => run.view && runView(run, reader, controlsOf(run, followUp, page), draft.text),
    close() {
      closed = true;
      draft.close();
    },
    async load() {
      let changed = false;
      do {
        changed |= run.absorb(await get(`runs/${encodeURIComponent(id)}/view?after=${run.seq}`));
      } while (run.view.more);
      if (!closed) draft.follow(run);
      const { status, questions } = run.view;
      const moving = status === "running" || (status === "waiting" && !questions.length);
      return { changed, wait: moving ? BUSY_MS : IDLE_MS };
    },
  };
}

export function listScreen(before) {
  const query = new URLSearchParams({ limit: RUNS_PER_PAGE + 1, ...(before && { before }) });
  const start = startCard();
  let runs, approvals;
  return {
    title: () => "Runs · Outlay",
    draw: () => runs && h("main.home", start, runsCard(runs, approvals, before)),
    async load() {
      [runs, approvals] = await Promise.all([get(`runs?${query}`), get("approvals")]);
      return { changed: true, wait: IDLE_MS };
    },
  };
}

function runsCard(runs, approvals, before) {
  const asking = new Set(approvals.map((approval) => approval.run_id));
  const shown = runs.slice(0, RUNS_PER_PAGE);
  const row = ({ run_id, task, created, status, stop_reason, spent_usd, budget_usd }) =>
    h(
      "li",
      { key: run_id },
      h("a.gist", { href: `#${new URLSearchParams({ run: run_id })}` }, firstWords(task, 200)),
      statusPill(asking.has(run_id) ? "waiting" : status, stop_reason),
      h("span.muted", date(created)),
      h(
        "span.cost",
        dollars(spent_usd * NANO),
        h("span.muted", ` of ${dollars(budget_usd * NANO)}`),
        meter(spent_usd, budget_usd),
      ),
    );
  const pages = h(
    "nav.pages",
    before && h("a", { href: "#" }, "Newest"),
    runs.length > shown.length && h("a", { href: `#before=${shown.at(-1).created}` }, "Older"),
  );
  const list = shown.length ? h("ul.runs", shown.map(row)) : h("p.muted", "No runs yet.");
  return card("list", "Runs", pages, list);
}
