"""Helpers that many tests share."""

import os
import shutil
import subprocess

import pytest

EXAMPLES = int(os.environ.get("MONEY_EXAMPLES", 40))
"""For each property of the ledger."""


def require(program):
    """The program's path. A user's machine may lack it, but CI may not."""
    path = shutil.which(program)
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path


def certify(name, folder):
    """A certificate for 127.0.0.1 that signs itself, and its key."""
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    make += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    make += f" -keyout {name}.key -out {name}.pem"
    subprocess.run([require("openssl"), *make.split()], cwd=folder, check=True, capture_output=True)
    return folder / f"{name}.pem", folder / f"{name}.key"
