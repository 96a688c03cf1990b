"""Outlay, with its journal on disk and its spans recorded."""

import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from benchmarks.contenders.outlay_tools import hang, lookup
from benchmarks.trial import MODEL, Solve, Trial
from outlay import Budget, Supervisor

_AMPLE_USD = 100
_AMPLE_STEPS = 10_000


class _Discard(SpanExporter):
    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return SpanExportResult.SUCCESS


@asynccontextmanager
async def start(trial: Trial) -> AsyncIterator[Solve]:
    async def solve(task: str) -> str:
        result = await supervisor.run(task, budget, **options)
        if result.status == "failed":
            raise RuntimeError(result.error)
        if result.stop_reason not in ("done", "usd"):
            print(f"    {task} stopped early: {result.stop_reason} {result.error or ''}")
        return result.answer

    if trial.defaults:
        budget, options = Budget(), dict[str, Any]()
        async with Supervisor(tools=[lookup]) as supervisor:
            yield solve
        return

    budget = Budget(usd=trial.cap_usd or _AMPLE_USD, steps=_AMPLE_STEPS)
    options = {"plan": bool(trial.job.parts), "verify": False}
    crowd = {"max_workers": trial.runs, "max_runs": trial.runs} if trial.at_once else {}
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(_Discard()))
    async with Supervisor(
        model=MODEL,
        tools=[lookup, hang] if trial.job.hangs else [lookup],
        isolation="task" if trial.at_once else "process",
        journal=trial.journal or Path(tempfile.mkdtemp(dir=Path.cwd()), "journal.db"),
        tracer_provider=provider,
        **crowd,
    ) as supervisor:
        await supervisor.tenants.set("default", usd=trial.tenant_cap)
        yield solve
    provider.shutdown()
