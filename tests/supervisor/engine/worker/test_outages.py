"""A run waits an outage out, with one probe at a time, and says so."""

import itertools
import socket
import threading

import anthropic
import anyio
import httpx2
import pytest

from outlay import Budget, Supervisor, UsageError
from outlay.testing import Reply, ScriptedModel, call
from support.relay import Relay, as_sse, refusing
from support.rig import (
    by_part,
    ended,
    job,
    of_type,
    part,
    run,
    run_with_events,
    supervising,
)

pytestmark = pytest.mark.virtual_time

FREE = [{"status": 429}, {"status": 503}, {"fault": "unreachable"}, {"fault": "overloaded"}]


def down(start, end, **how):
    """Four parts of eight steps each, whose server fails in this way for that time."""
    began, work = anyio.current_time(), job(8)

    def script(request):
        if start <= anyio.current_time() - began < end:
            return Reply("We are down", **how)
        return work(request) if request.opening.startswith("Your goal") else None

    return ScriptedModel(script, plan=[part(name) for name in "abcd"], latency=1)


@pytest.mark.parametrize("how", FREE)
@pytest.mark.slow
async def test_a_long_outage_is_waited_out_for_nothing_with_one_probe_at_a_time(how):
    model = down(4, 1_800, **how)
    result, history = await run_with_events(model, plan=True)
    assert (*ended(result), result.spent.unconfirmed_usd) == ("completed", "done", 0)
    assert result.spent.usd == pytest.approx(model.usd)
    assert result.spent.seconds < 1_800 + 30 + 15
    probes = [e.elapsed for e in of_type(history, "model_called") if 60 < e.elapsed < 1_800]
    assert min(b - a for a, b in itertools.pairwise(probes)) >= 15
    waits = [event for event in of_type(history, "waiting") if event.on == "model"]
    assert {event.worker for event in waits} == set("abcd")
    assert all(
        "We are down" in e.reason or "Overloaded" in e.reason or "reach" in e.reason for e in waits
    )


@pytest.mark.parametrize("how", [{"status": 504}, {"fault": "drop"}])
async def test_an_outage_whose_failures_are_charged_is_probed_with_tiny_calls(how):
    model = down(4, 1_800, **how)
    result, history = await run_with_events(model, plan=True)
    assert ended(result) == ("completed", "done")
    late = [e for e in of_type(history, "model_called") if 60 < e.elapsed < 1_800]
    assert {(hold.purpose, hold.max_tokens) for hold in late} == {("probe", 1)}
    assert sum(hold.held.usd for hold in late) < 0.25


@pytest.mark.parametrize("start", [0, 4])
async def test_a_run_that_an_outage_outlasts_names_it_and_resumes_after_it(start):
    model = down(start, 700, status=503)
    async with supervising(model, plan=True) as supervisor:
        first = await supervisor.run("Do it.", Budget(usd=5, deadline=600))
        assert (*ended(first), first.spent.seconds > 450) == ("partial", "deadline", True)
        assert "503 (We are down)" in first.error
        assert "503 (We are down)" in first.answer
        await anyio.sleep(300)
        assert ended(await supervisor.resume(first.run_id, {"deadline": 900})) == (
            "completed",
            "done",
        )


async def test_money_that_broken_streams_used_up_is_blamed_on_them():
    result = await run(ScriptedModel([Reply(fault="cut")]), Budget(usd=0.1))
    assert ended(result) == ("partial", "usd")
    assert "connection broke" in result.error


async def test_a_call_that_was_lost_long_before_the_money_ran_out_is_blamed_too():
    work = job(60, thinking=1_000)
    model = ScriptedModel(lambda request: Reply(status=504) if model.calls == 1 else work(request))
    result = await run(model, Budget(usd=1))
    assert result.stop_reason == "usd"
    assert all(words in result.error for words in ("is a worst case", "answered 504"))


@pytest.mark.parametrize(("seconds", "how"), [(20, {"status": 504}), (2_000, {"status": 503})])
async def test_an_outage_does_not_cost_the_run_its_plan(seconds, how):
    result = await run(down(0, seconds, **how), Budget(usd=1, deadline=3_600), plan=True)
    assert (*ended(result), len(result.subtasks)) == ("completed", "done", 4)


async def test_the_planners_time_does_not_run_out_under_a_probe():
    """Its calls take so long that one is in flight whenever its share of the time would end."""
    model = down(0, 2_000, status=503)
    model.latency = 200
    result = await run(model, Budget(usd=1, deadline=5_000), plan=True, plan_only=True)
    assert (result.warnings, result.spent.unconfirmed_usd) == ([], 0)


@pytest.mark.parametrize("plan_only", [True, False])
async def test_a_run_that_never_got_to_plan_does_so_when_it_is_resumed(plan_only):
    model = down(0, 5, status=429, retry_after=5_000)
    async with supervising(model, plan=True, plan_only=plan_only) as supervisor:
        first = await supervisor.run("Do it.", Budget(usd=5, deadline=600))
        assert (*ended(first), first.warnings) == ("partial", "deadline", [])
        await anyio.sleep(5_000)
        result = await supervisor.resume(first.run_id)
    assert (result.status, "part-d" in str(result)) == ("completed", True)


@pytest.mark.parametrize(
    "refusal",
    [
        lambda: refusing(500, "Too many tokens, please wait before trying again."),
        lambda: refusing(429, "No.", {"retry-after": "Fri, 31 Dec 99999 23:59:59 GMT"}),
        lambda: httpx2.Response(
            200,
            content=as_sse(
                [
                    {
                        "type": "error",
                        "error": {
                            "type": "rate_limit_error",
                            "message": "Reduce the prompt length.",
                        },
                    }
                ]
            ),
        ),
    ],
)
async def test_a_rate_limit_in_an_odd_form_is_waited_out_for_nothing(refusal):
    model = Relay(ScriptedModel(), intercept=lambda body: len(model.bodies) < 3 and refusal())
    result = await run(model)
    assert (*ended(result), result.spent.steps) == ("completed", "done", 1)


async def test_an_outage_that_is_over_is_not_blamed_for_a_later_stop():
    result = await run(down(0, 20, status=503), Budget(steps=4))
    assert (*ended(result), result.error) == ("partial", "steps", None)


async def test_a_rate_limit_holds_back_that_model_only():
    def script(request):
        limited = request.model == "claude-opus-5-6" and not request.attempt
        return Reply(status=429, retry_after=900) if limited else None

    seconds = {}
    async with supervising(ScriptedModel(script)) as supervisor:

        async def time(name, model):
            seconds[name] = (await supervisor.run("Do it.", model=model)).spent.seconds

        async with anyio.create_task_group() as group:
            group.start_soon(time, "first", "claude-opus-5-6")
            await anyio.sleep(5)
            group.start_soon(time, "same", "claude-opus-5-6")
            group.start_soon(time, "other", "claude-haiku-5-5")
    assert seconds["other"] < 1 < 890 < min(seconds["same"], seconds["first"])


async def test_a_probe_that_is_cancelled_leaves_the_next_to_another_run():
    def script(request):
        if "first" in request.opening:
            return Reply(fault="stall") if request.attempt else Reply(status=503)
        return "done"

    async with supervising(ScriptedModel(script)) as supervisor:
        probing = await supervisor.start("The first.")
        await anyio.sleep(2)
        waiting = await supervisor.start("The second.")
        await anyio.sleep(2)
        probing.cancel()
        result = await waiting.result()
    assert (result.answer, result.spent.seconds < 3) == ("done", True)


@pytest.mark.parametrize(
    ("status", "message", "error"),
    [
        (429, "No.", {"details": {"error_code": "enforced_spend_limit_reached"}}),
        (429, "No.", {"details": {"error_code": "contract_spend_limit_reached"}}),
        (402, "No.", {"details": {"error_code": "linked_organization_spend_limit_reached"}}),
        (400, "You have reached your specified workspace API usage limits.", {}),
        (400, "Your credit balance is too low to access the Anthropic API.", {}),
        (429, "You have reached your API usage limits.", {}),
        (429, "No.", {"type": "billing_error"}),
        (429, "No.", {"code": "insufficient_quota"}),
    ],
)
async def test_the_accounts_spend_limit_ends_the_whole_run_at_once(status, message, error):
    def spent(body):
        return refusing(status, message, **error) if len(body["messages"]) > 3 else None

    scripts = by_part(a=job(5), b=[call("nap", seconds=500), "b"])
    model = Relay(ScriptedModel(scripts, plan=[part("a"), part("b")]), intercept=spent)
    result = await run(model, plan=True)
    assert (*ended(result), result.spent.seconds < 1) == ("partial", "error", True)
    assert ("spend limit" in result.error, len(model.bodies)) == (True, model.calls + 1)


async def test_a_network_that_is_down_from_the_start_is_waited_for_too():
    result = await run(down(0, 900, fault="unreachable"), plan=True)
    assert (*ended(result), result.spent.unconfirmed_usd) == ("completed", "done", 0)


@pytest.mark.parametrize("url", ["localhost:8080", "ftp://127.0.0.1", "http://127.0.0.1:99999"])
async def test_an_address_that_can_never_work_is_refused(url):
    with pytest.raises(UsageError, match="check ANTHROPIC_BASE_URL"):
        client = ScriptedModel().client().with_options(base_url=url)
        async with Supervisor(client=client, journal=":memory:"):
            pass


class TestAProxyThatRefusesToConnect:
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def proxy(self):
        def refuse():
            connection, _ = listener.accept()
            with connection:
                connection.recv(65_536)
                connection.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

        with socket.create_server(("127.0.0.1", 0)) as listener:
            threading.Thread(target=refuse, daemon=True).start()
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"

    @pytest.mark.parametrize("kind", [anthropic.DefaultAioHttpClient, httpx2.AsyncClient])
    async def test_it_costs_nothing(self, kind, proxy):
        where = {"base_url": proxy.replace("http", "https"), "http_client": kind(proxy=proxy)}
        async with (
            anthropic.AsyncAnthropic(api_key="k", **where) as client,
            Supervisor(client=client, isolation="task", journal=":memory:") as supervisor,
        ):
            started = await supervisor.start("Do it.")
            async for event in started.events():
                if event.type == "model_replied":
                    break
            started.cancel()
        assert (event.cost.usd, event.retryable, "403" in event.error) == (0, True, True)
