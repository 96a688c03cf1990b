"""Many seeds or sizes of one test."""

import pytest


def sweep(values, usually=1):
    """As parameters. Those after the first few run with `-m soak`, as they do in CI."""
    marks = pytest.mark.slow, pytest.mark.soak
    return [pytest.param(each, marks=marks * (n >= usually)) for n, each in enumerate(values)]
