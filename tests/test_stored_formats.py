"""Journals that released versions wrote. Each must open, whole, in every later version.

`python tests/test_stored_formats.py` writes one for the current format, unless there is one.
"""

import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from typing import get_args

import anyio
import pytest

from outlay import Budget, Decision, Journal, Plan, Price, Subtask, events, tool
from outlay.engine.books.clock import Clock
from outlay.engine.books.recorder import Recorder
from outlay.snapshots import scanner
from outlay.state.changed_files import version_of
from outlay.store.owners import Tenure
from outlay.store.schema import MIGRATIONS
from outlay.testing import Reply, ScriptedModel, call
from outlay_protocol.messages import FileChange
from outlay_workers.contract import Preview
from support.outside import converse
from support.rig import by_part, part, picture, supervising, until

FIXTURES = Path(__file__).with_name("fixtures")


def tools():
    """Closures, so that the journal names no file to load them from."""

    async def act(text: str) -> str:
        """Act."""
        await anyio.sleep(9 if text == "hang" else 0)
        return text * 2_000 if text.startswith("long") else text

    def preview(context, call):
        return Preview("notes.txt", FileChange("notes.txt", b"old\r\n", b"\xffnew"))

    return [
        tool(act, name="look", effect="read", timeout=0.1),
        tool(act, name="edit", preview=preview),
        tool(act, name="send", effect="irreversible"),
    ]


def model():
    def wordy(request):
        if "Carry on from your notes" in request.opening:
            return "read"
        return call("look", text=f"long {request.turn}")

    scripts = by_part(
        a=[
            call("look", text="hang"),
            call("edit", text="été"),
            call("delegate", goal="wordy"),
            "a",
        ],
        b=[call("send", text="first"), "b"],
    ) | {
        "wordy": wordy,
        "Ask first": [call("send", text="second"), "sent"],
        "Rest": "rested",
        "Chat": lambda request: (
            Reply(status=529, retry_after=60)
            if "sonnet" in request.model
            else [call("snap"), "seen", "again"][min(request.turn, 2)]
        ),
        "Count": [*(call("look", text=str(n)) for n in range(8)), "counted"],
        "Stall": lambda request: (
            "recovered" if request.attempt or "Again" in request.opening else Reply(fault="stall")
        ),
    }
    return ScriptedModel(
        scripts, plan=[part("a", weight=0.01), part("b", "a"), part("c")], verdicts=["no"]
    )


async def append(journal, run_id, *more):
    """Events that would take a workspace of this machine's to come about."""
    state = await journal.state(run_id)
    recorder = Recorder(
        state, journal.log_of(state, Tenure()), journal.redactor, Clock(state.elapsed)
    )
    for event in more:
        recorder.emit(event)
    await recorder.commit()


async def chat(journal):
    """Under a supervisor of its own, for which the model stays overloaded."""

    def snap() -> bytes:
        """Take a picture."""
        return picture()

    paid = [tool(snap, effect="read", max_usd=0.01)]
    async with supervising(model(), paid, journal=journal, dir="/usr/sbin") as supervisor:
        options = {
            "fallback": ["claude-haiku-5-5"],
            "context": {"id": 7},
            "instructions": "Be kind.",
        }
        first = await supervisor.run("Chat.", attachments=[picture()], **options)
        await supervisor.run("And again.", follows=first.run_id)


async def own_loop(supervisor):
    async with supervisor.account(name="Count to one.") as account:
        look = {"name": "look", "input_schema": {"type": "object"}}
        await converse(account.client, "Count.", tools=[look], most=2)


async def write(path):
    # A folder that every machine has, and that is too large to snapshot once the limit is low.
    options = {"journal": path.with_suffix(".live"), "dir": "/usr/sbin", "approval_timeout": 10**9}
    scanner.MOST_ENTRIES = 0
    prices, scripted = {"other": Price(1, 2)}, model()
    async with supervising(scripted, tools(), drain=0, prices=prices, **options) as supervisor:
        await supervisor.tenants.set("acme", usd=50, runs_at_once=9)
        await supervisor.journal.tokens.create("acme")
        start = {
            "plan": True,
            "verify": True,
            "context_window": 8_000,
            "tenant": "acme",
            "checks": ["true"],
        }
        whole = await supervisor.start("Do it all.", Budget(usd=2), **start)
        whole.steer("Be brief.")
        await whole.result()
        await supervisor.decide(f"{whole.id}-1", Decision(True, arguments={"text": "mine"}))
        await supervisor.resume(whole.id)
        gone = events.Change("old.txt", version_of(b"old"), None)
        await append(
            supervisor.journal,
            whole.id,
            events.Changed([gone], ["b"]),
            events.Undone([gone.path]),
            events.ChangedForGood([".env"]),
        )
        await chat(path.with_suffix(".live"))
        await own_loop(supervisor)
        await supervisor.run("Ask first.")
        idle = [Subtask(name, "Rest.", after=["count"]) for name in "xyz"]
        plan = Plan([Subtask("count", "Count."), *idle])
        tally = await supervisor.start("Tally.", Budget(tool_calls=5), plan=plan)
        await until(lambda: tally.state.plans)
        tally.cancel("z")
        await tally.result()
        await supervisor.start("Stall.")
        await until(lambda: "Stall" in scripted.requests[-1].opening)
        # A copy taken now is what a crash would leave.
        copy = f"VACUUM INTO '{path}'"
        await supervisor.journal._database.read(lambda connection: connection.execute(copy).close())
    for scratch in path.parent.glob("*.live*"):
        shutil.rmtree(scratch) if scratch.is_dir() else scratch.unlink()


@pytest.mark.parametrize("version", range(1, len(MIGRATIONS) + 1))
async def test_it_opens_whole_and_its_runs_carry_on(version, tmp_path, monkeypatch):
    path = shutil.copy(FIXTURES / f"journal-{version}.db", tmp_path)
    with closing(sqlite3.connect(path)) as raw:
        assert raw.execute("PRAGMA user_version").fetchone() == (version,)
        stored, written_at = raw.execute(
            "SELECT (SELECT count(*) FROM events), max(created) FROM runs"
        ).fetchone()
    monkeypatch.setattr(time, "time", lambda: written_at + 1)

    async with Journal(path) as journal:
        records = crashed, short, waiting, *_, whole = await journal.runs()
        assert [r.status for r in records[:4]] == ["interrupted", "partial", "waiting", "completed"]
        history = [event for r in records async for event in journal.events(r.run_id)]
        assert len(history) == stored
        if version == len(MIGRATIONS):
            assert set(map(type, history)) == set(get_args(events.AnyEvent))
        state, result = await journal.state(whole.run_id), await journal.result(whole.run_id)
        [span] = state.files.spans()["notes.txt"]
        assert (span.before, span.after) == (version_of(b"old\r\n"), version_of(b"\xffnew"))
        acme = await journal.tenants.get("acme")
        assert state.ledger.run.spent.usd == result.spent.usd == acme.spent_usd > 0
        billed = await journal.usage(by="model", tenant="acme")
        assert [(row.model, row.usd) for row in billed] == [("claude-sonnet-5-6", acme.spent_usd)]
        assert (result.verified, acme.usd, len(await journal.tokens.list())) == (True, 50, 1)

        async with supervising(model(), tools(), journal=journal) as supervisor:
            await supervisor.decide((await supervisor.approvals())[0].id, Decision(True))
            assert (await supervisor.resume(waiting.run_id)).answer == "sent"
            finished = await supervisor.resume(short.run_id, {"steps": 40, "tool_calls": 20})
            assert (finished.subtasks[0].answer, finished.spent.tool_calls) == ("counted", 8)
            follow_up = await supervisor.run("Rest.", follows=waiting.run_id)
            assert (follow_up.answer, follow_up.spent.steps) == ("sent", 1)
            await supervisor.steer(crashed.run_id, "Again.")
            recovered = await supervisor.resume(crashed.run_id)
            assert (recovered.answer, recovered.spent.unconfirmed_usd) == (
                "recovered",
                crashed.spent_usd,
            )


if __name__ == "__main__":
    if not (fixture := FIXTURES / f"journal-{len(MIGRATIONS)}.db").exists():
        anyio.run(write, fixture)
