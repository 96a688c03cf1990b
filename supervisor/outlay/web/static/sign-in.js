// The screen that asks for a token.

import { h } from "./dom.js";
import { field, form } from "./forms.js";
import { card } from "./widgets.js";

/** `enter` is given the fields of a link: `token`, and whatever else a pasted one had. */
export function signInScreen(enter, edited) {
  function send(values) {
    // Without the quotes or the full stop that it had in a message.
    const pasted = values.token.replace(/^[^\w#]+|[^\w-]+$/g, "");
    const linked = new URLSearchParams(pasted.match(/#([^\s"'<>]*)/)?.[1]);
    enter(linked.has("token") ? linked : new URLSearchParams({ token: pasted }));
  }
  const secret = { type: "password", autocomplete: "current-password" };
  const input = field("Token or link", h("input", { name: "token", required: true, ...secret }));
  const hint = h(
    "p.muted",
    h("code", "outlay serve"),
    " prints a link when it first starts. If yours is lost, whoever runs the server can make a ",
    "new token with ",
    h("code", "outlay token create TENANT"),
    ".",
  );
  const fields = form("token", { edited }, send, input, h("button.primary", "Sign in"));
  return h("main.door", h("h1.unseen", "Outlay"), card("sign-in", "Sign in", null, fields, hint));
}
