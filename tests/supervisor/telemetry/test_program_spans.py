import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from outlay import Budget
from outlay.testing import ScriptedModel, call
from support.outside import MODEL, converse
from support.rig import supervising

AGENT, PARENT = "x-claude-code-agent-id", "x-claude-code-parent-agent-id"


async def test_overlapping_turns_are_spans_under_the_sub_agents_that_took_them():
    model = ScriptedModel([call("lookup", query="q"), "Done."], latency=0.01)
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    async with (
        supervising(model, tracer_provider=provider) as supervisor,
        supervisor.account(Budget(usd=5)) as account,
    ):
        await anyio.amap(
            lambda headers: converse(account.client, "Go.", extra_headers=headers),
            [{}, {AGENT: "x"}, {AGENT: "y", PARENT: "x"}, {AGENT: "z", PARENT: "y"}],
        )
    spans = {span.context.span_id: span for span in exporter.get_finished_spans()}

    def path(span):
        name = span.name.replace("invoke_agent ", "").rstrip("0123456789 ")
        return [*path(spans[span.parent.span_id]), name] if span.parent else []

    chats = [span for span in spans.values() if span.name == f"chat {MODEL}"]
    tools = [span for span in spans.values() if span.name == "execute_tool lookup"]
    nested = [["main", *agents, "turn"] for agents in ("", "x", "xy", "xyz")]
    assert sorted(path(span)[:-1] for span in tools) == nested
    assert sorted(path(span)[:-1] for span in chats) == sorted(nested * 2)
    turns = [spans[span.parent.span_id] for span in chats]
    assert len({turn.name for turn in turns}) == model.calls
    assert sum(turn.attributes["outlay.cost.usd"] for turn in turns) == pytest.approx(model.usd)
