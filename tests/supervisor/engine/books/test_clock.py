import signal
import time

import anyio
import pytest

from outlay.engine.books.clock import Clock
from outlay.testing import Reply, ScriptedModel, call
from support.command import wait_until

SLOW_TOOL = """
import anyio, pathlib, time
from outlay import ToolContext, tool

@tool(effect="read", timeout=2)
def wait(context: ToolContext) -> bool:
    pathlib.Path(context.workspace, "begun").touch()
    time.sleep(0.3)

@tool(effect="read", timeout=2, host=True)
async def wait_here() -> None:
    for _ in range(5):
        await anyio.sleep(0.1)

@tool(effect="read")
def has_time(context: ToolContext) -> bool:
    return context.deadline > time.time()
"""


@pytest.mark.virtual_time
async def test_an_alarm_allows_for_a_suspension_that_it_slept_through():
    suspended = 0
    clock = Clock(10, lambda: suspended)
    async with anyio.create_task_group() as group:
        group.start_soon(clock.keep_time)
        clock.set_stopped("queued", False)
        began = anyio.current_time()
        with clock.move_on_at(110):
            await anyio.sleep(99)
            suspended = 50
            await anyio.sleep_forever()
        group.cancel_scope.cancel()
    assert (anyio.current_time() - began, clock.now()) == pytest.approx((150, 110))


def test_time_stopped_uses_up_neither_the_deadline_nor_a_tools_limit(outlay):
    (outlay.workspace / "slow.py").write_text(SLOW_TOOL)
    waits = Reply(calls=[("wait", {}), ("wait_here", {})])
    model = outlay.serve(ScriptedModel([waits, call("has_time"), "Done."]))
    flags = "--no-plan", "--no-verify", "--tools", "slow.py", "--deadline", "4s", "--json"
    process = outlay.start("run", "Do it.", *flags)
    wait_until((outlay.workspace / "begun").exists)
    process.send_signal(signal.SIGSTOP)
    time.sleep(4)
    process.send_signal(signal.SIGCONT)
    ran = outlay.finish(process)
    assert (ran.json["answer"], "killed" in ran.err) == ("Done.", False)
    assert [result["data"] for result in model.requests[-1].results] == [None, None, True]
