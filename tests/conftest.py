import gc
import itertools
import math
import os
import sys
import sysconfig
import uuid
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import pytest
import trio.testing

from outlay import Journal
from outlay.pool import pool
from outlay.store.sqlite import pruning
from outlay_workers import loading
from support.cluster_rig import Server
from support.command import Command
from support.forking import nursery
from support.programs import require
from support.project import Project

gc.set_threshold(200_000)
_SLOW_FIXTURES = {"outlay", "server", "browser", "project"}
# Hundreds of tests would each start a spare process and write a journal's spare room, for nothing.
_SPARES = pool._SPARE_DELAY, pruning._SPARE_BYTES
pool._SPARE_DELAY, pruning._SPARE_BYTES = 3_600, 1


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    _start_with_the_slow(items)
    gc.freeze()  # What has been imported stays, so the collector needn't scan it again.
    gc.set_threshold(20_000)  # The rest is mostly garbage, cheapest to free while it is fresh.
    # A tool that a test defines is in no module, and would be looked for in thousands of these.
    installed = Path(sysconfig.get_path("purelib")).iterdir()
    loading._WITHOUT_TOOLS |= {each.name for each in installed if "outlay" not in each.name}


def _group_of(item):
    """A group runs in one process, so its server is set up once."""
    on_postgres = "postgres" in item.fixturenames or "postgres" in item.name.partition("[")[2]
    return "postgres" if on_postgres else item.nodeid.partition("::")[0]


def _start_with_the_slow(items):
    """So that all workers end together. Folders take turns, or all might wait out a NATS lease."""
    slow_files = dict.fromkeys(item.path for item in items if item.get_closest_marker("slow"))
    turns = defaultdict(itertools.count)
    turn_of = {file: next(turns[file.parent]) for file in slow_files}
    items.sort(key=lambda item: (_group_of(item) != "postgres", turn_of.get(item.path, math.inf)))


def pytest_collection_finish(session):
    if any(item.get_closest_marker("slow") for item in session.items):
        nursery()


@pytest.fixture
def anyio_backend(request):
    if request.node.get_closest_marker("virtual_time"):
        return "trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}
    return "asyncio"


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path_factory):
    """No test may reach a real model, collector or journal."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OTEL_", "OUTLAY_")):
            monkeypatch.delenv(name)
    home = tmp_path_factory.getbasetemp() / "homes" / uuid.uuid4().hex
    # Trusting no authority also saves loading them all for each client.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path_factory.getbasetemp()))
    monkeypatch.setenv("OUTLAY_HOME", str(home / "outlay"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(home / "anthropic"))


@pytest.fixture
def spares(monkeypatch):
    """The spare process and the spare room, as users have them."""
    monkeypatch.setattr(pool, "_SPARE_DELAY", _SPARES[0])
    monkeypatch.setattr(pruning, "_SPARE_BYTES", _SPARES[1])


@pytest.fixture
def outlay(tmp_path, monkeypatch, capfd):
    """The command, in an empty workspace."""
    workspace = tmp_path / "workspace"
    workspace.mkdir()
    monkeypatch.chdir(workspace)
    monkeypatch.setattr(sys, "path", list(sys.path))
    # The command quietens the library's logs, which other tests read.
    for module in ("driver", "execution"):
        monkeypatch.setattr(f"outlay.cli.{module}.quiet_logs", lambda: None)
    with ExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        yield Command(workspace, monkeypatch, capfd, stack)


@pytest.fixture
def project(tmp_path):
    """A workspace, on a machine with a sandbox."""
    if sys.platform != "linux":
        pytest.skip("bubblewrap is for Linux")
    require("bwrap")
    return Project(tmp_path / "work space")


@pytest.fixture
def server(tmp_path_factory):
    """A NATS server."""
    with Server(tmp_path_factory.mktemp("nats"), "max_payload: 65536") as running:
        yield running


@pytest.fixture
async def journal():
    """In memory, for several supervisors in turn. One on disk can't be used in virtual time."""
    async with Journal(":memory:") as opened:
        yield opened
