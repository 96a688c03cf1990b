"""Hears other processes' signals, on a connection and a thread of its own."""

import threading
from collections.abc import Callable
from contextlib import suppress

import psycopg
from psycopg.sql import SQL, Identifier

from outlay.store.postgres.address import Address

_LOOK_SECONDS, _RETRY_SECONDS = 0.5, 0.5


class Listener:
    def __init__(self, address: Address) -> None:
        self._address, self._stopped = address, threading.Event()

    def start(self, channel: str, hear: Callable[[str], None]) -> None:
        threading.Thread(target=self._listen, args=(channel, hear), daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _listen(self, channel: str, hear: Callable[[str], None]) -> None:
        while not self._stopped.is_set():
            with suppress(psycopg.Error), self._address.connect() as line:
                line.execute(SQL("LISTEN {}").format(Identifier(channel)))
                while not self._stopped.is_set():
                    for notice in line.notifies(timeout=_LOOK_SECONDS):
                        hear(notice.payload)
            self._stopped.wait(_RETRY_SECONDS)
