"""Keeps a command from taking the machine's memory, or filling it with processes.

It counts for itself. The kernel's limits on memory are for each process alone, and break
sanitizers; that on processes doesn't bind root; and cgroups aren't every user's to make.
"""

import contextlib
import os

import anyio

MOST_PROCESSES = 1_024
MOST_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2
MOST_THREADS = 8 * MOST_PROCESSES
"""The kernel's limit, which stops a burst between two counts."""
_EVERY = 0.1


async def until_passed(pid: int) -> str:
    """Return, with which limit it was, once the process's descendants pass one."""
    await anyio.sleep(_EVERY)
    import psutil

    while True:
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(pid).children(recursive=True)
            if len(family) > MOST_PROCESSES:
                return f"it had more than {MOST_PROCESSES:,} processes"
            resident = own = 0
            for member in family:
                with contextlib.suppress(psutil.Error):
                    resident += member.memory_info().rss
            # Slower to find, but it counts once what forked processes share.
            for member in family if resident > MOST_MEMORY else ():
                with contextlib.suppress(psutil.Error):
                    own += member.memory_full_info().pss
            if own > MOST_MEMORY:
                return f"it used more than {MOST_MEMORY >> 20:,} MB of memory"
        await anyio.sleep(_EVERY)
