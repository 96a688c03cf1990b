"""Opens what is in a workspace without following links, in case a command puts one in the way."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


@contextlib.contextmanager
def folder_at(root: Path, name: str, *, create: bool = False) -> Iterator[int]:
    """The descriptor of the folder `name`, which is "" for the root."""
    with contextlib.ExitStack() as opened:
        opened.callback(os.close, folder := os.open(root, FOLDER))
        for step in filter(None, name.split("/")):
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(step, dir_fd=folder)
            opened.callback(os.close, folder := os.open(step, FOLDER, dir_fd=folder))
        yield folder
