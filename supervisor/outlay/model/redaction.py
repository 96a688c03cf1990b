"""Keeps the model's and the journal's credentials out of all that is stored, shown or traced."""

import copy
import os
import re
from collections.abc import Iterable
from typing import Any, TypeVar
from urllib.parse import unquote

import msgspec

from outlay_protocol.errors import UsageError

T = TypeVar("T")

MASK = "[key]"
_VARIABLES = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "AWS_BEARER_TOKEN_BEDROCK")
_SHORTEST_KEY = 12
"""A shorter placeholder, as local servers take, is no secret and may be an ordinary word."""
_SHORTEST_PIECE, _FEWEST_SYMBOLS = 20, 8
_PASSWORD = re.compile(r"(?:://[^/:@]*:(?=[^/]*@)|password *= *'?)([^@&'\s]+)")
_ANTHROPIC_KEY = re.compile(r"sk-ant-[\w-]{32,}", re.ASCII)


class Redactor:
    """It starts with the keys in the environment."""

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._spellings: list[str] = []
        self._passwords: set[str] = set()
        self._signs: set[str] = set()
        """Each spelling has one of these in it."""
        self.learn(os.environ.get(name, "").strip() for name in _VARIABLES)
        self.learn([os.environ.get("OUTLAY_WEBHOOK_SECRET", "").strip()])
        self.learn([os.environ.get("OUTLAY_WEBHOOK_URL", "").strip()], in_pieces=False)
        # Even if this process doesn't use that journal.
        journal = os.environ.get("OUTLAY_JOURNAL", "").strip()
        passwords = [unquote(word) for word in _PASSWORD.findall(journal)]
        if journal.startswith("postgres") and not passwords:
            passwords = [*filter(None, [os.environ.get("PGPASSWORD")])]
        self.learn_login(journal, passwords)

    def learn(self, keys: Iterable[object], *, in_pieces: bool = True) -> None:
        """Not `in_pieces` for a URL, whose start is that of many a harmless one."""
        for key in keys:
            if isinstance(key, str) and len(key) >= _SHORTEST_KEY and key.isprintable():
                # A tool's result is JSON, and is stored inside more JSON.
                whole = {key, _quoted(key), _quoted(_quoted(key))}
                pieces = _pieces(key) if in_pieces else []
                self._keys.add(key)
                self._signs |= {*whole, *pieces[:2]}
                self._spellings = sorted({*self._spellings, *whole, *pieces}, key=len, reverse=True)

    def learn_login(self, url: str, passwords: list[str]) -> None:
        """A short password may be an ordinary word, so it is masked only as part of its URL."""
        if passwords:
            self._passwords.update(passwords)
            login = re.findall(r"://[^/@]*:[^/@]+@", url)
            self.learn([*login, *passwords] if login else [url, *passwords], in_pieces=False)

    def gives_away(self, variable: str) -> bool:
        """Whether this value of an environment variable has a secret in it."""
        # Not as a folder's name, or a password such as "postgres" would take PATH away.
        words = (rf"(?<![\w/.-]){re.escape(word)}(?![\w/.-])" for word in self._passwords)
        spellings = f"{variable} {unquote(variable)}"
        return self.text(variable) != variable or any(re.search(w, spellings) for w in words)

    def aware_of(self, value: object) -> "Redactor":
        """One that also knows any keys in `value` by their shape, for a process that has none."""
        aware = copy.deepcopy(self)
        aware.learn(_ANTHROPIC_KEY.findall(_encode(value).decode()))
        return aware

    def finds_key_in(self, content: bytes) -> bool:
        return any(key.encode() in content for key in self._keys)

    def text(self, text: str) -> str:
        if any(sign in text for sign in self._signs):
            for spelling in self._spellings:
                text = text.replace(spelling, MASK)
        return text

    def scrubbed(self, value: T) -> tuple[T, bytes]:
        """`value` with every key masked, however deep it lies, and the same as JSON."""
        encoded = _encode(value)
        if not any(sign.encode() in encoded for sign in self._signs):
            return value, encoded
        encoded = _encode(self._masked(msgspec.json.decode(encoded)))
        return msgspec.json.decode(encoded, type=type(value)), encoded

    def _masked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(name): self._masked(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self._masked(each) for each in value]
        return self.text(value) if isinstance(value, str) else value


def _encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError as error:
        raise UsageError("That is not valid UTF-8.") from error


def _pieces(key: str) -> list[str]:
    """Its starts and ends, shortest first. A tool has no key to mask, and may cut one in two."""
    shortest = max(_SHORTEST_PIECE, len(key) // 3)
    if min(len(set(key[:shortest])), len(set(key[-shortest:]))) < _FEWEST_SYMBOLS:
        return []  # A made-up key, whose run of zeros may be anywhere.
    return [piece for size in range(shortest, len(key)) for piece in (key[:size], key[-size:])]


def _quoted(text: str) -> str:
    return _encode(text).decode()[1:-1]
