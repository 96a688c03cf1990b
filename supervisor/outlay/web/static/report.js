// The report: draws the views that are embedded in the file.

import { h, patch, printable } from "./dom.js";
import { Reader } from "./reader.js";
import { Run } from "./run.js";
import { runView, titleOf } from "./run-view.js";

const reported = new Run();
for (const view of JSON.parse(document.getElementById("views").textContent)) reported.absorb(view);

const banner = h("header.top", h("span.brand", "Outlay"), h("p.tenant.muted", "Report of a run"));
const reportReader = new Reader(() =>
  patch(document.body, [banner, runView(reported, reportReader)]),
);
document.title = printable(titleOf(reported));
reportReader.redraw();
reportReader.followAddress();
addEventListener("hashchange", () => reportReader.followAddress());
