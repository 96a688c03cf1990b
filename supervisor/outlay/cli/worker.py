"""The command that lends this machine to supervisors elsewhere."""

import logging
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from outlay.cli import nats, options

if TYPE_CHECKING:
    from outlay.cluster.host import Host


@click.command()
@nats.server
@click.option("--tools", metavar="FILE_OR_MODULE", multiple=True, help="Run its tools too.")
@click.option("--dir", metavar="FOLDER", default=".", help="Work only inside it.  [default: .]")
@click.option("--workers", type=int, default=8, show_default=True, help="How many work at once.")
@click.option(
    "--drain", type=options.Duration(), default=30, help="Time to finish.  [default: 30s]"
)
@click.option("--unconfined", is_flag=True, help="Let tenants run commands with no sandbox.")
def worker(**flags: Any) -> None:
    """Run tools for the supervisors that use the same NATS server. It needs no API key."""
    import anyio

    from outlay.cli import launch
    from outlay.cluster import require_nats

    if not (server := nats.nats_in(flags)):
        raise click.UsageError("Give --nats URL, or set OUTLAY_NATS.")
    require_nats()
    from outlay.cluster.host import Host

    tools, folder = launch.tools_in(flags), Path(flags["dir"])
    host = Host(server, tools, folder, flags["workers"], unconfined=flags["unconfined"])
    logging.basicConfig(format="%(asctime)s %(message)s")
    for name in ("outlay.host", "outlay.nats"):
        logging.getLogger(name).setLevel(logging.INFO)
    anyio.run(_until_signalled, host, flags["drain"])


async def _until_signalled(host: "Host", drain: float) -> None:
    import anyio

    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:

        async def give_up_on_another() -> None:
            await anext(signals)
            group.cancel_scope.cancel()

        async with host:
            await anext(signals)
            click.echo("Letting calls finish. Another Ctrl-C kills them.", err=True)
            async with anyio.create_task_group() as group:
                group.start_soon(give_up_on_another)
                with anyio.move_on_after(drain):
                    await host.drain()
                group.cancel_scope.cancel()


COMMANDS = [worker]
