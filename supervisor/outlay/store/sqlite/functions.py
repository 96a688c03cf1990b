"""What the journal's queries need that SQLite lacks."""

import sqlite3

import msgspec


class _Spent(msgspec.Struct):
    unconfirmed_usd: float = 0.0


class _Result(msgspec.Struct):
    spent: _Spent


def add_to(connection: sqlite3.Connection) -> None:
    connection.create_function("has_words", 3, _has_words, deterministic=True)
    connection.create_function("unconfirmed_in", 1, _unconfirmed_in, deterministic=True)


def _has_words(run_id: str, task: str, words: str) -> bool:
    """SQLite's own LIKE knows the case of ASCII letters only."""
    task = task.casefold()
    return all(word in task or run_id.startswith(word) for word in words.casefold().split())


def _unconfirmed_in(result: bytes | None) -> float | None:
    """None if there is no result, or it is damaged."""
    try:
        return msgspec.json.decode(result or b"", type=_Result).spent.unconfirmed_usd
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
