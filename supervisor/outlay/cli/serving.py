"""Carries out `outlay serve`."""

import logging
from pathlib import Path
from typing import Any

import anyio
import click
import msgspec

from outlay.cli import launch
from outlay.cli.launch import Flags
from outlay.cli.nats import nats_in
from outlay.guards.permissions import SHELL, Rule
from outlay.runtime.supervisor import Supervisor
from outlay.service import server
from outlay.service.limits import DEFAULT_MAXIMUM
from outlay.service.workspaces import Workspaces
from outlay.spec.settings import DEFAULT_TENANT
from outlay_protocol.budget import Budget
from outlay_protocol.errors import UsageError
from outlay_protocol.text import printable
from outlay_workers.files.credentials import outlay_home
from outlay_workers.sandbox.bubblewrap import find_bubblewrap

_NAME = "serve"
_CAPACITY = ("max_workers", "max_runs", "max_queued", "drain")
_PRIVATE_FILES = ("config", "mcp", "instructions", "nats_creds", "nats_key")
_NO_SANDBOX = "There is no sandbox (bubblewrap) here"


def serve(flags: Flags) -> None:
    workspaces = Path(flags["dir"] or outlay_home() / "workspaces").expanduser().resolve()
    maximum, setup = _maximum(flags), _setup(flags)
    if not find_bubblewrap(workspaces) and not flags["unconfined"]:
        setup = _without_commands(setup)
    supervisor = Supervisor(name=_NAME, nats=nats_in(flags), notify=flags["notify"], **setup)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")

    async def announce() -> None:
        url, tokens = server.url_of(listener), supervisor.journal.tokens
        lines = [f"Serving on {url}", f"Workspaces: {printable(str(workspaces))}"]
        if token := await tokens.create_first(DEFAULT_TENANT):
            lines += [f"Token of the tenant {DEFAULT_TENANT}, shown only now: {token}"]
            lines += [f"Open {url}/#token={token}"]
        click.echo("\n".join(lines))

    def say_goodbye() -> None:
        click.echo("Letting runs finish. Another Ctrl-C parks them for the next start.", err=True)

    async def run() -> None:
        # Before the supervisor opens, since the runs that it resumes start at once.
        named = [Path(flags[name]) for name in _PRIVATE_FILES if flags.get(name)]
        Workspaces(workspaces, named).prepare(None)
        await server.serve(
            supervisor,
            listener,
            workspaces=workspaces,
            max_budget=maximum,
            on_ready=announce,
            on_stop=say_goodbye,
        )

    # First, so that a second server on the same port stops before it resumes any run.
    with server.listen(flags["host"], flags["port"]) as listener:
        anyio.run(run)


def _maximum(flags: Flags) -> Budget:
    stated = launch.limits_in({part: flags[f"max_{part}"] for part in Budget.__struct_fields__})
    try:
        return Budget(**msgspec.structs.asdict(DEFAULT_MAXIMUM) | stated)
    except UsageError as error:
        raise UsageError(f"The maximum {error}") from error


def _setup(flags: Flags) -> dict[str, Any]:
    capacity = {name: flags[name] for name in _CAPACITY if flags[name] is not None}
    options = launch.options_in(flags | {"dir": None, "review_plan": None})
    given = {name: flags[name] for name in ("mcp", "journal")}
    return {"tools": launch.tools_in(flags), **given, **capacity, **options}


def _without_commands(setup: dict[str, Any]) -> dict[str, Any]:
    """A tenant approves its own calls, so an unconfined shell would hand it the machine."""
    if setup.get("checks"):
        raise UsageError(
            f"{_NO_SANDBOX}, and --check would run what tenants write: install it,"
            " or give --unconfined if you trust them all."
        )
    click.echo(f"{_NO_SANDBOX}, so the shell tool is off. --unconfined turns it on.", err=True)
    rules = {
        kind: [rule for rule in setup.get(kind, ()) if Rule.parse(rule).tool != SHELL]
        for kind in ("allow", "deny")
    }
    return setup | rules | {"tools": [tool for tool in setup["tools"] if tool.name != SHELL]}
