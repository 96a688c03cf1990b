import anyio
import anyio.lowlevel
import pytest

from outlay import Budget, Supervisor, UsageError
from outlay.engine.worker.retries import MOST_CHARGED_ATTEMPTS
from outlay.model.reply import Reply as StreamedReply
from outlay.testing import Reply, ScriptedModel, call
from support.rig import (
    by_part,
    ended,
    job,
    of_type,
    part,
    run,
    run_with_events,
    supervising,
    until,
)

pytestmark = pytest.mark.virtual_time


def failing(times=1, **how):
    """A job of two steps, each of whose turns first fails `times` times."""
    work = job(2)
    return lambda request: Reply("lost", **how) if request.attempt < times else work(request)


@pytest.mark.parametrize(
    "how",
    [{"status": status} for status in (409, 429, 500, 502, 503, 529)]
    + [{"fault": "unreachable"}, {"fault": "overloaded"}],
)
async def test_a_refused_attempt_is_retried_and_costs_nothing(how):
    model = ScriptedModel({"Do": failing(2, **how)})
    result = await run(model)
    assert ended(result) == ("completed", "done")
    assert (result.spent.steps, result.spent.unconfirmed_usd) == (3, 0)


@pytest.mark.parametrize(
    "how",
    [{"fault": fault} for fault in ("cut", "eof", "error", "stall", "drop")]
    + [{"status": status} for status in (408, 504, 524)],
)
async def test_an_attempt_that_may_have_been_billed_keeps_its_worst_case(how):
    model = ScriptedModel({"Do": failing(**how)})
    result = await run(model)
    assert ended(result) == ("completed", "done")
    assert (result.spent.steps, result.spent.tool_calls) == (6, 2)
    assert result.spent.unconfirmed_usd > 0.1


async def test_a_cut_stream_is_charged_its_known_input_and_its_worst_output():
    model = ScriptedModel({"Do": failing(fault="cut")})
    _, history = await run_with_events(model, task="Do " + "the task " * 8_000)
    held, cut = of_type(history, "model_called")[0], of_type(history, "model_replied")[0]
    assert cut.usage.prompt > 20_000
    assert cut.unconfirmed == held.max_tokens * 10_000
    assert cut.cost.nano_usd == cut.usage.cache_write * 2_500 + cut.unconfirmed < held.held.nano_usd


async def test_only_the_gateway_retries_and_each_attempt_is_on_record():
    model = ScriptedModel({"Do": Reply(fault="drop")})
    assert model.client().max_retries > 0
    result, history = await run_with_events(model)
    assert ended(result) == ("failed", "error")
    purposes = [hold.purpose for hold in of_type(history, "model_called")]
    assert (len(purposes), purposes.count("work")) == (len(model.requests), MOST_CHARGED_ATTEMPTS)


async def test_retries_end_with_the_money():
    model = ScriptedModel([Reply(fault="cut")])
    assert ended(await run(model, Budget(usd=0.1))) == ("partial", "usd")


async def test_backoff_grows_with_jitter():
    model = ScriptedModel({"Do": failing(5, status=529)})
    _, history = await run_with_events(model)
    times = [event.elapsed for event in of_type(history, "model_called")]
    for first in (0, 6):
        for n in range(5):
            assert 0.25 * 2**n <= times[first + n + 1] - times[first + n] <= 0.5 * 2**n
    assert times[1] - times[0] != pytest.approx(times[7] - times[6], abs=1e-9)


async def test_retry_after_holds_back_every_worker():
    def limited(request):
        return "a" if request.attempt else Reply(status=429, retry_after=40)

    scripts = by_part(a=limited, b=[call("nap", seconds=1), "b"])
    model = ScriptedModel(scripts, plan=[part("a"), part("b")])
    _, history = await run_with_events(model, plan=True)
    for worker in "ab":
        _, second = [e.elapsed for e in of_type(history, "model_called") if e.worker == worker]
        assert 40 <= second < 42


async def test_a_wait_that_would_pass_the_deadline_is_not_begun():
    model = ScriptedModel([Reply(status=429, retry_after=3_000)])
    result = await run(model, Budget(deadline=60))
    assert ended(result) == ("partial", "deadline")
    assert result.spent.seconds < 1


async def test_a_slow_stream_outlasts_the_limit_on_silence():
    result = await run(ScriptedModel([Reply("worth the wait", delay=1_000)]), stream_timeout=60)
    assert (result.answer, result.spent.steps) == ("worth the wait", 1)


@pytest.mark.parametrize("slow", [Reply(fault="stall"), Reply("slow", delay=1_000)])
async def test_a_cancelled_call_is_settled_once(slow):
    model = ScriptedModel([slow])
    async with supervising(model) as supervisor:
        handle = await supervisor.start("Do it.")
        await until(lambda: model.requests)
        await anyio.sleep(5)
        handle.cancel()
        result = await handle.result()
        tenant = await supervisor.tenants.get("default")
    assert ended(result) == ("cancelled", "cancelled")
    assert result.spent.seconds < 6
    assert (tenant.held_usd, tenant.spent_usd) == (0, result.spent.usd)
    assert result.spent.usd >= model.usd > 0


@pytest.mark.parametrize(
    ("how", "fix"),
    [
        ({"status": 401}, "ANTHROPIC_API_KEY"),
        ({"status": 404}, "model's name"),
        ({"status": 429, "error_code": "enforced_spend_limit_reached"}, "spend limit"),
        ({"status": 400}, "400"),
    ],
)
async def test_an_error_that_retrying_cannot_mend_fails_the_run_at_once(how, fix):
    model = ScriptedModel(lambda request: Reply(**how))
    result = await run(model, plan=True)
    assert (*ended(result), len(model.requests), result.spent.usd) == ("failed", "error", 1, 0)
    assert fix in result.error


async def test_an_error_after_some_work_keeps_the_work():
    result = await run(ScriptedModel([call("lookup", query="kept"), Reply(status=401)]))
    assert ended(result) == ("partial", "error")
    assert "fact about kept" in result.answer


async def test_caching_is_on_and_thinking_goes_back_intact():
    model = ScriptedModel({"Do": job(20, size=3_000, thinking=300)})
    uncached = ScriptedModel({"Do": job(20, size=3_000, thinking=300)}, cache=False)
    assert (await run(model)).spent.usd < (await run(uncached)).spent.usd / 3
    replies = [m for m in model.requests[-1].messages if m["role"] == "assistant"]
    assert [reply["content"][0]["type"] for reply in replies] == ["thinking"] * 20


@pytest.mark.parametrize("reason", ["pause_turn", "schema_enforcement_failed", "not_yet_invented"])
async def test_a_reply_that_is_not_final_is_discarded_and_asked_for_again(reason):
    replies = iter([Reply(calls=[("lookup", {"query": "a"})], stop_reason=reason), "done"])
    result = await run(ScriptedModel(lambda request: next(replies)))
    assert (result.answer, result.spent.steps, result.spent.tool_calls) == ("done", 2, 0)


async def test_a_refusal_is_discarded_and_reported():
    result = await run(ScriptedModel([Reply("half of something", stop_reason="refusal")]))
    assert (*ended(result), result.spent.steps) == ("partial", "refusal", 1)
    assert "half of something" not in result.answer


async def test_a_stop_sequence_finishes():
    assert (await run(ScriptedModel([Reply("ok", stop_reason="stop_sequence")]))).answer == "ok"


async def test_an_empty_reply_is_paid_for_but_never_replayed():
    model = ScriptedModel([call("lookup", query="a"), Reply("")])
    result = await run(model)
    assert (*ended(result), model.calls) == ("partial", "error", 4)
    assert {request.turn for request in model.requests[1:]} == {1}
    assert "was empty" in model.requests[-1].notes[0]
    assert "fact about a" in result.answer


async def test_text_in_any_script_survives_tiny_deltas():
    text = "naïve 漢字 🙂 \u2028 line\r\nend"
    model = ScriptedModel([call("lookup", query=text), text], delta_size=1)
    assert (await run(model)).answer == text
    assert text in model.requests[1].results[0]["data"]


@pytest.mark.parametrize(
    "written", ['{"a": ', "[1]", '{"a":' * 100 + "1" + "}" * 100, '{"a":' * 100_000]
)
def test_unreadable_arguments_mark_the_reply_malformed(written):
    reply = StreamedReply()
    block = {"type": "tool_use", "id": "1", "name": "t", "input": {}}
    delta = {"type": "input_json_delta", "partial_json": written}
    reply.take({"type": "content_block_start", "index": 0, "content_block": block})
    reply.take({"type": "content_block_delta", "index": 0, "delta": delta})
    reply.take({"type": "message_stop"})
    reply.finish()
    assert reply.malformed
    assert [block["input"] for block in reply.content] == [{"unreadable": written}]


async def test_content_whose_cost_cannot_be_bounded_is_refused():
    with pytest.raises(UsageError, match="can't be bounded"):
        Supervisor(tools=[{"type": "web_search_20250305", "name": "web_search"}])
    async with supervising(ScriptedModel()) as supervisor:
        with pytest.raises(UsageError, match="as attachments"):
            await supervisor.run([{"type": "image", "source": {"type": "url", "url": "x"}}])


async def test_history_is_held_for_even_if_the_server_never_counts_it():
    uncounted = dict.fromkeys(
        ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"], 0
    )

    def script(request):
        arguments = {"query": str(request.turn), "size": 15_000}
        return Reply(calls=[("lookup", arguments)], usage=uncounted | {"cache_creation": None})

    model = ScriptedModel({"Do": script})
    _, history = await run_with_events(model, Budget(usd=50, steps=12))
    for hold, request in zip(of_type(history, "model_called"), model.requests, strict=True):
        assert hold.held.tokens - hold.max_tokens >= 15_000 * len(request.results)


async def test_replies_that_come_together_go_on_one_at_a_time():
    model, crowd = ScriptedModel({"Do": job(1)}, latency=1), 100
    async with supervising(model, max_runs=crowd, max_workers=crowd) as supervisor:
        runs = [await supervisor.start("Do it", Budget(usd=1)) for _ in range(crowd)]
        accounts = [each.state.ledger.run for each in runs]
        await anyio.sleep(1)
        while not any(account.spent.tool_calls for account in accounts):
            await anyio.lowlevel.checkpoint()
        assert sum(account.spent.steps for account in accounts) < crowd / 2
        assert {ended(await each.result()) for each in runs} == {("completed", "done")}
