"""Starts Python in a real process of its own, forked from one that has imported the SDK already.

That import takes a second or two. Use `subprocess` to test what a process loads, or how it exits.
"""

import contextlib
import functools
import gc
import logging
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from pathlib import Path

_FORKING = multiprocessing.get_context("fork")


@functools.cache
def nursery():
    """A line to the process that forks the others. Call this before any thread or event loop."""
    import genai_prices.data  # noqa: F401

    import outlay.cli.driver
    import outlay.model.gateway
    import outlay.model.sdk.sender  # noqa: F401

    near, far = _FORKING.Pipe()
    if not os.fork():
        try:
            near.close()
            # Or whoever reads this process's output would wait for the nursery to end too.
            nothing = os.open(os.devnull, os.O_RDWR)
            for descriptor in {*map(int, os.listdir("/dev/fd"))} - {far.fileno(), nothing}:  # noqa: PTH208
                os.dup2(nothing, descriptor, inheritable=descriptor < 3)
            _serve(far)
        finally:
            os._exit(0)
    far.close()
    return near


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
        self._status, self._code = Path(self._folder.name, "status"), None
        nursery().send((self._status, [*map(str, arguments)], *setting))
        self.pid = nursery().recv()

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
        if self._code is None and self._status.exists():
            self._code = int(self._status.read_text())
        return self._code

    def poll(self):
        return self.returncode

    def wait(self, seconds=120):
        give_up = time.monotonic() + seconds
        while self.returncode is None:
            assert time.monotonic() < give_up, f"it is still running: {self.err}"
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _read(self, index):
        kept = self._output[index]
        return kept if isinstance(kept, str) else kept.read_text()


def _serve(line):
    logging.root.handlers.clear()  # They are pytest's.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        status, *order = line.recv()
        if not os.fork():  # It waits for the process, and writes down how that ended.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            (process := _FORKING.Process(target=_become, args=order)).start()
            line.send(process.pid)
            process.join()
            status.with_suffix(".new").write_text(str(process.exitcode))
            status.with_suffix(".new").rename(status)
            return


def _become(arguments, folder, environment, streams):
    os.setsid()  # So that a terminal, once opened, is its own.
    signal.signal(signal.SIGINT, signal.default_int_handler)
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
