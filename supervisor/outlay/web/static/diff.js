// A patch, with its added and removed lines in colour.

import { h } from "./dom.js";

export function diffLines(patch) {
  const line = (text) => h("span", { "data-sign": text[0] }, `${text}\n`);
  return patch.replace(/\n$/, "").split("\n").map(line);
}
