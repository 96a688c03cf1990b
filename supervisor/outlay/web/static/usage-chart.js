// A column for each day, with a block for each model. What is unconfirmed is hatched.

import { h } from "./dom.js";
import { NANO, dollars } from "./format.js";
import { COLOURS } from "./run.js";
import { card } from "./widgets.js";

export function usageChart(rows, days, models) {
  const colours = new Map(models.map(({ name }, n) => [name, `var(--series-${n % COLOURS})`]));
  const byDay = Map.groupBy(rows, (row) => row.day);
  const sum = (some) => some.reduce((total, row) => total + row.usd, 0);
  const top = Math.max(...[...byDay.values()].map(sum));
  const block = (row, kind) => {
    const usd = row[`${kind}_usd`];
    const title = `${row.day}, ${row.name}: ${dollars(usd * NANO)} ${kind}`;
    const look = { "--colour": colours.get(row.name), "--height": usd / top };
    return usd > 0 && h("i", { ...look, "data-key": `${kind}-usd`, title });
  };
  const column = (day) => {
    const some = models.flatMap(({ name }) => byDay.get(day)?.find((r) => r.name === name) ?? []);
    const blocks = (kind) => some.map((row) => block(row, kind));
    return h("div", blocks("confirmed"), blocks("unconfirmed"));
  };
  const key = (label, kind, colour) =>
    h("li", h("i.key", { "data-key": `${kind}-usd`, "--colour": colour }), label);
  const keys = [...colours].map(([name, colour]) => key(name, "confirmed", colour));
  const summary = `Spend on each day, at most ${dollars(top * NANO)}. The tables have the figures.`;
  return card(
    "daily",
    "Spend by day (UTC)",
    h("ul.legend", keys, key("unconfirmed", "unconfirmed")),
    h(
      "div.chart",
      h("div.scale", [top, top / 2, 0].map((usd) => h("span", dollars(usd * NANO)))),
      h("div.days", { role: "img", "aria-label": summary }, days.map(column)),
      h("div.ends", h("span", days[0]), h("span", days.at(-1))),
    ),
  );
}
