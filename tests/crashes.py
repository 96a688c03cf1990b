"""SIGKILLs a real supervisor at a random moment, and resumes its run.

python tests/crashes.py 50    does so for that many seeds
"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from outlay.testing import ScriptedModel, call
from support.command import KEY, UNRULY, wait_until
from support.forking import Forked, nursery
from support.rig import by_part, part

CAP, STEPS = 1.0, 6
CALLS = 1 + 3 * (STEPS + 1) + 2 + 2  # plan, work, verify two parts, close and verify


def crash_and_resume(seed, folder):
    """Returns how many model calls had been made at the kill."""

    def work(key):
        return [*(call("append", line=f"{key}{n}") for n in range(STEPS)), f"answer {key}"]

    plan = [part("a"), part("b"), part("c", "a", "b")]
    model = ScriptedModel(by_part(**{key: work(key) for key in "abc"}), plan=plan, latency=0.02)
    dice = random.Random(seed)
    with model.serve() as url:
        variables = {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": KEY,
            "OUTLAY_HOME": f"{folder}/home",
        }
        where = {"cwd": folder, "env": os.environ | variables}

        def outlay(*arguments):
            ran = Forked.run("-m", "outlay", *arguments, "--json", **where)
            assert ran.returncode == 0, ran.err
            return json.loads(ran.out)

        command = ["run", "Do it.", "--tools", UNRULY, "--usd", CAP]
        with Forked("-m", "outlay", *command, **where):
            moment = dice.randint(1, CALLS - 1)
            wait_until(lambda: model.calls >= moment)
            time.sleep(dice.uniform(0, 0.04))
        made = model.calls
        result = outlay("resume", outlay("runs")[0]["run_id"])
        (tenant,) = outlay("tenant", "list")

    spent, lines = result["spent"], Path(folder, "log").read_text().split()
    assert (result["status"], result["verified"], model.refused) == ("completed", True, [])
    assert len(lines) == len(set(lines)) >= 3 * STEPS - 2, "a write ran twice, or several were lost"
    assert model.calls <= CALLS + 2, "finished turns were paid for again"
    assert spent["usd"] - spent["unconfirmed_usd"] - 1e-9 <= model.usd <= spent["usd"] <= CAP
    assert (tenant["spent_usd"], tenant["held_usd"]) == (spent["usd"], 0)
    return made


if __name__ == "__main__":
    nursery()
    for seed in range(int(sys.argv[1])):
        with tempfile.TemporaryDirectory() as folder:
            print(
                f"seed {seed}: killed after {crash_and_resume(seed, folder)} calls; completed",
                flush=True,
            )
