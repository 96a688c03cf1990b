// The tenant's spend and cap, which every screen shows.

import { get } from "./api.js";
import { h } from "./dom.js";
import { NANO, dollars } from "./format.js";
import { meter } from "./widgets.js";

/** The bill is asked for the unconfirmed part only when the spend differs from `known`'s. */
export async function loadTenant(known) {
  const tenant = await get("tenant");
  if (["name", "per", "spent_usd"].every((part) => tenant[part] === known?.[part])) {
    return { ...tenant, unconfirmed_usd: known.unconfirmed_usd };
  }
  const lastDay = new Date((tenant.resets_at - 1) * 1000).toISOString().slice(0, 10);
  const since = tenant.per === "day" ? lastDay : `${lastDay.slice(0, 8)}01`;
  const [row] = await get(`usage?by=tenant&since=${since}`);
  return { ...tenant, unconfirmed_usd: row?.unconfirmed_usd ?? 0 };
}

export function tenantSpend({ name, usd, per, spent_usd, held_usd, unconfirmed_usd }) {
  const cap = usd === null ? "" : ` of ${dollars(usd * NANO)}`;
  return h(
    "p.tenant",
    h("b", name),
    ` ${dollars(spent_usd * NANO)}`,
    h("span.muted", `${cap} ${per === "day" ? "today" : "this month"}`),
    " ",
    unconfirmed_usd > 0 && h("span.doubt", `(${dollars(unconfirmed_usd * NANO)} unconfirmed)`),
    cap && meter(spent_usd, usd, held_usd, unconfirmed_usd),
  );
}
