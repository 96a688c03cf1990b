import asyncio
import logging

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from outlay import Budget, Decision
from outlay.telemetry.spans import CONTENT_SWITCH
from outlay.testing import Reply, ScriptedModel, call
from support.rig import (
    by_part,
    job,
    lookup,
    nap,
    part,
    recorded,
    run,
    runaway,
    supervising,
)

pytestmark = pytest.mark.virtual_time


class Recording(SimpleSpanProcessor):
    def __init__(self):
        super().__init__(InMemorySpanExporter())
        self.started = 0
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(self)

    def on_start(self, span, parent_context=None):
        self.started += 1

    @property
    def spans(self):
        spans = self.span_exporter.get_finished_spans()
        assert len(spans) == self.started, "a span was never ended"
        assert len({span.context.trace_id for span in spans}) == 1
        return spans

    def paths(self):
        by_id = {span.context.span_id: span for span in self.spans}

        def path(span):
            return f"{path(by_id[span.parent.span_id])} > {span.name}" if span.parent else span.name

        return {path(span).replace("invoke_workflow outlay > ", ""): span for span in self.spans}


async def test_every_turn_is_a_span_under_its_worker():
    hang, _ = recorded("hang", "read", seconds=99, timeout=1)
    scripts = by_part(a=[call("hang", text="SECRET"), "SECRET"], b=runaway("SECRET"))
    model, recording = ScriptedModel(scripts, plan=[part("a"), part("b", "a")]), Recording()
    options = {"tools": [lookup, hang], "plan": True, "tracer_provider": recording.provider}
    result = await run(model, Budget(steps=12), "SECRET", **options)
    paths, chat = recording.paths(), "chat claude-sonnet-5-6"
    assert paths.keys() >= {
        f"plan planner > turn 1 > {chat}",
        "invoke_agent a > turn 1 > execute_tool hang",
        f"invoke_agent a > turn 2 > {chat}",
        f"invoke_agent closer > turn 1 > {chat}",
    }
    chats = [span for span in recording.spans if span.name == chat]
    turns = [span for span in recording.spans if span.name.startswith("turn")]
    assert len(chats) == len(turns) == model.calls
    assert sum(turn.attributes["outlay.cost.usd"] for turn in turns) == pytest.approx(model.usd)
    assert len({span.attributes["outlay.request.id"] for span in chats}) == len(chats)
    assert all("outlay.remaining.usd" in turn.attributes for turn in turns)
    counts = ("gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens")
    assert sum(span.attributes[count] for span in chats for count in counts) == model.tokens
    names = {event.name for span in recording.spans for event in span.events}
    assert names >= {"allocate", "borrow", "reclaim", "kill"}
    assert (
        paths["invoke_agent a > turn 1 > execute_tool hang"].attributes["error.type"] == "timeout"
    )
    assert f"{chats[0].context.trace_id:032x}" == result.trace_id
    assert not any("SECRET" in span.to_json() for span in recording.spans)


async def test_content_is_recorded_when_asked_for(monkeypatch):
    monkeypatch.setenv(CONTENT_SWITCH, "true")
    recording = Recording()
    await run(ScriptedModel({"Do": job(1)}), tracer_provider=recording.provider)
    recorded_text = "".join(span.to_json() for span in recording.spans)
    assert all(text in recorded_text for text in ("Do the task.", "fact about k 0", "answer k"))


async def test_retries_share_a_turn_and_the_wrap_up_is_one():
    def script(request):
        return job(9)(request) if request.attempt or request.turn else Reply(status=529)

    recording = Recording()
    await run(ScriptedModel({"Do": script}), Budget(steps=3), tracer_provider=recording.provider)
    turns = [span for span in recording.spans if span.name.startswith("turn")]
    assert [turn.attributes["outlay.purpose"] for turn in turns] == ["work", "work", "wrap_up"]
    assert sum(span.name.startswith("chat") for span in recording.spans) == 4


async def test_it_joins_the_current_span_and_a_resume_continues_the_trace():
    send, _ = recorded("send", "irreversible")
    model, recording = ScriptedModel([call("send", text="hi"), "done"]), Recording()
    async with supervising(model, [send], tracer_provider=recording.provider) as supervisor:
        with recording.provider.get_tracer("app").start_as_current_span("request"):
            first = await supervisor.run("Do it.")
        await supervisor.decide(f"{first.run_id}-1", Decision(True))
        await supervisor.resume(first.run_id)
    resumed = recording.paths()["request > invoke_agent main > turn 1 > execute_tool send"]
    assert resumed.status.is_ok
    events = {event.name: event for span in recording.spans for event in span.events}
    assert "approval_requested" in events
    assert events["approval_decided"].attributes["outlay.approved"]


async def test_alerts_kills_and_spend_are_counted_and_logged(caplog):
    hang, _ = recorded("hang", "read", seconds=99, timeout=1)
    look, reader = call("lookup", query="a"), InMemoryMetricReader()
    model = ScriptedModel([call("hang", text="x"), look, look, call("lookup", query="b")])
    await run(model, Budget(steps=5), tools=[lookup, hang], meter_provider=MeterProvider([reader]))
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    totals = {m.name: sum(point.value for point in m.data.data_points) for m in scope.metrics}
    assert totals == {
        "outlay.cost": pytest.approx(model.usd),
        "outlay.tokens": model.tokens,
        "outlay.turns": 5,
        "outlay.kills": 1,
        "outlay.duplicates_blocked": 1,
        "outlay.alerts": 2,
        "outlay.runs": 1,
    }
    lines = [
        r.message for r in caplog.records if (r.name, r.levelno) == ("outlay", logging.WARNING)
    ]
    for line, words in zip(lines, ["was killed", "80% of its steps", "ran out"], strict=True):
        assert words in line


@pytest.mark.parametrize("slow", [call("nap", seconds=99), Reply("late", delay=99)])
def test_a_run_that_asyncio_times_out_loses_no_span(slow, caplog):
    model, recording = ScriptedModel([call("lookup", query="a"), slow]), Recording()

    async def impatient():
        async with supervising(model, [lookup, nap], tracer_provider=recording.provider) as s:
            running = asyncio.ensure_future(s.run("Do it."))
            while model.calls < 2:
                await asyncio.sleep(0.01)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(running, 0.1)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(impatient())
    paths = recording.paths()
    assert "invoke_agent main > turn 2 > chat claude-sonnet-5-6" in paths
    for name in ("invoke_workflow outlay", "invoke_agent main"):
        assert paths[name].attributes["outlay.stop_reason"] == "cancelled"
        assert paths[name].attributes["outlay.spent.usd"] >= model.usd
    assert not caplog.records
