"""Reads a response's bytes into a `Reply`. The SDK's general reader costs several times as much."""

import json
from typing import Any

import msgspec

from outlay.model.failures import Failure
from outlay.model.reply import Reply


class ReplyReader:
    """It goes by what comes, since gateways mislabel what they send."""

    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._line = self._data = b""
        self._whole: bytearray | None = bytearray()
        """All that has come, until it shows itself to be a stream of events."""

    def feed(self, chunk: bytes) -> None:
        self._read_events(chunk)
        if self._whole is not None:
            self._whole += chunk

    def close(self) -> None:
        whole = (self._whole or b"").lstrip()
        if whole.startswith(b"{"):
            self._reply.take(json.loads(whole))
        elif whole.startswith(b"<"):
            problem = "The server sent a web page, not a reply: check ANTHROPIC_BASE_URL."
            self._reply.failure = Failure(problem, "passing")
        elif (self._data + self._line).rstrip().endswith(b"}"):
            self._read_events(b"\n\n")  # The last event may lack its blank line.

    def _read_events(self, chunk: bytes) -> None:
        *lines, self._line = (self._line + chunk).split(b"\n")
        data, take = self._data, self._reply.take
        for line in lines:
            if line[:5] == b"data:":
                data, self._whole = data + line[5:], None
            elif data and line[:1] != b":":  # Some send no blank lines.
                event, data = data.strip(), b""
                if event[:1] == b"{":  # Not a ping, or [DONE].
                    take(_parsed(event))
        self._data = data


def _parsed(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:  # Half of a surrogate pair, which the next delta may complete.
        return json.loads(data.decode())
