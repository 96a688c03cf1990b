"""A reply gets as much room as the model allows and the run can afford, unless it only repeats."""

import io

import anyio
import pytest
from rich.console import Console

from outlay import Budget
from outlay.cli import transcript
from outlay.model.repetition import Writing
from outlay.testing import Reply, ScriptedModel, call
from support.relay import Relay, refusing, slowly
from support.rig import (
    by_part,
    ended,
    job,
    of_type,
    part,
    recorded,
    run,
    run_with_events,
    supervising,
)

pytestmark = pytest.mark.virtual_time

LOOP = "I will now check the file once more. " * 2_000
PROSE = " ".join(f"Point {n} is that {n * n} is a square." for n in range(3_000))


@pytest.mark.parametrize("thinking", [17_000, 45_000, 90_000])
async def test_a_long_think_is_paid_for_once(thinking):
    model = ScriptedModel([Reply("essay", thinking=thinking)])
    budget = Budget(usd=thinking / 60_000)  # The think costs 60% of that.
    assert ((await run(model, budget)).answer, model.calls) == ("essay", 1)


async def test_a_large_file_is_written_in_one_call():
    save, saved = recorded("save")
    model = ScriptedModel([call("save", text=PROSE), "saved"], delta_size=500)
    assert (await run(model, Budget(usd=2), tools=[save])).answer == "saved"
    assert (saved, model.calls) == ([PROSE], 2)


async def test_a_cut_off_call_is_never_run_and_the_limit_goes_up_to_the_models_own():
    long = Reply(calls=[("lookup", {"query": "b"})], thinking=90_000)
    model = ScriptedModel([call("lookup", query="a"), long, "done"])
    result = await run(model, Budget(usd=2.3))
    assert (*ended(result), result.spent.tool_calls) == ("completed", "done", 2)
    _, cut, again, _ = model.requests
    assert (cut.max_tokens < 90_000, again.max_tokens, again.turn) == (True, 128_000, 1)


async def test_a_worker_that_will_not_write_less_is_not_paid_to_be_cut_off_again():
    model = ScriptedModel([Reply("essay", thinking=100_000)])
    async with supervising(model) as supervisor:
        first = await supervisor.run("Do it.", Budget(usd=1))
        assert (*ended(first), model.calls) == ("partial", "usd", 2)
        await supervisor.resume(first.run_id, {"usd": 1.3})
        assert model.calls == 2
        advised = {"usd": 1 + first.shortfall.more}
        assert (await supervisor.resume(first.run_id, advised)).answer == "essay"


async def test_one_lost_call_leaves_enough_of_the_default_budget_for_the_work():
    work = job(20, size=3_000, thinking=800)

    def script(request):
        return Reply(fault="drop") if request.turn == 2 and not request.attempt else work(request)

    model = ScriptedModel({"Do": script})
    assert ((await run(model, Budget())).answer, model.usd > 0.25) == ("answer k", True)


async def test_nobody_waits_for_room_that_the_deadline_leaves_no_time_for():
    slow, plan = [Reply("thought", thinking=2_500, delay=150)], [part(name) for name in "abcd"]
    model = ScriptedModel(by_part(**dict.fromkeys("abcd", slow)), plan=plan)
    result = await run(model, Budget(usd=0.5, deadline=300), plan=True)
    assert (*ended(result), result.spent.seconds) == ("completed", "done", 150)


async def test_a_call_just_before_the_deadline_risks_little():
    model = ScriptedModel([call("nap", seconds=79), Reply("late", delay=60)])
    result = await run(model, Budget(usd=5, deadline=100))
    assert (result.stop_reason, result.spent.unconfirmed_usd < 0.05) == ("deadline", True)


async def test_a_reply_that_the_model_can_never_finish_is_given_up_on():
    model = ScriptedModel([Reply("essay", thinking=200_000)])
    result = await run(model, Budget(usd=50))
    assert (*ended(result), model.calls) == ("failed", "error", 2)
    assert "longer than the model can write" in result.error
    assert any("smaller pieces" in note for note in model.requests[-1].notes)


async def test_fewer_work_at_once_rather_than_each_with_too_little():
    thinks = [Reply("thought", thinking=14_000)]
    plan = [part(name) for name in "abcd"]
    model = ScriptedModel(by_part(**dict.fromkeys("abcd", thinks)), plan=plan, latency=10)
    result, history = await run_with_events(model, Budget(usd=0.8), plan=True)
    assert (*ended(result), model.calls) == ("completed", "done", 6)
    assert "room" in {event.on for event in of_type(history, "waiting")}


async def test_an_older_model_is_asked_for_no_more_than_it_can_write():
    model = ScriptedModel()
    await run(model, Budget(usd=50), model="claude-haiku-4-5")
    assert model.requests[0].max_tokens == 64_000


@pytest.mark.parametrize(
    "words",
    [
        "max_tokens: {} > 8192, which is the maximum",
        "max_tokens is too large",
        "The maximum tokens you requested exceeds the model limit of 8192",
    ],
)
async def test_a_limit_that_was_not_known_is_learnt_from_the_refusal(words):
    def too_much(body):
        return (
            refusing(400, words.format(body["max_tokens"])) if body["max_tokens"] > 8192 else None
        )

    model = Relay(ScriptedModel([call("lookup", query="a"), "done"]), intercept=too_much)
    assert (await run(model)).answer == "done"
    *refused, first, second = (body["max_tokens"] for body in model.bodies)
    assert 4_096 < first == second <= 8_192 < min(refused)


async def test_a_reply_that_repeats_itself_is_cut_and_the_worker_warned():
    replies = iter([LOOP, "brief"])
    model = Relay(ScriptedModel(lambda request: next(replies), delta_size=40), slowly)
    result, history = await run_with_events(model)
    cut = of_type(history, "model_replied")[0]
    assert (result.answer, cut.kept) == ("brief", False)
    assert 8_000 <= len(cut.content[-1]["text"]) < 10_000
    assert any("repeated itself" in note for note in model.requests[1].notes)


@pytest.mark.parametrize("pace", [slowly, None])
async def test_a_worker_whose_replies_keep_repeating_is_stuck(pace):
    model = Relay(ScriptedModel([LOOP * 10], delta_size=400), pace)
    assert (*ended(await run(model)), model.calls) == ("partial", "stuck", 2)


@pytest.mark.parametrize(
    ("text", "is_data", "repeats"),
    [
        (LOOP, False, True),
        ("\n" * 9_000, False, True),
        (PROSE[:6_000] * 12, False, True),
        (LOOP, True, True),
        ('{"pattern": "(' + "closing period|" * 700, True, True),
        ("print('ok')\\n" * 1_500 + PROSE, True, False),
        ("0, " * 5_000 + PROSE, True, False),
        (PROSE, False, False),
        ("=" * 3_000 + PROSE, False, False),
        ("".join(f"| {n} | 0 | 0 | none |\n" for n in range(9_000)), False, False),
        ("0,0,0,0\\n" * 2_000 + PROSE, True, False),
    ],
    ids=range(11),
)
def test_only_what_says_nothing_new_for_long_counts_as_repeating(text, is_data, repeats):
    writing = Writing(is_data=is_data)
    assert any(writing.add(text[n : n + 25]) for n in range(0, len(text), 25)) == repeats


async def test_a_slow_reply_that_is_cancelled_can_still_be_read():
    model = Relay(ScriptedModel([PROSE], delta_size=30), slowly)
    async with supervising(model) as supervisor:
        handle = await supervisor.start("Do it.")
        await anyio.sleep(900)
        handle.cancel()
        result = await handle.result()
        history = [event async for event in supervisor.journal.events(result.run_id)]
        (record,) = await supervisor.journal.runs()
    shown = io.StringIO()
    transcript.show(Console(file=shown, width=30_000), record, history, full=True)
    assert PROSE[:25_000] in shown.getvalue()
    assert PROSE[:100] in result.answer


async def test_the_text_of_a_broken_reply_is_kept():
    replies = iter([Reply(PROSE[:900], fault="cut"), "done"])
    model = ScriptedModel(lambda request: next(replies), delta_size=30)
    _, history = await run_with_events(model)
    broken = of_type(history, "model_replied")[0]
    assert len(said := broken.content[-1]["text"]) > 30
    assert PROSE.startswith(said)
    assert said not in str(model.requests[1].messages)
