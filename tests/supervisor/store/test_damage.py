"""A journal that is damaged, or whose disk is full."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import anyio.to_thread
import pytest

from outlay import BUILTIN_TOOLS, Budget, JournalError
from outlay.store.sqlite.pruning import keep_room
from outlay.testing import ScriptedModel, call
from support.programs import require
from support.rig import job, run, supervising

pytestmark = pytest.mark.usefixtures("spares")

ON_A_FULL_DISK = """
import contextlib, io, json, os, shutil, sys
from outlay.cli import main

def outlay(*arguments):
    with contextlib.suppress(OSError), open("/mnt/filler", "ab", 0) as filler:
        while True:
            filler.write(bytes(4096))
    sys.argv[1:], output = arguments, io.TextIOWrapper(io.BytesIO(), write_through=True)
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        try:
            main()
        except SystemExit as ended:
            return ended.code or 0, output.buffer.getvalue().decode()

shutil.copytree(os.environ["OUTLAY_HOME"], "/mnt/home")
os.environ["OUTLAY_HOME"] = "/mnt/home"
print(json.dumps([outlay(*command) for command in json.loads(sys.argv[1])]))
"""


def on_a_full_disk(*commands):
    """Each command's exit code and output, with a copy of the journal on a disk with no room."""
    disk = [require("bwrap"), "--dev-bind", "/", "/", "--size", str(2**23), "--tmpfs", "/mnt"]
    script = [sys.executable, "-c", ON_A_FULL_DISK, json.dumps(commands)]
    return json.loads(subprocess.check_output([*disk, *script]))


def journal_path():
    return Path(os.environ["OUTLAY_HOME"], "journal.db")


def execute(statement, *values):
    with closing(sqlite3.connect(journal_path())) as connection, connection:
        connection.execute(statement, values)


@pytest.mark.slow
async def test_on_a_full_disk_runs_can_be_listed_diffed_undone_and_pruned(tmp_path):
    model = ScriptedModel([call("write_file", path="new.txt", content="hello"), "Done."])
    run_id = (await run(model, tools=BUILTIN_TOOLS, dir=tmp_path, journal=None)).run_id
    # As a process that found the disk full would leave it.
    execute("UPDATE runs SET status = 'running', owner = 'gone'")
    commands = ["runs"], ["show", run_id], ["diff", run_id], ["undo", run_id]
    ran = on_a_full_disk(*commands, ["prune", "--older-than", "0s"], ["runs"])
    expected = ["interrupted", "Done.", "+hello", "Undid new.txt", "Forgot 1 run", "No runs"]
    for (code, output), words in zip(ran, expected, strict=True):
        assert (code, words in output) == (0, True), output
    assert not (tmp_path / "new.txt").exists()


@pytest.mark.slow
async def test_a_run_larger_than_the_spare_room_is_pruned_even_at_the_second_try():
    await run(ScriptedModel({"Do": job(4)}), journal=None)
    copies = "WITH n(i) AS (SELECT 100 UNION SELECT i + 1 FROM n WHERE i < 1100)"
    execute(f"{copies} INSERT INTO events SELECT id, i, randomblob(3000) FROM runs, n")
    execute("PRAGMA wal_checkpoint(TRUNCATE)")
    ran = on_a_full_disk(*(["prune", "--older-than", age] for age in ("30d", "0s")))
    assert ran == [[0, "Forgot 0 runs.\n"], [0, "Forgot 1 run.\n"]]


@pytest.mark.parametrize("command", ["show", "diff", "report", "undo", "resume"])
async def test_a_command_says_in_one_line_that_the_last_events_are_gone(command, outlay):
    run_id = (await run(ScriptedModel(), journal=None)).run_id
    execute("DELETE FROM events WHERE seq > 5")
    ran = await anyio.to_thread.run_sync(outlay, command, run_id)
    assert (ran.code, ran.err.count("\n"), f"Event 6 of run {run_id}" in ran.err) == (1, 1, True)


@pytest.mark.slow
def test_a_journal_of_format_1_is_read_with_no_room_to_migrate_it():
    journal_path().parent.mkdir(parents=True)
    shutil.copy(Path(__file__).parents[2] / "fixtures/journal-1.db", journal_path())
    execute("PRAGMA journal_mode = WAL")
    keep_room(journal_path())
    commands = ["runs", "--json"], ["usage", "--tenant", "acme", "--json"]
    ran = on_a_full_disk(*commands, ["prune", "--older-than", "0s"])
    assert [code for code, _ in ran] == [0, 0, 0], ran
    runs, [row] = (json.loads(output) for _, output in ran[:2])
    assert (len(runs), row["model"], row["usd"]) == (4, "claude-sonnet-5-6", 0.0618622)


@pytest.mark.parametrize(
    ("seq", "damage"),
    [
        (1, "UPDATE events SET body = x'00ff'"),
        (1, "DELETE FROM events"),
        (5, "UPDATE events SET body = substr(body, 1, 30)"),
        (5, "UPDATE events SET body = 7"),
        (5, "UPDATE events SET body = CAST(x'ff' AS TEXT)"),
        (5, "UPDATE events SET body = replace(body, 'model_called', 'unheard_of')"),
        (5, "UPDATE events SET body = replace(body, 'main', 'nobody')"),
        (5, "DELETE FROM events"),
        (6, "UPDATE events SET body = replace(body, '\"name\"', '\"nome\"')"),
    ],
)
async def test_a_damaged_event_is_named_and_harms_no_other_run(seq, damage):
    async with supervising(ScriptedModel({"Do": job(3)}), journal=None) as supervisor:
        damaged, sound = [await supervisor.run("Do it.", Budget(steps=2)) for _ in range(2)]
        execute(f"{damage} WHERE run = ? AND seq = ?", damaged.run_id, seq)
        with pytest.raises(JournalError, match=f"Event {seq} of run {damaged.run_id} is damaged"):
            await supervisor.resume(damaged.run_id)
        assert (await supervisor.resume(sound.run_id, {"steps": 9})).status == "completed"
        assert await supervisor.journal.prune(0) == 2
