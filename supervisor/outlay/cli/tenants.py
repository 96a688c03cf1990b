"""The commands that cap tenants."""

from typing import TYPE_CHECKING, Any

import click

from outlay.cli import nats, options
from outlay.cli.journal import with_journal

if TYPE_CHECKING:
    from outlay.money.caps import Tenant
    from outlay.store.journal import Journal


@click.group()
def tenant() -> None:
    """Cap what a group of runs may spend between them."""


@tenant.command("set")
@click.argument("name")
@click.option("--usd", type=options.Dollars(), help="The cap.")
@click.option("--per", type=click.Choice(["day", "month"]), help="In UTC.  [default: month]")
@click.option("--runs-per-minute", type=int, help="The most that it may start.")
@click.option("--runs-at-once", type=int, help="The most that may be running or queued.")
@nats.server
@with_journal
async def set_(journal: "Journal", name: str, **flags: Any) -> None:
    """Create the tenant NAME, or change the limits that are given."""
    cap = {limit: flags[limit] for limit in ("usd", "per")}
    rates = {limit: flags[limit] for limit in ("runs_per_minute", "runs_at_once")}
    if server := nats.nats_in(flags):
        async with nats.shared_tenants(server, journal) as shared:
            await shared.set(name, **cap)
            await journal.tenants.set(name, **rates)
            return _print([await shared.get(name)])
    return _print([await journal.tenants.set(name, **cap, **rates)])


@tenant.command("list")
@nats.server
@options.as_json
@with_journal
async def list_(journal: "Journal", as_json: bool, **flags: Any) -> None:
    """List tenants, with their spend in the current day or month."""
    from outlay.cli.output import print_json

    show = print_json if as_json else _print
    if server := nats.nats_in(flags):
        async with nats.shared_tenants(server, journal) as shared:
            return show(await shared.list())
    return show(await journal.tenants.list())


def _print(tenants: "list[Tenant]") -> None:
    from outlay.cli.output import console, dollars, table

    listing = table(["tenant", "per"], ["cap", "spent", "held", "runs a minute", "at once"])
    for each in tenants:
        cap = "none" if each.usd is None else f"${each.usd:g}"
        counts = (str(count or "") for count in (each.runs_per_minute, each.runs_at_once))
        listing.add_row(
            each.name, each.per, cap, dollars(each.spent_usd), dollars(each.held_usd), *counts
        )
    console().print(listing)


COMMANDS = [tenant]
