// Numbers and names as people read them.

export const NANO = 1e9;

const MONEY = new Intl.NumberFormat("en-US", {
  style: "currency",
  currency: "USD",
  minimumFractionDigits: 4,
});

/** Always to four places: a call may cost a fraction of a cent, and columns must line up. */
export function dollars(nano) {
  return MONEY.format(nano / NANO);
}

export function count(number) {
  return number.toLocaleString("en-US", number < 1e5 ? {} : { notation: "compact" });
}

export function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function duration(seconds) {
  if (seconds < 59.95) return `${Number(seconds.toFixed(seconds < 1 ? 2 : 1))}s`;
  const whole = Math.round(seconds);
  const parts = { h: Math.floor(whole / 3600), m: Math.floor(whole / 60) % 60, s: whole % 60 };
  const shown = Object.entries(parts).filter(([, number]) => number);
  return shown.map(([unit, number]) => number + unit).join(" ");
}

export function date(unixTime) {
  return new Date(unixTime * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
}

export function firstWords(text, most) {
  const line = text
    .slice(0, 4 * most)
    .trim()
    .replace(/\s+/g, " ");
  return line.length > most ? `${[...line].slice(0, most - 1).join("")}…` : line;
}

/** The four parts of a budget that move between workers. */
export const PARTS = {
  nano_usd: { label: "Money", show: dollars },
  steps: { label: "Steps", noun: "step", show: count },
  tool_calls: { label: "Tool calls", noun: "tool call", show: count },
  tokens: { label: "Tokens", noun: "token", show: count },
};
