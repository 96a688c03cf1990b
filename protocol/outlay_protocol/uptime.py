"""A clock for leases."""

import time

_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def uptime() -> float:
    """Seconds that are the same in every process of one machine, and pass while it is asleep."""
    return time.clock_gettime(_CLOCK)
