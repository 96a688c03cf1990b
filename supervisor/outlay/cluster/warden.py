"""Kills the workers whose leases lapse, even while their host is stopped or stuck.

Workers are in sessions of their own, and so run on when their host doesn't. This small process
reads lines of `PID UNTIL`, where the pid is a keeper's, and `inf` means that it has no lease.
It runs as a script, without site-packages.
"""

import contextlib
import math
import os
import select
import signal
import sys
import time

# One that counts the time for which the machine is asleep.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
_CHECK_SECONDS = 0.1


def now() -> float:
    """The same in every process of one machine."""
    return time.clock_gettime(_CLOCK)


def _watch(orders: int) -> None:
    leases: dict[int, float] = {}
    unread = b""
    while True:
        if select.select([orders], [], [], _CHECK_SECONDS if leases else None)[0]:
            if not (more := os.read(orders, 2**16)):
                return  # The host is gone, which each keeper sees for itself.
            *lines, unread = (unread + more).split(b"\n")
            leases |= {int(pid): float(until) for pid, until in map(bytes.split, lines)}
        for pid, until in list(leases.items()):
            if until == math.inf:
                del leases[pid]
            elif until <= now():
                del leases[pid]
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)


if __name__ == "__main__":
    _watch(sys.stdin.fileno())
