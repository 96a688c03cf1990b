"""The commands that look at what runs did, take it back, or move their records."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from outlay.cli import options
from outlay.cli.journal import with_journal, with_records
from outlay_protocol.errors import UsageError
from outlay_protocol.text import one_line, printable

if TYPE_CHECKING:
    from outlay.store.journal import Journal

run_argument = click.argument("run_id", metavar="[RUN]", default="last")


@click.command()
@click.option("--tenant", metavar="NAME", help="Only this tenant's.")
@click.option("--limit", type=click.IntRange(1, 10**9), default=100, show_default=True)
@options.as_json
@with_records
async def runs(journal: "Journal", tenant: str | None, limit: int, as_json: bool) -> None:
    """List runs, newest first."""
    from outlay.cli import output

    records = await journal.runs(tenant=tenant, limit=limit)
    if as_json:
        return output.print_json(records)
    listing = output.table(["run", "started", "tenant", "status"], ["spent", "budget"], ["task"])
    for record in records:
        listing.add_row(
            record.run_id,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(record.created)),
            record.tenant,
            output.status(record.status, record.stop_reason),
            output.dollars(record.spent_usd),
            f"${record.budget_usd:g}",
            output.plain(one_line(record.task, 50)),
        )
    listing.columns[0].no_wrap = True
    return output.console().print(listing if records else "No runs yet.")


@click.command()
@run_argument
@click.option("--full", is_flag=True, help="Don't shorten what was said.")
@options.as_json
@with_records
async def show(journal: "Journal", run_id: str, full: bool, as_json: bool) -> None:
    """Show RUN's plan and transcript, and where each cent went."""
    from outlay.cli import output, transcript

    record = await journal.record(run_id)
    await journal.state(run_id)  # Which finds any damage.
    history = [event async for event in journal.events(run_id)]
    if as_json:
        result = await journal.result(run_id)
        return output.print_json({"run": record, "result": result, "events": history})
    return transcript.show(output.console(), record, history, full=full)


@click.command()
@run_argument
@with_records
async def diff(journal: "Journal", run_id: str) -> None:
    """Print a patch of what RUN changed in its workspace."""
    from outlay.cli import output
    from outlay.runtime import review

    for patch in await review.diff(journal, run_id, binary=not sys.stdout.isatty()):
        if sys.stdout.isatty():
            text = patch.decode(errors="backslashreplace")
            output.print_diff(output.console(), text.removesuffix("\n"))
        else:
            sys.stdout.buffer.write(patch)


@click.command()
@run_argument
@click.option(
    "--keep", metavar="PATH", multiple=True, help="Leave this as it is, and undo the rest."
)
@with_records
async def undo(journal: "Journal", run_id: str, keep: tuple[str, ...]) -> int:
    """Take back all that RUN changed in its workspace or, if something is in the way, nothing."""
    from outlay.engine.run.outcome import beyond_undo
    from outlay.errors import InTheWay
    from outlay.runtime import review

    def say(line: str) -> None:
        click.echo(printable(line), err=True)

    try:
        restored = await review.undo(journal, run_id, keep, lambda: say("Waiting for another run."))
    except InTheWay as refusal:
        for path, reason in refusal.obstacles.items():
            say(f"{path}: {reason}.")
        say("Nothing was undone. To undo all but those, name each with --keep.")
        return 1
    for path in restored:
        click.echo(printable(f"Undid {path}").replace("\n", "\\n"))
    if restored:
        say(f"To put that back: outlay diff {run_id} | git apply")
    else:
        click.echo("There is nothing to undo.")
    if (state := await journal.state(run_id)).files.beyond_undo:
        say(beyond_undo(state))
    return 0


@click.command()
@click.option("--older-than", type=options.Duration(), required=True, help="Such as 30d.")
@with_records
async def prune(journal: "Journal", older_than: float) -> None:
    """Forget old runs, except those that are queued, running, waiting or parked."""
    from outlay.cli.output import counted

    click.echo(f"Forgot {counted(await journal.prune(older_than), 'run')}.")


@click.command("copy-journal")
@click.argument("file", required=False)
@with_journal
async def copy_journal(journal: "Journal", file: str | None) -> int:
    """Copy the journal in FILE, or in OUTLAY_HOME, into the Postgres that --journal names.

    It is safe to run again, and for several files in turn.
    """
    from outlay.cli.output import counted
    from outlay.store.address import is_server
    from outlay_workers.files.credentials import outlay_home

    if file and is_server(file):
        raise UsageError("FILE is the journal to copy from. Give the URL with --journal.")
    copied = await journal.copy_from(Path(file or outlay_home() / "journal.db").expanduser())
    for note in [
        *copied.notes,
        *(f"Run {r} is damaged, and was left out." for r in copied.damaged),
    ]:
        click.echo(printable(note), err=True)
    others = f" {copied.there_already:,} more had been already." if copied.there_already else ""
    click.echo(printable(f"Copied {counted(copied.runs, 'run')} to {journal.name}.{others}"))
    return int(bool(copied.damaged))


COMMANDS = [runs, show, diff, undo, prune, copy_journal]
