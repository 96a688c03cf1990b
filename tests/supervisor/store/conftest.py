import secrets

import pytest
from benchmarks.postgres import Postgres, find_programs

from support.postgres import Line
from support.programs import require


@pytest.fixture(scope="session")
def postgres():
    if not find_programs():
        require("initdb")
    with Postgres(fsync=False) as running:
        yield running


@pytest.fixture
def url(postgres):
    """Of a journal that nobody has opened yet."""
    return f"{postgres.url}?options=-csearch_path%3Dt{secrets.token_hex(6)}"


@pytest.fixture
def line(postgres, url):
    with Line(postgres, url) as opened:
        yield opened


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def where(request, tmp_path):
    return tmp_path / "journal.db" if request.param == "sqlite" else request.getfixturevalue("url")
