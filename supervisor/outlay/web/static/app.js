// The page: signs in, picks the screen that the address names, and keeps it up to date.
//
// A screen has `name`, `title` and `draw`. Its `load` gets its data, and says how many milliseconds
// to wait before the next call and whether to draw again. It may have `arrive`, for once it is
// drawn at a new address, and `close`.

import { ApiError } from "./api.js";
import { h, patch, printable } from "./dom.js";
import { clearMessages, forgetDrafts } from "./forms.js";
import { listScreen } from "./list.js";
import { runScreen } from "./run-screen.js";
import { signInScreen } from "./sign-in.js";
import { loadTenant, tenantSpend } from "./tenant.js";
import { token } from "./token.js";
import { usageScreen } from "./usage.js";

const RETRY_MS = 2_000;

let screen, tenant, trouble, arriving;
/** Ends the wait for the next update. */
let wake = () => {};
const refresh = () => wake();
const page = { redraw, refresh, tenant: () => tenant };
/** How far down each screen was scrolled when it was left. */
const places = new Map();

function navigate(address = new URLSearchParams(location.hash.slice(1))) {
  if (address.has("token")) {
    if (token.get() !== address.get("token")) forgetTenant();
    token.set(address.get("token"));
    address.delete("token");
    history.replaceState(null, "", address.size ? `#${address}` : location.pathname);
  }
  const id = address.get("run");
  if (!id || id !== screen?.runId) {
    leave();
    trouble = null;
    if (token.get()) follow((screen = screenAt(address)));
  }
  arriving = true;
  redraw();
}

function screenAt(address) {
  if (address.get("run")) return runScreen(address.get("run"), page);
  return address.has("usage") ? usageScreen(address, page) : listScreen(address, page);
}

async function follow(followed) {
  while (screen === followed) {
    const { promise: woken, resolve } = Promise.withResolvers();
    wake = resolve;
    const wait = await update(followed);
    // A tab that nobody is looking at asks seldom, but enough to say that it needs approval.
    const timer = setTimeout(resolve, document.hidden ? Math.min(10 * wait, 60_000) : wait);
    await woken;
    clearTimeout(timer);
  }
}

async function update(followed) {
  // Both are awaited, so that a screen never has two loads under way.
  const outcomes = await Promise.allSettled([followed.load(), loadTenant(tenant)]);
  if (screen !== followed) return 0;
  const [loaded, owner] = outcomes.map((outcome) => outcome.value);
  const error = outcomes.find((outcome) => outcome.reason)?.reason;
  if (error && !(error instanceof ApiError)) reportError(error);
  if (owner) token.accept();
  if (trouble && !error) clearMessages();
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
  if (screen && !arriving) places.set(screen.name(), scrollY);
  screen?.close?.();
  screen = null;
}

function forgetTenant() {
  leave();
  tenant = null;
  places.clear();
  forgetDrafts();
}

function signOut(why) {
  token.forget();
  forgetTenant();
  trouble = why;
  redraw();
}

function signOutEverywhere() {
  token.withdraw();
  signOut();
}

/** A bare token leaves the reader at the address that they came for. */
function enter(link) {
  const here = link.size > 1 ? [] : new URLSearchParams(location.hash.slice(1));
  navigate(new URLSearchParams([...here, ...link]));
}

function dropTrouble() {
  trouble = null;
  redraw();
}

function redraw() {
  document.title = printable(screen?.title() ?? "Outlay");
  const content = token.get() ? screen?.draw() : signInScreen(enter, dropTrouble);
  const lost = trouble && !screen && h("main", h("h1", "Not found"), h("a", { href: "#" }, "Runs"));
  patch(document.body, [
    h(
      "header.top",
      h("a.brand", { href: "#" }, "Outlay"),
      tenant && [
        h("nav", { "aria-label": "Screens" }, h("a", { href: "#usage" }, "Usage")),
        tenantSpend(tenant),
        h("button.quiet", { onclick: signOutEverywhere }, "Sign out"),
      ],
    ),
    trouble && h("p.trouble", { role: "alert" }, trouble),
    content || lost,
  ]);
  if (!(arriving && screen && content)) return;
  arriving = false;
  if (!screen.arrive?.()) scrollTo(0, places.get(screen.name()) ?? 0);
}

history.scrollRestoration = "manual";
token.onWithdrawal(signOut);
addEventListener("hashchange", () => navigate());
document.addEventListener("visibilitychange", refresh);
navigate();
