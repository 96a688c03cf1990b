import click

from outlay.cli import outlay
from outlay.spec.settings import OPTIONS, Options, Settings


def test_editors_are_told_of_exactly_the_options_that_there_are():
    assert Options.__annotations__.keys() == OPTIONS


def test_a_flag_takes_its_kind_and_its_default_from_the_setting():
    flags = {param.name: param for param in outlay.commands["run"].params}
    assert flags["autonomy"].type.choices == ("read", "ask", "write", "full")
    assert flags["workers"].type is click.INT
    assert flags["check"].multiple
    assert flags["verify"].secondary_opts == ["--no-verify"]
    assert flags["approval_timeout"].help.endswith("[default: 24h]")
    for name in ("model", "workers", "autonomy", "dir"):
        assert flags[name].help.endswith(f"[default: {getattr(Settings(), name)}]")
