"""What a snapshot leaves out, where no sandbox keeps a program from changing it."""

import contextlib
import itertools
import os
from collections.abc import Collection, Iterator

from outlay.snapshots import caches
from outlay_protocol.messages import Shields

MOST_ENTRIES, MOST_BYTES = 20_000, 500 * 2**20
"""Of ignored files, as many as this are snapshotted after all."""


def entries_at(place: str) -> Iterator[os.stat_result]:
    """Its own and all below it, following no link."""
    below = (os.path.join(top, n) for top, _, names in os.walk(place) for n in names)  # noqa: PTH118
    for each in itertools.chain([place], below):
        with contextlib.suppress(OSError):
            yield os.lstat(each)


def fingerprints(shields: Shields, root: str, own: Collection[str]) -> dict[str, int]:
    """By path, but for git's files, Outlay's `own`, and packages that can be installed again."""
    return {
        os.path.relpath(place, root): fingerprint(place)
        for place in map(os.fsdecode, (*shields.hidden, *shields.read_only))
        if place.startswith(f"{root}/")
        and not (place.endswith("/.git") or place in own or caches.is_environment(place))
    }


def fingerprint(place: str) -> int:
    seen = itertools.islice(entries_at(place), 10 * MOST_ENTRIES)
    return hash(frozenset((each.st_ino, each.st_mtime_ns, each.st_size) for each in seen))
