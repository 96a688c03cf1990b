"""The command that writes the view of a run as one HTML file."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from outlay.cli.journal import with_records
from outlay.cli.records import run_argument
from outlay_protocol.errors import UsageError
from outlay_protocol.text import printable

if TYPE_CHECKING:
    from outlay.store.journal import Journal


@click.command()
@run_argument
@click.option(
    "-o",
    "--output",
    metavar="PATH",
    default=".",
    help="A file, a folder, or - for stdout.  [default: ./outlay-RUN.html]",
)
@with_records
async def report(journal: "Journal", run_id: str, output: str) -> None:
    """Write RUN's plan, timeline, spend and turns as one HTML file."""
    from outlay.web.report import OPENING, report

    await journal.state(run_id)  # Which finds any damage.
    html = (await report(journal, run_id)).encode()
    if output == "-":
        return click.echo(html, nl=False)
    try:
        path = Path(output).expanduser()
        if output.endswith("/") or path.is_dir():
            path /= f"outlay-{run_id}.html"
        if path.exists() and not _replaceable(path, OPENING.encode()):
            raise UsageError(f"{path} exists and is not a report: remove it, or name another file.")
        path.write_bytes(html)
    except OSError as error:
        raise UsageError(f"Can't write {error.filename or output}: {error.strerror}.") from error
    return click.echo(printable(str(path)))


def _replaceable(path: Path, opening: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(opening)) in (opening, b"")


COMMANDS = [report]
