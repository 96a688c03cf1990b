"""A script is for the workers, even those with no tools, and not for Outlay's own calls."""

import pytest

from outlay import Plan
from outlay.engine.books.stops import Stop, wrap_up_text
from outlay.engine.worker import prompts
from outlay.testing import Reply, ScriptedModel
from outlay.testing.script import Director, Request
from support.rig import part, run

BARE = {"tools": (), "delegate": False}
DEFAULT = "From what I have so far:"


@pytest.mark.parametrize("script", [["Oslo."], {"capital": ["Oslo."]}])
async def test_a_script_is_followed_when_no_tools_are_offered(script):
    model = ScriptedModel(script)
    result = await run(model, task="Name the capital, without tools.", **BARE)
    assert (result.answer, model.requests[0].tools) == ("Oslo.", [])


async def test_the_closing_call_gets_the_default_reply():
    model = ScriptedModel(["Oslo."])
    result = await run(model, plan=Plan([part("a"), part("b")]), **BARE)
    assert result.answer.startswith(DEFAULT) and result.answer.count("Oslo.") == 2


@pytest.mark.virtual_time
async def test_a_probe_gets_the_default_reply():
    model = ScriptedModel(lambda _: Reply(status=504) if len(model.requests) < 4 else None)
    await run(model, **BARE)
    probe = next(request for request in model.requests if "Do the task" not in request.opening)
    assert (await Director(["Oslo."], None, None).reply_to(probe)).text.startswith(DEFAULT)


@pytest.mark.parametrize(
    "said",
    [
        ["Work.", "Well.", prompts.SUMMARISE],
        ["Work.", "Well.", wrap_up_text(Stop("usd"))],
        [wrap_up_text(Stop("usd"))],
    ],
)
async def test_summaries_and_wrap_ups_get_the_default_reply(said):
    roles = ["user", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=False)]
    request = Request({"model": "any", "max_tokens": 100, "messages": messages})
    assert (await Director(["Oslo."], None, None).reply_to(request)).text.startswith(DEFAULT)
