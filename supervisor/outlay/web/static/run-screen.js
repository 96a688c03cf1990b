// The screen of one run.

import { get } from "./api.js";
import { Controls } from "./controls.js";
import { Draft } from "./draft.js";
import { Files } from "./files.js";
import { Reader } from "./reader.js";
import { Run } from "./run.js";
import { runView, titleOf } from "./run-view.js";
import { wantedTotal } from "./stop.js";

const POLLS_MS = { running: 500, queued: 500, otherwise: 2_000 };

export function runScreen(id, page) {
  const path = `runs/${encodeURIComponent(id)}`;
  const run = new Run();
  const reader = new Reader(page.redraw, { run: id });
  const draft = new Draft(id, page);
  const files = new Files(id, reader, page);
  const controls = new Controls(id, run, files, page);
  let loaded = false;
  let closed = false;
  return {
    runId: id,
    name: () => path,
    title: () => (loaded ? titleOf(run) : "Outlay"),
    draw: () => loaded && runView(run, reader, controls, draft.text),
    arrive: () => reader.followAddress(),
    close() {
      closed = true;
      draft.close();
      reader.close();
    },
    async load() {
      let changed = !loaded;
      do {
        changed |= run.absorb(await get(`${path}/view?after=${run.seq}`));
      } while (run.view.more);
      const { ending } = run;
      // The service knows how high a total may go.
      if (wantedTotal(run).length && ending.advice === undefined) {
        [ending.advice, changed] = [(await get(path)).advice, true];
      }
      loaded = true;
      if (!closed) draft.follow(run);
      files.follow(run);
      return { changed, wait: POLLS_MS[run.standing] ?? POLLS_MS.otherwise };
    },
  };
}
