// The answer: as a draft, and then from the tree of its Markdown. See ../markdown.py.

import { copyButton } from "./copy.js";
import { h } from "./dom.js";
import { pill } from "./status.js";
import { card, fileNames, scroller } from "./widgets.js";

export function draftCard(text) {
  return card("answer", "Answer", pill("draft", "busy"), h("p.prose", text));
}

/** The page has a card for the files, so only a report names them here. */
export function answerCard(result, withFiles) {
  const { answer, markdown, verified, changed_files: files, warnings } = result;
  const verdict = verified ? pill("verified", "good") : pill("failed its check", "bad");
  result.drawn ??= h("div.markdown", markdown.map(drawMarkdown));
  return card(
    "answer",
    "Answer",
    h("div.aside", verified !== null && verdict, copyButton(answer)),
    result.drawn,
    warnings.map((warning) => h("p.prose.muted", warning)),
    withFiles && fileNames("Changed", files),
  );
}

function drawMarkdown(node) {
  if (typeof node === "string") return node;
  const { tag, children = [], href, align, start } = node;
  const content = children.map(drawMarkdown);
  switch (tag) {
    case "a":
      return h("a", { href, title: href, target: "_blank", rel: "noreferrer" }, content);
    case "pre": {
      const code = scroller("Code", h("pre", content));
      return h("div.code", code, copyButton(children[0], "Copy the code"));
    }
    case "table":
      return scroller("Table", h("table", content));
    case "th":
      return h(content.length ? "th" : "td", { "data-align": align }, content);
    default:
      return h(tag, { "data-align": align, start }, content);
  }
}
