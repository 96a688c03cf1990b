// The page: signs in, picks the screen that the address names, and keeps it up to date.

import { ApiError, get, token } from "./api.js";
import { h, patch, printable } from "./dom.js";
import { NANO, dollars } from "./format.js";
import { listScreen, runScreen } from "./screens.js";
import { card, field, form, meter } from "./widgets.js";

const RETRY_MS = 2_000;

let screen, tenant, trouble;
/** Ends the wait for the next update. */
let wake = () => {};
const refresh = () => wake();

function navigate() {
  const address = new URLSearchParams(location.hash.slice(1));
  if (address.has("token")) {
    token.set(address.get("token"));
    address.delete("token");
    history.replaceState(null, "", address.size ? `#${address}` : location.pathname);
  }
  leave();
  trouble = null;
  if (token.get()) {
    const id = address.get("run");
    screen = id ? runScreen(id, { redraw, refresh }) : listScreen(address.get("before"));
    follow(screen);
  }
  redraw();
}

async function follow(followed) {
  while (screen === followed) {
    const { promise: woken, resolve } = Promise.withResolvers();
    wake = resolve;
    const wait = await update(followed);
    // A tab that nobody is looking at asks seldom, but enough to say that it needs approval.
    const timer = setTimeout(resolve, document.hidden ? 10 * wait : wait);
    await woken;
    clearTimeout(timer);
  }
}

async function update(followed) {
  // Both are awaited, so that a screen never has two loads under way.
  const outcomes = await Promise.allSettled([followed.load(), get("tenant")]);
  if (screen !== followed) return 0;
  const [loaded, owner] = outcomes.map((outcome) => outcome.value);
  const error = outcomes.find((outcome) => outcome.reason)?.reason;
  if (error && !(error instanceof ApiError)) reportError(error);
  const before = JSON.stringify([tenant, trouble]);
  tenant = owner ?? tenant;
  trouble = error?.message;
  if (error?.status === 401) signOut("That token was not accepted.");
  else if (error?.status === 404) leave();
  else if (error) trouble += " Trying again…";
  if (error || loaded.changed || before !== JSON.stringify([tenant, trouble])) redraw();
  return loaded?.wait ?? RETRY_MS;
}

function leave() {
  screen?.close?.();
  screen = null;
}

function signOut(why) {
  token.forget();
  leave();
  [tenant, trouble] = [null, why];
  redraw();
}

function redraw() {
  document.title = printable(screen?.title() ?? "Outlay");
  patch(document.body, [
    h(
      "header.top",
      h("a.brand", { href: "#" }, "Outlay"),
      tenant && [tenantSpend(tenant), h("button.quiet", { onclick: () => signOut() }, "Sign out")],
    ),
    trouble && h("p.trouble", { role: "alert" }, trouble),
    token.get() ? screen?.draw() : signIn(),
  ]);
}

function tenantSpend({ name, usd, per, spent_usd, held_usd }) {
  const cap = usd === null ? "" : ` of ${dollars(usd * NANO)}`;
  return h(
    "p.tenant",
    h("b", name),
    ` ${dollars(spent_usd * NANO)}`,
    h("span.muted", `${cap} ${per === "day" ? "today" : "this month"}`),
    cap && meter(spent_usd, usd, held_usd),
  );
}

function signIn() {
  const send = (values) => {
    token.set(values.token);
    navigate();
  };
  const secret = { type: "password", autocomplete: "current-password" };
  const input = h("input", { name: "token", required: true, ...secret });
  const hint = h("p.muted", h("code", "outlay serve"), " prints a token when it first starts.");
  const fields = form("token", {}, send, field("Token", input), h("button.primary", "Sign in"));
  return h("main.door", card("sign-in", "Sign in", null, fields, hint));
}

addEventListener("hashchange", navigate);
document.addEventListener("visibilitychange", refresh);
navigate();
