// The tenant's bill, by model and day: a chart, its table, and the same rows as a download.

import { download, get } from "./api.js";
import { h } from "./dom.js";
import { NANO, dollars } from "./format.js";
import { field, form } from "./forms.js";
import { usageChart } from "./usage-chart.js";
import { UNCONFIRMED, card, scroller } from "./widgets.js";

const USAGE_POLL_MS = 10_000;
const DAY_MS = 86_400_000;
const PERIODS = { 7: "Last 7 days", 30: "Last 30 days", 90: "Last 90 days", 365: "Last 365 days" };
const AMOUNTS = { confirmed_usd: "Confirmed", unconfirmed_usd: "Unconfirmed", usd: "Total" };
const NOT_MODELS = { tools: "Paid tools", unknown: "Not itemised" };

export function usageScreen(address, { refresh }) {
  let period = Object.hasOwn(PERIODS, address.get("usage")) ? address.get("usage") : "30";
  const oninput = ({ target }) => {
    period = target.value;
    history.replaceState(null, "", `#usage=${period}`);
    refresh();
  };
  const option = ([value, label]) => h("option", { value, selected: value === period }, label);
  const chooser = field("Period", h("select", { oninput }, Object.entries(PERIODS).map(option)));
  let drawn;
  return {
    name: () => "usage",
    title: () => "Usage · Outlay",
    draw: () => drawn,
    async load() {
      const days = lastDays(Number(period));
      const path = `usage?by=day,model&since=${days[0]}`;
      const rows = (await get(path)).map((row) => ({
        ...row,
        name: row.model ?? NOT_MODELS[row.kind],
      }));
      const save = () => download(`${path}&format=csv`, `outlay-usage-${days.at(-1)}.csv`);
      const saving = form("save", {}, save, h("button", "Download CSV"));
      const actions = h("div.filters", chooser, saving);
      drawn = h("main.usage", h("header.heading", h("h1", "Usage"), actions), bill(rows, days));
      return { changed: true, wait: USAGE_POLL_MS };
    },
  };
}

/** In UTC, as the bill's are. */
function lastDays(length) {
  const day = (_, n) => new Date(Date.now() - (length - 1 - n) * DAY_MS).toISOString().slice(0, 10);
  return Array.from({ length }, day);
}

function bill(rows, days) {
  if (!rows.length) return h("p.card.muted", "Nothing was spent in this period.");
  const total = summed(rows);
  const tile = ([part, label]) =>
    h("div", h("dt", label), h("dd", h("b", dollars(total[part] * NANO))));
  const models = [...Map.groupBy(rows, (row) => row.name)]
    .map(([name, some]) => ({ name, ...summed(some) }))
    .sort((a, b) => b.usd - a.usd);
  const latestFirst = rows.toSorted((a, b) => b.day.localeCompare(a.day) || b.usd - a.usd);
  return [
    h("dl.totals", Object.entries(AMOUNTS).map(tile)),
    total.unconfirmed_usd > 0 && h("p.muted.facts", UNCONFIRMED),
    usageChart(rows, days, models),
    table("By model", models, ({ name }) => name),
    table("By day and model", latestFirst, ({ day, name }) => [h("span.day", day), " ", name]),
  ];
}

function summed(rows) {
  const sum = (part) => [part, rows.reduce((total, row) => total + row[part], 0)];
  return Object.fromEntries(Object.keys(AMOUNTS).map(sum));
}

function table(title, rows, heading) {
  const cells = (row) => Object.keys(AMOUNTS).map((part) => h("td", dollars(row[part] * NANO)));
  const line = (row) => h("tr", h("th", { scope: "row" }, heading(row)), cells(row));
  const headings = ["Spent on", ...Object.values(AMOUNTS)].map((name) => h("th", name));
  const all = h("table.figures", h("thead", h("tr", headings)), h("tbody", rows.map(line)));
  return card("bill", title, null, scroller(`${title}, as a table`, all));
}
