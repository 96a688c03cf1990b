"""Pictures on their way to the model, and what is held for them."""

import json
import random

import pytest
from PIL import Image

from outlay import Budget, ToolResult, UsageError, tool
from outlay.testing import ScriptedModel, call
from support.rig import (
    ended,
    job,
    noting_facts,
    of_type,
    part,
    picture,
    run,
    run_with_events,
    supervising,
)


def pictures_in(request):
    return json.dumps(request.messages).count('"type": "image"')


def noise():
    return Image.frombytes("RGB", (600, 600), random.Random(0).randbytes(3 * 600**2))


@pytest.mark.parametrize(("shown", "tokens"), [(noise(), 484), (picture(1_990), 4_784)], ids="ab")
async def test_the_hold_follows_the_pixels_and_not_the_bytes(shown, tokens):
    async def prompt_held(**options):
        async with supervising(ScriptedModel(job(1))) as supervisor:
            running = await supervisor.start("Look.", **options)
            [first, _] = of_type([event async for event in running.events()], "model_called")
            assert (await running.result()).spent.unconfirmed_usd == 0
        return first.held.tokens - first.max_tokens

    assert tokens < await prompt_held(attachments=[shown]) - await prompt_held() < tokens + 300


async def test_workers_and_the_verifier_see_them_and_the_planner_their_names():
    model = ScriptedModel(plan=[part("a"), part("b")])
    async with supervising(model, plan=True, verify=True) as supervisor:
        await supervisor.run("Look.", attachments=[("shot.png", picture())])
    assert [*map(pictures_in, model.requests)] == [0, 1, 1, 0, 1]
    assert "shot.png" in model.requests[0].opening


async def test_they_outlast_a_summary_and_a_restart(tmp_path):
    (file := tmp_path / "shot.png").write_bytes(picture())
    model = ScriptedModel(noting_facts(job(8, size=5_000)))
    setup = {"journal": tmp_path / "j.db", "context_window": 8_000}
    async with supervising(model, **setup) as supervisor:
        result = await supervisor.run("Look.", Budget(steps=3), attachments=[file])
    file.unlink()
    async with supervising(model, **setup) as supervisor:
        assert (await supervisor.resume(result.run_id, {"steps": 30})).answer == "answer k"
    last = model.requests[-1]
    assert (pictures_in(last), "Carry on from your notes" in last.opening) == (1, True)


async def test_a_tool_may_show_one_picture_after_another():
    @tool(effect="read")
    def screenshot(shade: int) -> bytes:
        """Take a screenshot."""
        return picture(1_000, (shade, 0, 0))

    model = ScriptedModel([*(call("screenshot", shade=n) for n in range(12)), "Done."])
    result, history = await run_with_events(model, tools=[screenshot])
    assert (ended(result), result.spent.unconfirmed_usd) == (("completed", "done"), 0)
    assert (pictures_in(model.requests[-1]), of_type(history, "noted")) == (12, [])


@pytest.mark.parametrize(
    ("returned", "status", "told"),
    [
        (ToolResult("It failed.", "error", attachments=[picture()]), "error", "image/png"),
        (ToolResult("Saved.", attachments=[picture()[:60]]), "success", "can't be shown"),
    ],
)
async def test_attachments_change_nothing_about_a_calls_status(returned, status, told):
    model = ScriptedModel([call("act"), "Done."])
    await run(model, tools=[tool(lambda: returned, name="act")])
    last = model.requests[-1]
    assert last.last_results[0]["status"] == status and told in str(last.messages)


@pytest.mark.parametrize(
    ("attachments", "said"),
    [
        ("shot.png", "must be a list"),
        (["missing.png"], "missing.png can't be read"),
        ([picture(1_990)] * 9, "doesn't cover one call"),
    ],
    ids=["bare", "missing", "too dear"],
)
async def test_what_cannot_be_shown_is_refused_before_spending(attachments, said):
    async with supervising(ScriptedModel()) as supervisor:
        with pytest.raises(UsageError, match=said):
            await supervisor.run("Look.", Budget(usd=0.1), attachments=attachments)
        assert await supervisor.journal.runs() == []
