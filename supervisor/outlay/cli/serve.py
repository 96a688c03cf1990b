"""The commands of the HTTP service: serve, and the tokens that it asks for."""

import time
from typing import TYPE_CHECKING, Any

import click

from outlay.cli import nats, options, runs
from outlay.cli.journal import with_journal
from outlay_protocol.errors import UsageError

if TYPE_CHECKING:
    from outlay.store.journal import Journal


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65_535), default=8765, show_default=True)
@click.option("--dir", metavar="FOLDER", help="Holds a workspace for each tenant.")
@click.option("--max-usd", type=options.Dollars(), help="The most for one run.  [default: 10]")
@click.option("--max-tokens", type=int, help="Unstated, this and the next three follow --max-usd.")
@click.option("--max-steps", type=int)
@click.option("--max-tool-calls", type=int)
@click.option("--max-deadline", type=options.Duration())
@click.option("--max-workers", type=int, help="Processes, between all runs.  [default: 32]")
@click.option("--max-runs", type=int, help="How many run at once.  [default: --max-workers]")
@click.option("--max-queued", type=click.IntRange(0), help="How many more wait.  [default: 1000]")
@click.option("--drain", type=options.Duration(), help="Time to finish at exit.  [default: 30s]")
@click.option("--unconfined", is_flag=True, help="Let tenants run commands with no sandbox.")
@click.option("--config", metavar="FILE", help="Defaults for the flags below, as TOML.")
@options.models
@options.work
@options.journal
@options.notify
@nats.supervising
def serve(**flags: Any) -> None:
    """Serve the HTTP API and the web page."""
    from outlay.cli.config import with_defaults

    try:
        from outlay.cli import serving
    except ModuleNotFoundError as error:
        raise UsageError(
            f"{error.name} is missing: install Outlay with its `serve` extra."
        ) from error
    # The file's `dir` is a project, and must not become the home of every tenant.
    serving.serve(with_defaults(flags, runs.run) | {"dir": flags["dir"]})


@click.group()
def token() -> None:
    """Let tenants use the HTTP service."""


@token.command()
@click.argument("tenant", default="default")
@with_journal
async def create(journal: "Journal", tenant: str) -> None:
    """Print a new token for TENANT. It can't be shown again."""
    click.echo(await journal.tokens.create(tenant))


@token.command("list")
@click.option("--tenant", metavar="NAME", help="Only this tenant's.")
@options.as_json
@with_journal
async def list_(journal: "Journal", tenant: str | None, as_json: bool) -> None:
    """List tokens by their ids, newest first."""
    from outlay.cli import output

    records = await journal.tokens.list(tenant)
    if as_json:
        return output.print_json(records)
    listing = output.table(["id", "tenant", "created", "status"])
    for record in records:
        created = time.strftime("%Y-%m-%d %H:%M", time.localtime(record.created))
        listing.add_row(record.id, record.tenant, created, "revoked" if record.revoked else "valid")
    return output.console().print(listing if records else "No tokens yet.")


@token.command()
@click.argument("token_or_id", metavar="ID")
@with_journal
async def revoke(journal: "Journal", token_or_id: str) -> None:
    """Refuse a token from now on. Give its ID, or the token itself."""
    await journal.tokens.revoke(token_or_id.strip())
    click.echo("Revoked.", err=True)


COMMANDS = [serve, token]
