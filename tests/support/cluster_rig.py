"""A real nats-server, and hosts in this process or in their own."""

import json
import shutil
import subprocess
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager

import anyio
import psutil

from outlay import Nats, Supervisor
from outlay.cluster.host import Host
from support import cluster_tools
from support.cluster_tools import TOOLS
from support.forking import Forked
from support.programs import require

SHORT_LEASE = 3


class Server:
    def __init__(self, folder, config=""):
        self._program = shutil.which("nats-server", path="/usr/sbin") or require("nats-server")
        self.folder, self.port, self.config = folder, -1, config
        self.store = folder / "store"

    def start(self):
        (self.folder / "nats.conf").write_text(self.config)
        flags = ["-a", "127.0.0.1", "-p", self.port, "-js", "-sd", self.store, "-c", "nats.conf"]
        flags += ["--ports_file_dir", self.folder]
        with (self.folder / "nats.log").open("a") as log:
            command = [self._program, *map(str, flags)]
            self.process = subprocess.Popen(command, cwd=self.folder, stderr=log)
        give_up = time.monotonic() + 60
        while not (ports := self._ports()):
            assert self.process.poll() is None, (self.folder / "nats.log").read_text()
            assert time.monotonic() < give_up
            time.sleep(0.02)
        self.port = int(json.loads(ports)["nats"][0].rpartition(":")[2])
        self.url = f"nats://127.0.0.1:{self.port}"

    def _ports(self):
        return "".join(f.read_text() for f in self.folder.glob(f"*_{self.process.pid}.ports"))

    def stop(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()


def settings(nats):
    return Nats(nats) if isinstance(nats, str) else nats


def hosting(nats, folder, tools=TOOLS, workers=4):
    return Host(settings(nats), tools, folder, workers)


@asynccontextmanager
async def supervising(model, nats, folder, tools=TOOLS, **options):
    options = {"journal": ":memory:", "plan": False, "verify": False, "drain": 0} | options
    async with Supervisor(
        client=model.client(), tools=tools, nats=nats, dir=folder, **options
    ) as supervisor:
        yield supervisor
    assert not model.refused


class HostProcess(Forked):
    def __init__(self, folder, *flags, **options):
        command = ["worker", "--dir", folder, "--tools", cluster_tools.__file__, *flags]
        super().__init__("-m", "outlay", *command, **options)

    def is_ready(self):
        assert self.poll() is None, self.err
        return "takes work" in self.out + self.err

    def runs(self, pid):
        return pid in [child.pid for child in psutil.Process(self.pid).children(recursive=True)]


@contextmanager
def host_processes(count, server, folder, *flags):
    with ExitStack() as stack:
        start = [folder, "--nats", server.url, *flags]
        yield [stack.enter_context(HostProcess(*start)) for _ in range(count)]


async def until(holds, seconds=90):
    with anyio.fail_after(seconds):
        while not (value := holds()):
            await anyio.sleep(0.02)
    return value


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


def begun(folder):
    """The process of each call that has begun."""
    return {line.split()[0]: int(line.split()[1]) for line in lines(folder / "begun.txt")}


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def events_of(supervisor, run_id, kind):
    return [event async for event in supervisor.journal.events(run_id) if isinstance(event, kind)]
