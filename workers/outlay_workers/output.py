"""What a program prints, of which only the start and the end are kept."""


class Output:
    def __init__(self, head: int, tail: int) -> None:
        """In bytes."""
        self._head, self._tail = head, tail
        self._kept = bytearray()
        self.dropped = 0

    def add(self, chunk: bytes) -> None:
        self._kept += chunk
        if (excess := len(self._kept) - self._head - self._tail) > 0:
            del self._kept[self._head : self._head + excess]
            self.dropped += excess

    def text(self) -> str:
        gap = f"\n[{self.dropped:,} bytes left out]\n".encode() if self.dropped else b""
        return (self._kept[: self._head] + gap + self._kept[self._head :]).decode(errors="replace")
