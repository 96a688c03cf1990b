"""Reads the files that a person or a tool wants a model to see."""

from collections.abc import Iterable

from outlay_protocol.attachments import Attachment
from outlay_workers.contract import Attachable


def read_all(sources: Iterable[Attachable]) -> list[Attachment]:
    """It may block. Raises `UsageError`."""
    raise NotImplementedError
