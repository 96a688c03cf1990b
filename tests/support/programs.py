"""Helpers that many tests share."""

import os
import shutil

import pytest

EXAMPLES = int(os.environ.get("MONEY_EXAMPLES", 40))
"""For each property of the ledger."""


def require(program):
    """The program's path. A user's machine may lack it, but CI may not."""
    path = shutil.which(program)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path
