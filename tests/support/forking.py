"""Starts Python in a real process of its own, forked from one that has imported the SDK already.

That import takes two seconds. Use `subprocess` to test what a process loads, or how it exits.
"""

import gc
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "anthropic",
        "genai_prices.data",
        "outlay.cli.driver",
        "outlay.cli.serving",
        "outlay.model.gateway",
        "outlay.testing",
        "pytest",
    ]
)


class Forked:
    """As `python ARGUMENTS`. Leaving its `with` block kills it."""

    def __init__(self, *arguments, cwd=None, env=None, terminal=None):
        """`terminal` is the path of one for it to use. Otherwise its output is kept."""
        self._folder = tempfile.TemporaryDirectory()
        self._output = [Path(self._folder.name, name) for name in ("out", "err")]
        for path in self._output:
            path.touch()
        streams = [terminal] * 3 if terminal else [os.devnull, *self._output]
        setting = Path(cwd or Path.cwd()), dict(os.environ if env is None else env), streams
        self._process = _CONTEXT.Process(target=_become, args=([*map(str, arguments)], *setting))
        self._process.start()
        self.pid = self._process.pid

    @classmethod
    def run(cls, *arguments, **options):
        process = cls(*arguments, **options)
        with process:
            process.wait()
        return process

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()
        self._output = [path.read_text() for path in self._output]
        self._folder.cleanup()

    @property
    def out(self):
        return self._read(0)

    @property
    def err(self):
        return self._read(1)

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, seconds=120):
        self._process.join(seconds)
        assert self.returncode is not None, f"it is still running: {self.err}"
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _read(self, index):
        kept = self._output[index]
        return kept if isinstance(kept, str) else kept.read_text()


def _become(arguments, folder, environment, streams):
    gc.freeze()
    os.setsid()  # So that a terminal, once opened, is its own.
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, (name, path) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
        os.dup2(os.open(path, os.O_RDWR | os.O_APPEND), number)
        stream = open(number, "w" if number else "r", buffering=1, closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(str(Path(arguments[0]).resolve()), run_name="__main__")
