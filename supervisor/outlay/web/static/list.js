// The tenant's runs: those that need approval first, and then a page of the rest.

import { get } from "./api.js";
import { h } from "./dom.js";
import { NANO, date, dollars, firstWords } from "./format.js";
import { field } from "./forms.js";
import { startCard } from "./new-run.js";
import { standingOf, statusPill } from "./status.js";
import { card, meter } from "./widgets.js";

const LIST_POLL_MS = 2_000;
const RUNS_PER_PAGE = 50;
const FILTERS = {
  "": "Any",
  waiting: "Needs approval",
  running: "Running",
  queued: "Queued",
  completed: "Completed",
  partial: "Partial",
  failed: "Failed",
  cancelled: "Cancelled",
  "parked,interrupted": "Parked or interrupted",
};

export function listScreen(address, { refresh }) {
  const asked = Object.fromEntries(["q", "status", "before"].map((n) => [n, address.get(n) ?? ""]));
  if (!Object.hasOwn(FILTERS, asked.status)) asked.status = "";
  const start = startCard();
  const filters = filterForm({ ...asked }, (chosen) => {
    Object.assign(asked, chosen, { before: "" });
    history.replaceState(null, "", `#${stated(asked)}`);
    refresh();
  });
  let runs, asking;
  return {
    name: () => `runs?${stated(asked)}`,
    title: () => `${asking?.length ? `(${asking.length}) Needs approval: ` : ""}Runs · Outlay`,
    draw: () =>
      runs &&
      h(
        "main.home",
        h("h1.unseen", "Runs"),
        asking.length > 0 && card("pinned", "Waiting for you", null, rows(asking, asking)),
        start,
        runsCard(runs, asking, asked, filters),
      ),
    async load() {
      const query = stated({ ...asked, limit: RUNS_PER_PAGE + 1 });
      [runs, asking] = await Promise.all([get(`runs?${query}`), runsThatAsk()]);
      return { changed: true, wait: LIST_POLL_MS };
    },
  };
}

/** One whose other workers are still at work is `running`, so it is fetched by its id. */
async function runsThatAsk() {
  const ids = new Set((await get("approvals")).map((approval) => approval.run_id));
  const waiting = ids.size ? await get("runs?status=waiting&limit=1000") : [];
  const known = new Map(waiting.map((run) => [run.run_id, run]));
  return Promise.all([...ids].map((id) => known.get(id) ?? get(`runs/${encodeURIComponent(id)}`)));
}

function stated(values) {
  return new URLSearchParams(Object.entries(values).filter(([, value]) => value));
}

function filterForm({ q, status }, choose) {
  const oninput = ({ target }) => choose({ [target.name]: target.value.trim() });
  const option = ([value, label]) => h("option", { value, selected: value === status }, label);
  const words = h("input", { name: "q", type: "search", maxlength: 200, value: q, oninput });
  return h(
    "search.filters",
    field("Search", words),
    field("Status", h("select", { name: "status", oninput }, Object.entries(FILTERS).map(option))),
  );
}

function runsCard(runs, asking, asked, filters) {
  const shown = runs.slice(0, RUNS_PER_PAGE);
  const link = (before, label) => h("a", { href: `#${stated({ ...asked, before })}` }, label);
  const pages = h(
    "p.pages",
    asked.before && link("", "Newest"),
    runs.length > shown.length && link(shown.at(-1).created, "Older"),
  );
  const none = h("p.muted", stated(asked).size ? "No runs match." : "No runs yet.");
  return card("list", "Runs", null, filters, shown.length ? rows(shown, asking) : none, pages);
}

function rows(runs, asking) {
  const asks = new Set(asking.map((run) => run.run_id));
  const row = (run) =>
    h(
      "li",
      { key: run.run_id },
      h("a.gist", { href: `#${stated({ run: run.run_id })}` }, firstWords(run.task, 200)),
      statusPill(standingOf(run, asks.has(run.run_id)), run.stop_reason),
      h("span.muted", date(run.created)),
      h(
        "span.cost",
        dollars(run.spent_usd * NANO),
        h("span.muted", ` of ${dollars(run.budget_usd * NANO)}`),
        meter(run.spent_usd, run.budget_usd, 0, run.unconfirmed_usd ?? 0),
        run.unconfirmed_usd > 0 &&
          h("span.doubt", `${dollars(run.unconfirmed_usd * NANO)} unconfirmed`),
      ),
    );
  return h("ul.runs", runs.map(row));
}
