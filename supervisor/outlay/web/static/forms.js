// Forms: sending one, saying how that went, and keeping what was typed in it.

import { h } from "./dom.js";

/** The latest element of each form that has a draft. It outlives the screen that it was on. */
const drafts = new Map();

export function field(label, input) {
  return h("label.field", h("span", label), input);
}

/** A form that calls `send(values, button, element)` once at a time, and keeps what was typed if it
 * fails. What `send` throws is shown under it, until the form is edited or `about` changes.
 * `draft` is a name under which to keep what is typed while the reader is on other screens. */
export function form(name, { key, about, draft, edited }, send, ...content) {
  async function onsubmit(event) {
    event.preventDefault();
    const element = event.target;
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    say(element, "");
    try {
      await send(Object.fromEntries(new FormData(element)), event.submitter?.value, element);
      element.reset();
    } catch (error) {
      say(element, error.message);
    } finally {
      element.ariaBusy = null;
    }
  }
  function oninput({ currentTarget }) {
    say(currentTarget, "");
    edited?.();
  }
  const created = (element) => draft && carryOver(draft, element);
  const properties = { key, onsubmit, oninput, created };
  return h(`form.${name}`, properties, content, h("output.error", { key: about }));
}

export function clearMessages() {
  for (const element of document.forms) say(element, "");
}

export function typedIn(draft, name) {
  return drafts.get(draft)?.elements[name].value.trim();
}

export function forgetDrafts() {
  drafts.clear();
}

function say(element, message) {
  element.querySelector("output").textContent = message;
}

function carryOver(draft, element) {
  for (const old of drafts.get(draft)?.querySelectorAll("[name]") ?? []) {
    const property = { checkbox: "checked", file: "files" }[old.type] ?? "value";
    element.elements[old.name][property] = old[property];
  }
  drafts.set(draft, element);
}
