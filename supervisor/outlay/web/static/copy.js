// A button that copies text exactly, whatever the page has drawn in its place.

import { h } from "./dom.js";

const SAYS_SO_MS = 2_000;

export function copyButton(text, label) {
  async function onclick({ currentTarget: button }) {
    const said = button.nextSibling;
    said.textContent = (await copied(text)) ? "Copied" : "The browser refused to copy.";
    setTimeout(() => (said.textContent = ""), SAYS_SO_MS);
  }
  const said = h("span.muted", { role: "status" });
  return h("span.copy", h("button.small", { onclick, "aria-label": label }, "Copy"), said);
}

async function copied(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, a page has only the older way.
    const supply = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", supply);
    const done = document.execCommand("copy");
    document.removeEventListener("copy", supply);
    return done;
  }
}
