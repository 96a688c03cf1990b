import pytest

from outlay import UsageError
from outlay.guards.permissions import Permissions
from outlay.snapshots.reach import permissions_of
from outlay.spec.settings import Settings


def shell(command, **settings):
    return Permissions(Settings(**settings)).judge("shell", "irreversible", command)


@pytest.mark.parametrize(
    ("autonomy", "verdicts"),
    [("ask", "run ask ask"), ("write", "run run ask"), ("full", "run run run")],
)
def test_each_level_runs_more_unasked(autonomy, verdicts):
    judge = Permissions(Settings(autonomy=autonomy)).judge
    assert [
        judge("t", effect, "") for effect in ("read", "write", "irreversible")
    ] == verdicts.split()


@pytest.mark.parametrize(
    "command", ["pytest", "pytest -q", " pytest -q ", "pytest -k 'a; b'", 'pytest -k "a and (b)"']
)
def test_an_allowed_command_runs(command):
    assert shell(command, allow=["shell:pytest *"]) == "run"


@pytest.mark.parametrize(
    "command",
    [
        *(f"pytest -q{glue}rm x" for glue in ("; ", " && ", " || ", " | ", " & ", "\n", "\r")),
        "pytest $(rm x)",
        "pytest `rm x`",
        'pytest "$(rm x)"',
        'pytest "`rm x`"',
        "pytest <(rm x)",
        "pytest > x",
        "pytest ${x:=y}",
        "pytest \\'; rm x #'",
        "pytest #'\nrm x #'",
        'pytest #"\nrm x #"',
        "pytest $'\\''; rm x #'",
        "pytest 'open",
        "pytests",
        "X=1 pytest -q",
    ],
)
def test_an_allowed_command_cannot_bring_another(command):
    assert shell(command, allow=["shell:pytest *"]) == "ask"


@pytest.mark.parametrize(
    "command",
    [
        "rm x",
        "ls; rm x",
        "ls && rm  x",
        "echo $(rm x)",
        "/bin/rm x",
        "A=1 rm x",
        "'rm' x",
        "sudo rm x",
        "ls | xargs -r rm",
        "timeout 5 rm x",
    ],
)
def test_deny_wins_wherever_the_command_stands(command):
    assert shell(command, autonomy="full", allow=["shell"], deny=["shell:rm *"]) == "deny"


def test_a_check_may_be_run_unasked_but_only_as_it_is():
    checks = ["ruff check && pytest -q"]
    assert shell("ruff check && pytest -q", checks=checks) == "run"
    assert shell("ruff check && pytest -q; rm x", checks=checks) == "ask"


def test_allowing_one_shell_command_for_the_run_allows_no_other():
    judge, always = Permissions(Settings()).judge, [("shell", "make"), ("send", "a")]
    assert judge("shell", "irreversible", "make", always) == "run"
    assert judge("shell", "irreversible", "make install", always) == "ask"
    assert judge("send", "irreversible", "b", always) == "run"


@pytest.mark.parametrize("rule", ["", ":x", "shell:", "shel:rm *"])
def test_a_rule_that_could_match_nothing_is_refused(rule):
    with pytest.raises(UsageError, match="rule"):
        Permissions(Settings(deny=[rule])).require_known(["shell"])


@pytest.mark.parametrize(
    ("pattern", "path", "covered"),
    [
        *(
            (p, "docs/a b/[x].md", True)
            for p in ("docs", "docs/", "./docs/**", "/docs", "~/docs/a b")
        ),
        *((p, "docs/a b/[x].md", True) for p in (".", "~", "~/../*", "docs/*/[x].md", "*.{md,c}")),
        ("**/a.md", "a.md", True),
        ("[ab].md", "a.md", True),
        ("caf\u00e9", "cafe\u0301/menu", True),
        ("docs", "docs2/a", False),
        ("a.md", "docs/a.md", False),
        ("/elsewhere/docs", "docs/a", False),
    ],
)
def test_a_path_is_matched_however_it_was_written(tmp_path, monkeypatch, pattern, path, covered):
    monkeypatch.setenv("HOME", str(tmp_path))
    rule = [f"edit_file:{pattern}"]
    for rules, verdict in ({"deny": rule}, "deny"), ({"allow": rule}, "run"):
        permissions = permissions_of(Settings(dir=str(tmp_path), autonomy="ask", **rules))
        assert permissions.judge("edit_file", "write", path) == (verdict if covered else "ask")
