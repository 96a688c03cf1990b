"""The tool that every contender gets."""

import hashlib

_LETTERS = bytes(b"etaoin shrdlu cmf"[byte % 17] for byte in range(256))


async def lookup(query: str, size: int) -> str:
    """Look something up."""
    # Different for every query, and too cheap to show in the figures.
    return hashlib.shake_128(query.encode()).digest(size).translate(_LETTERS).decode()
