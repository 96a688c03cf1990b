"""Messages as bytes: a 4-byte length, a version byte, then msgpack."""

import struct
from typing import Any, Generic, TypeVar

import msgspec

from outlay_protocol.errors import ProtocolError
from outlay_protocol.messages import VERSION, Message

LARGEST_FRAME = 32 * 2**20
_HEADER = struct.Struct("!IB")

Incoming = TypeVar("Incoming")


def frame(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    _check_size(len(body))
    return _HEADER.pack(len(body), VERSION) + body


class FrameReader(Generic[Incoming]):
    """Turns bytes, however they were split, back into messages."""

    def __init__(self, kinds: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[Incoming] = msgspec.msgpack.Decoder(kinds)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_message(self) -> Incoming | None:
        """The next whole message, or None if more bytes are needed."""
        if len(self._buffer) < _HEADER.size:
            return None
        size, version = _HEADER.unpack_from(self._buffer)
        if version != VERSION:
            raise ProtocolError(f"a frame of protocol version {version}, not {VERSION}")
        _check_size(size)
        end = _HEADER.size + size
        if len(self._buffer) < end:
            return None
        body = self._buffer[_HEADER.size : end]
        del self._buffer[:end]
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"a malformed frame: {error}") from error


def _check_size(size: int) -> None:
    if size > LARGEST_FRAME:
        raise ProtocolError(f"a frame of {size:,} bytes, past the limit of {LARGEST_FRAME:,}")
