"""The command that prints the bill."""

import math
from typing import TYPE_CHECKING

import click

from outlay.cli import options
from outlay.cli.journal import with_records
from outlay.money import bill, bill_text

if TYPE_CHECKING:
    from outlay.store.journal import Journal


@click.command()
@click.option(
    "--by",
    type=click.Choice(bill.GROUPINGS),
    multiple=True,
    help="Give each a row of its own. Repeatable.  [default: tenant, model and day]",
)
@click.option("--since", metavar="DATE", help="From this UTC day on, such as 2027-01-31.")
@click.option("--tenant", metavar="NAME", help="Only this tenant's.")
@options.as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@with_records
async def usage(
    journal: "Journal",
    by: tuple[bill.Grouping, ...],
    since: str | None,
    tenant: str | None,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show what has been spent, pruned runs included."""
    from outlay.cli import output

    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    groupings = bill.groupings(by)
    rows = await journal.usage(by=groupings, since=since, tenant=tenant)
    if as_json:
        output.print_json(rows)
    elif as_csv:
        output.print_text(bill_text.as_csv(rows, groupings).removesuffix("\r\n"))
    elif rows:
        _print_table(rows, groupings)
    else:
        click.echo(f"Nothing has been spent since {since}." if since else "Nothing has been spent.")


def _print_table(rows: list[bill.UsageRow], by: list[bill.Grouping]) -> None:
    from outlay.cli.output import console, dollars, table

    labels = bill.labels(by)
    listing = table(labels, ["confirmed", "unconfirmed", "total"])
    for row in rows:
        amounts = (dollars(getattr(row, amount)) for amount in bill.AMOUNTS)
        listing.add_row(*bill_text.cells(row, by), *amounts)
    if len(rows) > 1:
        sums = (math.fsum(getattr(row, amount) for row in rows) for amount in bill.AMOUNTS)
        listing.add_section()
        listing.add_row("total", *[""] * (len(labels) - 1), *map(dollars, sums), style="bold")
    console().print(listing)


COMMANDS = [usage]
