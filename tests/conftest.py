import os

import pytest


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def private_environment(monkeypatch, tmp_path_factory):
    """No test may reach a real model, collector or journal."""
    for name in list(os.environ):
        if name.startswith(("ANTHROPIC_", "OTEL_", "OUTLAY_")):
            monkeypatch.delenv(name)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("OUTLAY_HOME", str(home / "outlay"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))
    monkeypatch.setenv("ANTHROPIC_CONFIG_DIR", str(home / "anthropic"))
