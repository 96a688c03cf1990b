"""Lets a command be written as an async function of the open journal."""

import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import click

from outlay.cli import options
from outlay_protocol.text import one_line, printable

if TYPE_CHECKING:
    from outlay.store.journal import Journal

Command = Callable[..., Awaitable[int | None]]


async def run_named(journal: "Journal", name: str) -> str:
    """Its whole id. If that isn't what was typed, the person is told which run it is."""
    record = await journal.named(name.strip().lower())
    if record.run_id != name:
        click.echo(printable(f"Run {record.run_id}: {one_line(record.task, 60)}"), err=True)
    return record.run_id


def with_journal(command: Command, *, brief: bool = False) -> Callable[..., int | None]:
    @functools.wraps(command)
    def opened(**flags: Any) -> int | None:
        import anyio

        from outlay.cli.config import journal_in
        from outlay.store.journal import Journal

        where = journal_in(flags.pop("journal"))

        async def call() -> int | None:
            async with Journal(where, brief=brief) as journal:
                if "run_id" in flags:
                    flags["run_id"] = await run_named(journal, flags["run_id"])
                return await command(journal, **flags)

        return anyio.run(call)

    return options.journal(opened)


def with_records(command: Command) -> Callable[..., int | None]:
    """For a command that adds nothing to the journal, and so works on a full disk."""
    return with_journal(command, brief=True)
