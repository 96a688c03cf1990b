"""The flags that say how to reach NATS."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import click

from outlay.cli.options import Duration, together
from outlay_protocol.errors import UsageError

if TYPE_CHECKING:
    from outlay.cluster.address import Nats
    from outlay.cluster.shared_tenants import SharedTenants
    from outlay.store.journal import Journal

server = together(
    click.option("--nats", metavar="URL", envvar="OUTLAY_NATS", help="Use this NATS server."),
    click.option("--nats-creds", metavar="FILE", help="A .creds file, or an NKey seed."),
    click.option("--nats-ca", metavar="FILE", help="Use TLS, and trust this authority."),
    click.option("--nats-cert", metavar="FILE", help="A client certificate."),
    click.option("--nats-key", metavar="FILE", help="Its key."),
)

supervising = together(
    server,
    click.option("--nats-lease", type=Duration(), help="A host's longest silence.  [default: 15s]"),
    click.option("--nats-patience", type=Duration(), help="Wait for a host.  [default: 1m]"),
)


def nats_in(flags: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> "Nats | None":
    from outlay.cluster.address import Nats

    stated = {name: flags.get(f"nats_{name}") for name in Nats.__struct_fields__}
    stated["url"] = flags.get("nats")
    given = {**(saved or {}), **{name: v for name, v in stated.items() if v is not None}}
    if given and "url" not in given:
        raise UsageError(f"--nats-{min(given)} needs --nats URL.")
    return Nats(**given) if given else None


@asynccontextmanager
async def shared_tenants(server: "Nats", journal: "Journal") -> AsyncIterator["SharedTenants"]:
    from outlay.cluster import require_nats

    require_nats()
    from outlay.cluster.joining import join

    async with join(server, (), 1, journal) as (_, tenants):
        yield tenants
