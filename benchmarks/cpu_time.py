"""The CPU time of a tree of processes."""

import contextlib
import os
import sys
import time
from collections.abc import Callable

import psutil


def stopwatch(root: psutil.Process) -> Callable[[], float]:
    """Gives the seconds that a tree, of which this process is part, uses from now on.

    Finding the others takes a while, so this process's clock is read last, and then first.
    """
    before = others_seconds(root) + time.process_time()
    return lambda: time.process_time() + others_seconds(root) - before


def others_seconds(root: psutil.Process) -> float:
    """Of `root` and its descendants, with those that have ended, but not of this process."""
    seconds = 0.0
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            times = process.cpu_times()
            seconds += times.children_user + times.children_system
            if process.pid != os.getpid():
                seconds += _exact(process) if sys.platform == "linux" else times.user + times.system
    return seconds


def _exact(process: psutil.Process) -> float:
    # The clock that `clock_getcpuclockid` names. psutil's 10 ms ticks are worth five turns each.
    return time.clock_gettime(~process.pid << 3 | 2)
