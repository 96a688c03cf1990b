"""The commands with which a person controls a run from another terminal, or later."""

import json
import re
from typing import TYPE_CHECKING, Any

import click

from outlay.cli import options
from outlay.cli.journal import run_named, with_journal
from outlay.cli.records import run_argument
from outlay_protocol.errors import UsageError
from outlay_protocol.text import well_formed

if TYPE_CHECKING:
    from outlay.store.journal import Journal

_one_worker = click.option("--worker", metavar="ID", help="Only this worker.")
_request = click.argument("approval", metavar="ID")
_reason = click.option("--reason", default="", help="It goes to the model.")


@click.command()
@run_argument
@_one_worker
@with_journal
async def cancel(journal: "Journal", run_id: str, worker: str | None) -> None:
    """Stop RUN. It keeps what it has found, and can be resumed."""
    from outlay.runtime import control

    await control.cancel_for_sure(journal, run_id, worker)
    click.echo("Cancelled.", err=True)


@click.command()
@click.argument("words", metavar="[RUN] TEXT", nargs=-1, required=True)
@_one_worker
@click.option("--interrupt", is_flag=True, help="Stop its tool calls first.")
@with_journal
async def steer(
    journal: "Journal", words: tuple[str, ...], worker: str | None, interrupt: bool
) -> None:
    """Give RUN's workers an instruction, at their next turn."""
    from outlay.runtime import control

    *name, text = words
    if len(name) > 1 or (not name and re.fullmatch("last|[0-9a-f]{12}", text)):
        raise UsageError("Give the run if it isn't the last, then the instruction in quotes.")
    run_id = await run_named(journal, name[0] if name else "last")
    await control.steer(journal, run_id, text, worker=worker, interrupt=interrupt)
    await _say_what_is_next(journal, run_id, "Sent.")


@click.command()
@options.as_json
@with_journal
async def approvals(journal: "Journal", as_json: bool) -> None:
    """List the calls that await a decision, newest first."""
    from outlay.cli import output

    requests, out = await journal.mail.approvals(), output.console()
    if as_json:
        return output.print_json(requests)
    for request in requests:
        heading = f"{request.id}: {request.worker} asks to call {request.tool} ({request.effect})"
        out.print(output.plain(heading, "bold"))
        output.print_diff(out, request.description)
    return None if requests else out.print("Nothing awaits a decision.")


@click.command()
@_request
@click.option("--arguments", metavar="JSON", help="Run it with these instead.")
@click.option("--always", is_flag=True, help="Allow the like for the rest of the run.")
@_reason
@with_journal
async def approve(
    journal: "Journal", approval: str, arguments: str | None, always: bool, reason: str
) -> None:
    """Let the call ID run, once."""
    from outlay.spec.approvals import Decision

    edited = None if arguments is None else parse_arguments(arguments)
    run_id = await journal.mail.decide(
        approval, Decision(True, well_formed(reason), edited, always)
    )
    await _say_what_is_next(journal, run_id, "Approved.")


@click.command()
@_request
@_reason
@with_journal
async def deny(journal: "Journal", approval: str, reason: str) -> None:
    """Refuse the call ID."""
    from outlay.spec.approvals import Decision

    run_id = await journal.mail.decide(approval, Decision(False, well_formed(reason)))
    await _say_what_is_next(journal, run_id, "Denied.")


def parse_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"The arguments are not JSON: {error}.") from error
    if not isinstance(arguments, dict):
        raise UsageError('The arguments must be a JSON object, such as {"name": "value"}.')
    return arguments


async def _say_what_is_next(journal: "Journal", run_id: str, done: str) -> None:
    from outlay.store.records import UNDER_WAY

    record = await journal.record(run_id)
    idle = record.status not in UNDER_WAY and not record.service
    click.echo(f"{done} To carry on: outlay resume {run_id}" if idle else done, err=True)


COMMANDS = [cancel, steer, approvals, approve, deny]
