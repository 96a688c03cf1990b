"""The load scripts' server, forked so that it starts at once."""

from benchmarks import load

from support.command import wait_until
from support.forking import Forked


class WarmServer(load.Server):
    def start(self):
        self.process = Forked(*self.arguments, env=self.environment)
        wait_until(lambda: self.process.out)
        self.port = int(self.process.out.splitlines()[0].rpartition(":")[2])

    def kill(self):
        self.process.__exit__()
