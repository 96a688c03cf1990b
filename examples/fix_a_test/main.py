"""Fixes a failing test in a copy of the small repository beside this file. It needs pytest.

    python examples/fix_a_test/main.py           with a scripted model
    python examples/fix_a_test/main.py --live    with Claude, for at most a dollar

From a terminal, the same is: outlay run "fix the failing tests" --check "pytest -q"
"""

import shlex
import shutil
import sys
import tempfile
from pathlib import Path

from outlay import BUILTIN_TOOLS, Budget, Supervisor
from outlay.testing import ScriptedModel, call

REPOSITORY = Path(__file__).with_name("repository")


def scripted_model(check: str) -> ScriptedModel:
    fixed = "sum(prices) * (100 - discount_percent) // 100"
    return ScriptedModel(
        [
            call("shell", command=check),
            call("read_file", path="invoice.py"),
            call("edit_file", path="invoice.py", old="sum(prices) - discount_percent", new=fixed),
            call("shell", command=check),
            "The discount was taken off as cents. It is now a percentage, and the tests pass.",
        ],
        plan=[{"id": "fix", "goal": "Make the failing test pass.", "done_when": "pytest passes"}],
    )


def main() -> None:
    # Workers may run the check's own command unasked. Any other would need approval.
    check = f"{shlex.quote(sys.executable)} -m pytest -q"
    client = None if "--live" in sys.argv else scripted_model(check).client()
    supervisor = Supervisor(client=client, tools=BUILTIN_TOOLS, journal=":memory:")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(REPOSITORY, folder, dirs_exist_ok=True)
        task = "Fix the failing tests."
        result = supervisor.run_sync(task, Budget(usd=1), dir=folder, checks=[check])
    print(result.answer)
    print(f"{result.status}, verified: {result.verified}, changed: {result.changed_files}")


if __name__ == "__main__":
    main()
