// A run as the page knows it: a fold over the entries of its views. See ../entries.py.

import { PARTS, dollars } from "./format.js";
import { standingOf } from "./status.js";

export const COLOURS = 8;

const nothing = () => Object.fromEntries(Object.keys(PARTS).map((part) => [part, 0]));

function add(total, amount) {
  for (const part in amount) total[part] += amount[part];
}

/** The worker, then each one above it. */
function lineage(worker) {
  return worker ? [worker, ...lineage(worker.parent)] : [];
}

/** What a worker is doing now, if anything. */
export function currentSpan({ spans }) {
  return spans.findLast((span) => span.to === undefined);
}

function isBusy(worker) {
  return ["model", "tool"].includes(currentSpan(worker)?.kind) || Boolean(worker.outage);
}

/** What a worker has been given and not given back. */
function share({ allocated, borrowed, reclaimed }, part) {
  return allocated[part] + borrowed[part] - reclaimed[part];
}

export class Run {
  seq = 0;
  workers = new Map();
  spent = nothing();
  held = 0;
  unconfirmed = 0;
  notes = [];
  moves = [];
  instructions = [];
  /** The model calls and paid tools that are under way, by the names of their holds. */
  holds = new Map();
  /** Totals after each change: money, the run's limits, and the top workers' shares. */
  spending = [];
  limits = [];
  shares = [];

  /** Takes in the next view, and says whether anything has changed. */
  absorb({ entries, ...view }) {
    const changed = JSON.stringify(view) !== JSON.stringify(this.view);
    this.view = view;
    this.seq = view.seq;
    for (const entry of entries) this[`on_${entry.type}`](entry, this.workers.get(entry.worker));
    // The run's clock stands still while it is queued, or only a person could move it on.
    const moving = !view.questions.length || [...this.workers.values()].some(isBusy);
    this.elapsed = view.elapsed + (moving ? view.since : 0);
    return changed;
  }

  get standing() {
    return standingOf(this.view, this.view.questions.length > 0);
  }

  /** Its result, unless that is only how it stood when it was set aside. */
  get ending() {
    const { standing, result } = this;
    return standing === result?.status && !["waiting", "parked"].includes(standing) && result;
  }

  get top() {
    return [...this.workers.values()].filter((worker) => !worker.parent);
  }

  get subtasks() {
    return this.top.filter((worker) => !worker.own);
  }

  /** Why the model can't be called, while that holds any worker up. */
  get outage() {
    const held = [...this.workers.values()].find((worker) => worker.outage);
    return this.view.status === "running" && held?.outage;
  }

  /** Every worker, with children after their parent. */
  get tree() {
    const family = (worker) => [worker, ...worker.children.flatMap(family)];
    return this.top.flatMap(family);
  }

  on_began({ task, trace_url, follows, attachments, outside }) {
    Object.assign(this, { task, traceUrl: trace_url, follows, attachments, outside });
  }

  on_budgeted({ time, limit, seconds, reopened, model }) {
    if (this.limit) this.on_noted({ time, ...resumption(this.result) });
    Object.assign(this, { limit, seconds, model, result: null });
    this.limits.push({ time, limit });
    this.stopAll(time);
    this.on_reopened({ workers: reopened });
  }

  on_reopened({ workers }) {
    for (const id of workers) this.workers.get(id).outcome = null;
  }

  on_finished(entry) {
    this.result = entry;
    this.stopAll(entry.time);
    const { time, parked, status } = entry;
    if (parked) this.on_noted({ time, kind: "server", text: "Parked: the server shut down" });
    else if (status === "cancelled") this.on_noted({ time, kind: "person", text: "Cancelled" });
  }

  on_replaced({ workers }) {
    for (const id of workers) this.workers.get(id).replaced = true;
  }

  on_joined({ worker: id, own, goal, after, agent, parent: parentId }) {
    const parent = this.workers.get(parentId);
    const colour = own ? "var(--own)" : `var(--series-${this.subtasks.length % COLOURS})`;
    const worker = {
      id,
      own,
      goal,
      after,
      agent,
      parent,
      children: [],
      depth: lineage(parent).length,
      colour: parent?.colour ?? colour,
      allocated: nothing(),
      borrowed: nothing(),
      reclaimed: nothing(),
      spent: nothing(),
      held: 0,
      unconfirmed: 0,
      turns: [],
      attempts: {},
      notes: [],
      spans: [],
      calls: new Map(),
    };
    this.workers.set(id, worker);
    parent?.children.push(worker);
  }

  on_noted(entry, worker) {
    const { notes, turns } = worker ?? this;
    notes.push({ ...entry, number: notes.length + 1, turn: turns?.at(-1) });
    if (entry.kind !== "killed") return;
    for (const span of worker.spans) if (span.kind === "tool") span.to ??= entry.time;
  }

  on_instructed({ time, text }, worker) {
    this.instructions.push({ text, worker, heard: false });
    this.on_noted({ time, kind: "person", text: `Instruction: ${text}` }, worker);
  }

  on_moved(entry, worker) {
    const { time, kind, amount } = entry;
    const viaPool = kind === "borrowed" || entry.to_pool;
    for (const each of viaPool ? lineage(worker) : [worker]) {
      add(each[kind], amount);
      // As in the ledger, budget that only goes out and back again isn't counted twice.
      const undoes = kind === "allocated" ? "reclaimed" : entry.to_pool && "borrowed";
      for (const part of undoes ? Object.keys(PARTS) : []) {
        const both = Math.max(Math.min(amount[part] ?? 0, each[undoes][part]), 0);
        each[undoes][part] -= both;
        each[kind][part] -= both;
      }
    }
    this.moves.push({ time, kind, amount, worker, other: viaPool ? null : worker.parent });
    const shareOf = (each) => Object.keys(PARTS).map((part) => [part, share(each, part)]);
    this.shares.push({ time, each: this.top.map((each) => Object.fromEntries(shareOf(each))) });
  }

  on_waited({ time, on, reason }, worker) {
    if (reason && !worker.outage) {
      this.on_noted({ time, kind: "warning", text: `Waits for the model. ${reason}` }, worker);
    }
    worker.outage = reason;
    const [turn, label] = [worker.turns.at(-1), `waiting for ${WAITS[on]}`];
    worker.wait = this.begin(worker, { kind: "wait", from: time, turn, label });
  }

  on_called(entry, worker) {
    const attempt = (worker.attempts[entry.turn] ?? 0) + 1;
    worker.attempts[entry.turn] = attempt;
    const turn = { ...entry, name: `${entry.turn}${attempt > 1 ? `.${attempt}` : ""}`, calls: [] };
    turn.unusual = entry.model !== this.model;
    turn.span = { kind: "model", from: entry.time, turn, label: "thinking" };
    // The cache is renewed in the background, while the worker goes on waiting.
    if (entry.purpose !== "renewal") this.begin(worker, turn.span);
    worker.turns.push(turn);
    this.holds.set(entry.hold, turn);
    this.charge(entry.time, worker, {}, entry.held);
  }

  on_replied(entry, worker) {
    const turn = this.holds.get(entry.hold);
    Object.assign(turn, { reply: entry, calls: entry.calls });
    turn.span.to ??= entry.time;
    if (!entry.error) worker.outage = null;
    for (const call of entry.calls) worker.calls.set(call.id, Object.assign(call, { turn }));
    this.charge(entry.time, worker, entry.cost, -turn.held, entry.unconfirmed);
    for (const each of this.instructions) {
      // A planner or a verifier writes no part of the answer.
      const counts = each.worker ? each.worker === worker : !/\((planner|verifier)/.test(worker.id);
      each.heard ||= counts && entry.heard.includes(each.text);
    }
    // An outside program does its own waiting, so no event tells of that.
    if (entry.retryable && turn.purpose.startsWith("proxied")) {
      this.on_waited({ time: entry.time, on: "model", reason: entry.error }, worker);
    }
  }

  on_held(entry, worker) {
    this.holds.set(entry.hold, entry);
    this.charge(entry.time, worker, {}, entry.held);
  }

  on_paid({ time, hold, cost, unconfirmed }, worker) {
    const { tools, held } = this.holds.get(hold);
    this.charge(time, worker, cost, -held, unconfirmed);
    const doubt = unconfirmed ? `, of which ${dollars(unconfirmed)} is unconfirmed` : "";
    const text = `Paid ${dollars(cost.nano_usd ?? 0)} for ${tools.join(", ")}${doubt}`;
    this.on_noted({ time, kind: "fee", text }, worker);
  }

  on_started({ time, call: id, counted }, worker) {
    const call = worker.calls.get(id);
    call.span = this.begin(worker, { kind: "tool", from: time, turn: call.turn, label: call.tool });
    if (counted) this.charge(time, worker, { tool_calls: 1 }, 0);
  }

  on_answered(entry, worker) {
    const call = worker.calls.get(entry.call);
    call.answer = entry;
    // A tool that runs in the supervisor outlives a kill, and its answer shows that it did.
    if (call.span) call.span.to = entry.problem ? (call.span.to ?? entry.time) : entry.time;
    if (entry.counted) this.charge(entry.time, worker, { tool_calls: 1 }, 0);
  }

  on_ended(entry, worker) {
    Object.assign(worker, { outcome: entry, outage: null });
    for (const span of worker.spans) span.to ??= entry.time;
  }

  begin(worker, span) {
    if (worker.wait) worker.wait.to ??= span.from;
    worker.spans.push(span);
    return span;
  }

  stopAll(time) {
    for (const worker of this.workers.values()) {
      worker.outage = null;
      for (const span of worker.spans) span.to ??= time;
    }
  }

  charge(time, worker, cost, held, unconfirmed = 0) {
    for (const each of [this, ...lineage(worker)]) {
      add(each.spent, cost);
      add(each, { held, unconfirmed });
    }
    const totals = { spent: this.spent.nano_usd, held: this.held, unconfirmed: this.unconfirmed };
    if (held) this.spending.push({ time, ...totals });
  }
}

/** What to call a resume, given how the run had stopped. */
function resumption(result) {
  if (!result) return { kind: "server", text: "Resumed after the server was interrupted" };
  if (result.parked) return { kind: "server", text: "Resumed after the server's shutdown" };
  if (result.status === "waiting") return { kind: "server", text: "Carried on after the wait" };
  return { kind: "person", text: "Resumed" };
}

const WAITS = {
  budget: "budget",
  room: "room to think",
  model: "the model",
  workspace: "another run's command",
  tenant: "the tenant's cap",
  child: "another worker",
  person: "a person",
  host: "a host",
};
