"""The answer, read as it is written."""

import anyio
import pytest

from outlay import Budget, Withdrawn
from outlay.testing import Reply, ScriptedModel
from support.command import KEY
from support.rig import by_part, part, runaway, supervising

pytestmark = pytest.mark.virtual_time
WORDS = " ".join(f"word{n}" for n in range(40))


async def read(model, budget=None, pause=0, **options):
    """Each draft, with why it was withdrawn. The last is checked against the answer."""
    model.delta_size, model.latency = 7, 1
    async with supervising(model, **options) as supervisor:
        run = await supervisor.start("Do the task.", budget)
        drafts, pieces = [], []
        async for piece in run.text():
            if isinstance(piece, Withdrawn):
                drafts.append(("".join(pieces), piece.reason))
                pieces = []
            else:
                pieces.append(piece)
            await anyio.sleep(pause)
        result = await run.result()
        assert "".join(pieces) == result.answer
        assert [piece async for piece in run.text()] == [result.answer]
    return drafts, pieces, result


async def test_it_comes_before_the_verdict_and_is_not_stored_in_pieces():
    model = ScriptedModel([f"\n {WORDS}\n"], latency=1, delta_size=7)
    async with supervising(model, verify=True) as supervisor:
        run, text = await supervisor.start("Talk."), ""
        async for piece in run.text():
            text += piece
            assert not (run.done or run.state.verdicts)
        assert text == WORDS
        assert len([event async for event in run.events()]) < 25


async def test_words_before_a_tool_call_are_withdrawn():
    looking = Reply("Let me look now.", calls=[("nap", {"seconds": 1})])
    drafts, *_ = await read(ScriptedModel([looking, WORDS]))
    assert [reason for _, reason in drafts] == ["tool_call"]


async def test_so_is_a_reply_that_is_cut_off():
    model = ScriptedModel(lambda q: Reply(WORDS, fault=None if q.attempt else "cut"))
    [(draft, reason)], *_ = await read(model)
    assert (WORDS.startswith(draft), reason) == (True, "retry")


async def test_so_is_a_claim_that_is_rejected():
    model = ScriptedModel({"not accepted": "Right."}, verdicts=["No."])
    drafts, pieces, _ = await read(model, verify=True)
    assert (drafts, "".join(pieces)) == ([("Done.", "rejected")], "Right.")


async def test_only_the_closing_call_of_a_plan_is_shown():
    model = ScriptedModel(by_part(a="Alpha.", b="Beta."), plan=[part("a"), part("b")])
    drafts, pieces, _ = await read(model, plan=True)
    assert drafts == [] and pieces[0].startswith("From")


async def test_a_run_that_falls_short_still_ends_with_its_answer():
    _, _, result = await read(ScriptedModel(runaway()), Budget(steps=4))
    assert result.status == "partial"


async def test_a_slow_reader_slows_nothing():
    script = [Reply("First a look.", calls=[("lookup", {"query": "x"})]), WORDS]
    *_, result = await read(ScriptedModel(script), pause=1_000)
    assert result.spent.seconds == 2


async def test_a_key_is_masked_though_it_comes_in_pieces(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    drafts, pieces, _ = await read(ScriptedModel([f"It is {KEY}, {WORDS}"]))
    assert drafts == [] and "".join(pieces).startswith("It is [key], word0")
