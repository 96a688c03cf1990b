"""What queries need that not every SQLite has."""

import sqlite3
import time


def add_to(connection: sqlite3.Connection) -> None:
    connection.create_function("unix_time", 0, _unix_time)
    connection.create_function("has_words", 3, _has_words, deterministic=True)


def _unix_time() -> float:
    return time.time()


def _has_words(run_id: str, task: str, words: str) -> bool:
    """SQLite's own LIKE knows the case of ASCII letters only."""
    task = task.casefold()
    return all(word in task or run_id.startswith(word) for word in words.casefold().split())
