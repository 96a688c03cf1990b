"""The commands that look at what runs did, or take it back."""

import sys
import time
from typing import TYPE_CHECKING

import click

from outlay.cli import options
from outlay.cli.journal import with_records
from outlay_protocol.text import one_line, printable

if TYPE_CHECKING:
    from outlay.store.journal import Journal

run_argument = click.argument("run_id", metavar="RUN")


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
    """Print a patch of what RUN's file tools changed."""
    from outlay.cli import output
    from outlay.snapshots.diffs import patch, patch_text

    changes = (await journal.state(run_id)).files.changes
    if sys.stdout.isatty():
        output.print_diff(output.console(), patch_text(changes).removesuffix("\n"))
    else:
        sys.stdout.buffer.write(patch(changes))


@click.command()
@run_argument
@with_records
async def undo(journal: "Journal", run_id: str) -> int:
    """Restore the files that RUN's file tools changed, except any edited since."""
    from outlay.snapshots.undo import undo

    async with journal.kept_still(run_id):
        undone = undo(await journal.state(run_id))
    for path in undone.restored:
        click.echo(printable(f"Restored {path}"))
    for path, reason in undone.refused.items():
        click.echo(printable(f"Left {path} alone: {reason}"), err=True)
    if not any(undone):
        click.echo("There is nothing to undo.")
    return int(bool(undone.refused))


@click.command()
@click.option("--older-than", type=options.Duration(), required=True, help="Such as 30d.")
@with_records
async def prune(journal: "Journal", older_than: float) -> None:
    """Forget old runs, except those that are running, waiting or parked."""
    from outlay.cli.output import counted

    click.echo(f"Forgot {counted(await journal.prune(older_than), 'run')}.")


COMMANDS = [runs, show, diff, undo, prune]
