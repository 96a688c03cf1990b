import json

import pytest

from outlay import Plan, Subtask, UsageError, load_plan

PLAN = Plan([Subtask("1", "Résumé it."), Subtask("no", "Check.", 2, ["1"])])
YAML = """\
subtasks:
  - id: 1
    goal: Résumé it.
    after:
  - id: no  # not a boolean
    goal: >
      Check.
    weight: "2"
    after: 1
"""
SUBTASKS = [
    {"id": 1, "goal": "Résumé it.", "done_when": None},
    {"id": "no", "goal": "Check.", "weight": 2, "after": [1]},
]
JSON = json.dumps({"subtasks": SUBTASKS}, indent="\t", ensure_ascii=False)
TYPED = JSON.replace("\t1\n", '\t" 1 ", // the first\n')
assert TYPED != JSON


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("p.yaml", YAML), ("p.JSON", TYPED), ("p", json.dumps(SUBTASKS))],
    ids=range(3),
)
def test_a_plan_reads_the_same_however_it_was_saved(tmp_path, name, text, newline, encoding):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert load_plan(tmp_path / name) == PLAN


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("p.yaml", YAML.replace("weight", "wieght"), "wieght"),
        ("p.yaml", YAML.replace('"2"', "1,5"), r"subtasks\[1\].weight"),
        ("p.yaml", YAML.replace("    goal: Résumé it.\n", ""), r"`goal`.*subtasks\[0\]"),
        ("p.yaml", YAML + "    after: 2\n", "`after` is given twice"),
        ("p.yaml", YAML.replace("    after: 1", "\tafter: 1"), "line 9"),
        ("p.json", JSON.replace('"no"', "'no'"), "line 9"),
        ("p.yaml", "", "object"),
        ("p.json", "[" * 100_000, "recursion"),
        ("p.yaml", "#" * 1_000_001, "1,000,000"),
    ],
    ids=range(9),
)
def test_a_plan_that_cannot_be_read_says_where(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=cause):
        load_plan(tmp_path / name)


@pytest.mark.parametrize(
    "notes",
    ['"- Be brief.\\n- Message: use fetch"', "\n  - Be brief.\n  - Message: use fetch"],
)
def test_notes_may_be_a_list_with_colons_in_it(tmp_path, notes):
    (tmp_path / "plan.yaml").write_text(f"notes: {notes}\nsubtasks:\n  - {{id: a, goal: Go.}}\n")
    assert load_plan(tmp_path / "plan.yaml").notes == "- Be brief.\n- Message: use fetch"
