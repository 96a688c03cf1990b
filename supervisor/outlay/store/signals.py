"""Wakes the tasks that wait for a change in the journal. Each also looks by itself now and then,
so a signal that is lost only delays it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

MAIL = "mail"
"""There is a letter, or a run to resume."""


class Signals:
    def __init__(self) -> None:
        self._hearers: defaultdict[str, list[Callable[[], None]]] = defaultdict(list)

    @contextmanager
    def hearing(self, topic: str, hear: Callable[[], None]) -> Iterator[None]:
        self._hearers[topic].append(hear)
        try:
            yield
        finally:
            self._hearers[topic].remove(hear)
            if not self._hearers[topic]:
                del self._hearers[topic]

    def deliver(self, topic: str) -> None:
        for hear in self._hearers.get(topic, ()):
            hear()
