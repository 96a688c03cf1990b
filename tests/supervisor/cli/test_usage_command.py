import csv

import pytest

from outlay.testing import ScriptedModel


def test_the_bill_is_printed_three_ways_and_names_stay_text(outlay):
    assert outlay("usage").out == "Nothing has been spent.\n"
    tenant, name = "=cmd()", "@[red]a,\x1b[2J\nb"
    model = outlay.serve(ScriptedModel(price=(2, 10)))
    outlay("tenant", "set", tenant)
    flags = "--tenant", tenant, "--model", name, "--price", "2,10", "--no-plan", "--no-verify"
    assert outlay("run", "Say hello.", *flags).code == 0
    usage = "usage", "--by", "model", "--by", "tenant"

    amounts = {"confirmed_usd": model.usd, "unconfirmed_usd": 0, "usd": model.usd}
    labels = {"kind": "model", "model": name, "tenant": tenant}
    assert outlay(*usage, "--json").json == [labels | amounts]
    assert list(csv.reader(outlay(*usage, "--csv").out.splitlines())) == [
        [*labels, *amounts],
        ["model", r"'@[red]a,\x1b[2J\nb", "'=cmd()", *(f"{usd:.9f}" for usd in amounts.values())],
    ]
    shown = [f"${usd:.4f}" for usd in amounts.values()]
    row = outlay(*usage).out.splitlines()[-1]
    assert row.split() == ["model", r"@[red]a,\x1b[2J\nb", tenant, *shown]
    assert outlay("usage", "--tenant", "default", "--json").json == []
    assert outlay("usage", "--since", "2999-01-01", "--json").json == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--by", "week"], "'week' is not one of 'tenant', 'model', 'day', 'month'"),
        (["--since", "monday"], "a date such as 2027-01-31, not 'monday'"),
        (["--json", "--csv"], "--json or --csv, not both"),
    ],
)
def test_bad_flags_are_explained(outlay, flags, cause):
    ran = outlay("usage", *flags)
    assert (ran.code, ran.out, cause in ran.err) == (2, "", True), ran.err
