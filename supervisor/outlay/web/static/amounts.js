// Amounts as people type them. They are text fields, since a browser's number field drops the keys
// that it doesn't expect, and so makes 5 of "0,05".

import { h } from "./dom.js";

export function amountInput(name, properties) {
  const inputmode = name === "usd" ? "decimal" : "numeric";
  return h("input", { name, inputmode, autocomplete: "off", ...properties });
}

/** A point or a comma may come before the cents. Nothing is ever read as marking thousands. */
export function typedDollars(typed) {
  const text = typed.normalize("NFKC").replace(/^\s*\$|\$\s*$/, "").trim();
  const usd = /^\d*[.,]?\d*$/.test(text) ? Number(text.replace(",", ".")) : NaN;
  if (/^0*[1-9]\d{0,2},\d{3}$/.test(text)) {
    throw new Error(`${text} can be read two ways: write ${text.replace(",", "")} or ${usd}.`);
  }
  if (!isAmount(usd)) throw new Error("Write an amount of dollars above zero, such as 0.05 or 2.");
  return usd;
}

export function typedCount(typed, noun) {
  const text = typed.normalize("NFKC").trim();
  if (/^\d+$/.test(text) && isAmount(Number(text))) return Number(text);
  throw new Error(`Write the total of ${noun} as a whole number above zero, in digits only.`);
}

/** JSON has no infinity, and would send it as no limit stated. */
function isAmount(number) {
  return number > 0 && number < Infinity;
}
