"""Whole runs under random faults, in virtual time. A seed replays exactly.

python tests/simulation.py 0 10000    check a range of seeds
python tests/simulation.py 17         print the events of one
"""

import contextlib
import logging
import random
import sqlite3
import sys
from collections import Counter
from contextlib import contextmanager
from typing import get_args
from unittest import mock

import anyio
import trio
import trio.testing

from outlay import Budget, Conflict, Decision, Journal, Supervisor, ToolContext, tool
from outlay.pool.tasks import TaskLink
from outlay.spec.settings import DEFAULT_MODEL
from outlay.testing import Reply, ScriptedModel, call
from outlay.testing.script import Fault
from outlay_protocol.budget import PARTS
from support.rig import assert_sound, lookup

MOST_SESSIONS = 12
RETRY_AFTER = 20
MOST_FEE = 0.01
CHEAPER, DEARER = "claude-haiku-5-5", "claude-opus-5-6"
# Two of the smallest turns, and the reserve for the answer, which in money is added later.
ROOM_TOO_SMALL_TO_USE = {
    "usd": 0.045,
    "tenant": 0.05,
    "tokens": 15_000,
    "steps": 3,
    "tool_calls": 0,
    "deadline": 12.001,
}
FAULTS = [
    *({"fault": fault} for fault in get_args(Fault)),
    *({"status": status} for status in (429, 500, 504, 529)),
    {"status": 400, "text": "The text before this thinking changed"},
    {"status": 429, "retry_after": RETRY_AFTER},
    {"stop_reason": "pause_turn"},
    {"stop_reason": "model_context_window_exceeded"},
    {"thinking": 6_000},
    {"thinking": 40_000},
    {"text": "Again. " * 2_000, "stop_reason": "max_tokens"},
]


class World:
    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        self.fault_rate = dice.choice([0, 0.1, 0.3])
        self.finish_rate = dice.choice([0.02, 0.3, 0.6])
        usd = dice.choice([0.06, 0.15, 0.5, 2])
        self.budget = Budget(
            usd=usd,
            tokens=dice.choice([None, None, 40_000]),
            steps=dice.choice([3, 10, 25, None if usd < 1 else 40]),
            tool_calls=dice.choice([None, None, 4]),
            deadline=dice.choice([None, None, 60]),
        )
        self.tenant_cap = dice.choice([None, None, 0.1, 0.4])
        self.options = {
            "plan": dice.random() < 0.7,
            "verify": dice.random() < 0.7,
            "workers": dice.choice([1, 4]),
            "context_window": dice.choice([None, 8_000]),
            "fallback": dice.choice([[], [], [CHEAPER], [DEARER, CHEAPER]]),
        }
        self.overloaded_until = dice.choice([0, 0, 0, 8, 40])
        self.fees = self.spent_earlier = 0
        self.model = ScriptedModel(self.respond, cache=dice.random() < 0.8, keep_requests=False)
        self.serial, self.changes, self.approved = 0, Counter(), set()
        self.links, self.seen, self.down = [], Counter(), False
        self.tools = [
            lookup,
            tool(self.change, name="write", timeout=20),
            tool(self.change, name="send", timeout=20, effect="irreversible"),
            tool(self.pay, name="search", timeout=20, effect="read", max_usd=MOST_FEE),
            tool(self.buy, timeout=20, max_usd=MOST_FEE),
        ]

    async def pay(self, context: ToolContext, serial: str) -> str:
        """Pay for something."""
        self.fees += (fee := self.dice.choice([0, 0.004, MOST_FEE]))
        await anyio.sleep(self.dice.choice([0, 1, 5, 99]))
        if self.dice.random() < 0.9:
            context.charge(usd=fee)
        return f"paid for {serial}"

    async def buy(self, context: ToolContext, serial: str) -> str:
        """Change something, for a fee."""
        self.changes[serial] += 1
        return await self.pay(context, serial)

    async def change(self, serial: str) -> str:
        """Change something."""
        self.changes[serial] += 1
        await anyio.sleep(self.dice.choice([0, 1, 5, 5, 99]))
        return f"changed {serial}"

    def respond(self, request):
        dice = self.dice
        if request.model == DEFAULT_MODEL and anyio.current_time() < self.overloaded_until:
            return Reply(status=529)
        if dice.random() < self.fault_rate:
            return Reply(**{"text": "lost"} | dice.choice(FAULTS))
        if dice.random() < 0.01:
            return dice.choice([Reply(""), Reply(status=400), Reply("no", stop_reason="refusal")])
        if dice.random() < 0.05:  # A model doesn't always do as it is told.
            return "Let me see." if request.may_call else Reply(calls=[self.tool_call()])
        if not request.may_call:
            return Reply("notes", delay=dice.random())
        if "submit_plan" in request.tools:
            return call("submit_plan", subtasks=self.plan())
        if "submit_verdict" in request.tools:
            return call("submit_verdict", passed=dice.random() < 0.6, reason="because")
        if dice.random() < self.finish_rate:
            return Reply("finished", delay=dice.random())
        calls = [self.tool_call() for _ in range(dice.choice([1, 1, 3]))]
        thinking = dice.choice([20, 20, max(request.max_tokens - 200, 0)])
        return Reply(calls=calls, thinking=thinking, delay=4 * dice.random())

    def plan(self):
        subtasks = []
        for n in range(self.dice.randint(1, 5)):
            after = [f"s{m}" for m in range(n + 1) if self.dice.random() < (0.3 if m < n else 0.03)]
            weight = self.dice.choice([1, 1, 10])
            subtasks.append({"id": f"s{n}", "goal": f"Part {n}.", "weight": weight, "after": after})
        return subtasks

    def tool_call(self):
        self.serial += 1
        odds = {"lookup": 10, "write": 6, "send": 1, "delegate": 1.5, "search": 2, "buy": 1}
        (name,) = self.dice.choices([*odds], odds.values())
        if name == "lookup":
            query = self.dice.choice(["same", str(self.serial)])
            return name, {"query": query, "size": self.dice.choice([100, 5_000, 30_000])}
        return name, {"goal" if name == "delegate" else "serial": f"{name} {self.serial}"}

    def decide(self, request):
        if approved := self.dice.random() < 0.7:
            self.approved.add(request.arguments["serial"])
        return Decision(approved)

    async def approver(self, request):
        await anyio.sleep(self.dice.choice([0, 500]))
        return self.decide(request) if self.dice.random() < 0.8 else None

    def arrange_trouble(self, run, group):
        """Pick events of this session at which things go wrong."""
        kinds = ["crash", "crash", "death", "death", "cancel", "cancel one", "interrupt"]
        troubles = {
            run.state.seq + self.dice.randint(1, 70): self.dice.choice(kinds)
            for _ in range(self.dice.choice([0, 1, 1, 3]))
        }

        async def cause(trouble):
            if trouble == "death":
                for link in self.links:
                    link.scope.cancel()
            elif trouble in ("cancel", "crash"):
                run.cancel()
            elif run.state.unfinished and not run.state.ended:
                if trouble == "interrupt":
                    with contextlib.suppress(Conflict):  # Its answer is settled.
                        run.steer("Hurry.", interrupt=True)
                else:
                    run.cancel(self.dice.choice(run.state.unfinished))

        def listen(event):
            self.seen[event.type] += event.type in ("fee_paid", "fell_back", "carried_on")
            if trouble := troubles.get(event.seq):
                self.seen[trouble] += 1
                # From this event on, nothing more reaches the journal.
                self.down |= trouble == "crash"
                group.start_soon(cause, trouble)

        run._recorder._listeners.append(listen)

    async def session(self, journal, run_id, calm):
        self.down = False
        approver = self.approver if calm or self.dice.random() < 0.5 else None
        setup = {"client": self.model.client(), "isolation": "task", "approver": approver}
        async with (
            Supervisor(tools=self.tools, journal=journal, **setup) as supervisor,
            anyio.create_task_group() as group,
        ):
            if run_id:
                run = await supervisor.reopen(run_id, self.budget)
            else:
                run = await supervisor.start("Do the task.", self.budget, **self.options)
            if not calm:
                self.arrange_trouble(run, group)
            result = await run.result()
            assert result.answer.strip()
            assert "Outlay failed" not in (result.error or ""), result.error
            assert not self.model.refused, self.model.refused
            cap_left = (self.tenant_cap or 1e9) - self.spent_earlier
            assert self.model.usd + self.fees <= min(self.budget.usd, cap_left) + 1e-9
            if not self.down:
                await assert_sound(supervisor, self.model, result, self.budget, self.fees)
                tenant = await supervisor.tenants.get("default")
                assert abs(tenant.spent_usd - self.spent_earlier - result.spent.usd) < 1e-9
                assert tenant.spent_usd <= (self.tenant_cap or 1e9)
                assert result.spent.seconds <= run.state.limits.seconds + 1
                self.assert_no_room_was_left(run.state, result, tenant)
                places = supervisor.dispatcher.intake.services.processes.places
                assert places._free == places.size
        return result

    def assert_no_room_was_left(self, state, result, tenant):
        """A limit that ends a run was stated, and is all but used."""
        limit, spent = result.stop_reason, result.spent
        if limit not in (*PARTS, "deadline", "tenant"):
            return
        if limit == "tenant":
            total, used = self.tenant_cap, tenant.spent_usd
        else:
            total = self.budget.stated.get(limit)
            assert total, f"nobody stated {limit}"
            used = getattr(spent, "seconds" if limit == "deadline" else limit)
        unusable = ROOM_TOO_SMALL_TO_USE[limit] + min(0.15 * total, 0.08) * (limit == "usd")
        if limit == "deadline" and "asks for a wait" in (result.error or ""):
            unusable += RETRY_AFTER
        # A reply that keeps being cut off is only worth asking for with more room than it had.
        longest = max((w.cut_at for w in state.workers.values() if w.cuts > 1), default=0)
        longest += len(state.recap)  # A follow-up's shortest turn may have that in it.
        unusable += 2 * longest * {"usd": 11e-6, "tenant": 11e-6, "tokens": 1}.get(limit, 0)
        assert total - used <= unusable, f"{total - used} {limit} left"

    def follow(self, result):
        """The next session starts a follow-up, which has a bill of its own."""
        self.options["follows"] = result.run_id
        self.options["plan"] = self.dice.random() < 0.2
        self.options["instructions"] = self.dice.choice(["", "", "Be brief."])
        self.spent_earlier += result.spent.usd
        self.model, self.fees = ScriptedModel(self.respond, keep_requests=False), 0

    async def live(self):
        async with Journal(":memory:") as journal:
            await journal.tenants.set("default", usd=self.tenant_cap)
            commit, run_id = journal._database._commit, None

            def commit_unless_down(batch):
                if self.down:
                    raise sqlite3.OperationalError("crashed")
                commit(batch)

            journal._database._commit = commit_unless_down
            for sessions in range(MOST_SESSIONS, 0, -1):
                with anyio.fail_after(10**6):
                    result = await self.session(journal, run_id, calm=sessions == 1)
                run_id, crashed, self.down = result.run_id, self.down, False
                self.seen[result.stop_reason] += not crashed
                for request in await journal.mail.approvals():
                    await journal.mail.decide(request.id, self.decide(request))
                if result.status == "partial" and self.dice.random() < 0.3:
                    steps = self.budget.steps
                    more = {"usd": self.budget.usd * 1.5, "steps": steps and steps + 5}
                    self.budget = Budget(**{**stated(self.budget), **more})
                elif not crashed and sessions > 1 and self.dice.random() < 0.25:
                    self.follow(result)
                    run_id = None
                elif not crashed and result.status not in ("cancelled", "waiting"):
                    break
            assert set(self.changes.values()) <= {1}, "a change ran twice"
            assert {serial for serial in self.changes if "send" in serial} <= self.approved
            return [event async for event in journal.events(run_id)]


def stated(budget):
    return {name: getattr(budget, name) for name in Budget.__struct_fields__}


@contextmanager
def seeded(seed, world):
    """Trio shuffles its ready tasks, so each seed also tries another order of them."""
    scheduler, create = trio._core._run, TaskLink.__init__

    def noting_links(link, *arguments):
        create(link, *arguments)
        world.links.append(link)

    random.seed(seed)
    with (
        mock.patch.object(scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", True),
        mock.patch.object(scheduler, "_r", random.Random(seed)),
        mock.patch.object(TaskLink, "__init__", noting_links),
    ):
        yield


def simulate(seed):
    """The run's events, and a count of the troubles and endings that it met."""
    world = World(seed)
    with seeded(seed, world):
        history = trio.run(world.live, clock=trio.testing.MockClock(autojump_threshold=0))
    return history, world.seen


def main(first, last=None):
    logging.getLogger("outlay").setLevel(logging.ERROR)
    if last is None:
        print(*simulate(first)[0], sep="\n")
        return 0
    failed, seen = [], Counter()
    for seed in range(first, last):
        try:
            seen += simulate(seed)[1]
        except Exception as error:
            failed.append(seed)
            print(f"seed {seed}: {error!r}", flush=True)
    print(f"{last - first - len(failed)} of {last - first} seeds hold. Met: {dict(seen)}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
