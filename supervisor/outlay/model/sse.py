"""Reads a reply's server-sent events. The SDK's general reader costs several times as much."""

import json
from collections.abc import Callable
from typing import Any

import msgspec


class EventReader:
    def __init__(self, take: Callable[[dict[str, Any]], None]) -> None:
        self._take = take
        self._line = self._data = b""

    def feed(self, chunk: bytes) -> None:
        *lines, self._line = (self._line + chunk).split(b"\n")
        data = self._data
        for line in lines:
            if line[:5] == b"data:":
                data += line[5:]
            elif data and line[:1] != b":":  # Some send no blank lines.
                event, data = data.strip(), b""
                if event[:1] == b"{":  # Not a ping, or [DONE].
                    self._take(_parsed(event))
        self._data = data

    def close(self) -> None:
        """The last event may lack its blank line."""
        if (self._data + self._line).rstrip().endswith(b"}"):
            self.feed(b"\n\n")


def _parsed(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:  # Half of a surrogate pair, which the next delta may complete.
        return json.loads(data.decode())
