"""What each request does. Its run or approval is already known to be the caller's."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import anyio.to_thread
import msgspec
from opentelemetry import context, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.responses import Response

from outlay import events, web
from outlay.errors import Busy, Conflict, Invalid
from outlay.money import bill, bill_text
from outlay.money.caps import next_reset
from outlay.service import advice, bodies, refusals, work
from outlay.service.bodies import RunDetail
from outlay.service.csv_response import Csv
from outlay.service.downloads import Download, Patch
from outlay.service.frames import UNENDED, relay, start_of
from outlay.service.limits import within
from outlay.service.operations import Caller, Operations, Service
from outlay.service.public_text import public
from outlay.service.responses import as_json
from outlay.service.streams import EventStream
from outlay.spec.approvals import ApprovalRequest, Decision
from outlay.spec.commands import check_text
from outlay.spec.settings import RunOptions
from outlay.store.records import RunRecord
from outlay.telemetry.providers import trace_link
from outlay_protocol.attachments import Attachment
from outlay_protocol.budget import Budget
from outlay_protocol.errors import UsageError
from outlay_workers.media.reading import read_all

OPERATIONS = Operations()
_LISTED_OF_A_TASK = 1_000


@OPERATIONS.add("POST", "/runs", 201, 404, 409, 429, returns=RunDetail)
async def start_run(
    service: Service, caller: Caller, body: bodies.NewRun, headers: bodies.StartHeaders
) -> Response:
    """Start a run. A repeat of an Idempotency-Key gets the first request's run, with 200."""
    journal, key, follows = service.journal, headers.key, body.follows
    with refusals.blaming("task"):
        task = check_text("task", body.task)
    budget = within(service.max_budget, body.budget, Budget(), service.supervisor.limits)
    usual_plan = service.supervisor.settings.plan if follows is None else False
    plan = usual_plan if body.plan is None else body.plan
    attachments = await _converted(service, body.attachments)
    # Before starting, so that a repeat is answered even while the queue is full.
    if not (key and (earlier := await journal.with_key(caller.tenant, key))):
        if follows is not None:
            await _check_followable(service, caller, follows)
        folder = service.workspaces.of(caller.tenant, journal.path)
        options = RunOptions(dir=folder, plan=plan, follows=follows, attachments=attachments)
        try:
            with _under_parent(headers), refusals.of_a_start(service.maximum):
                run = await service.supervisor.start(
                    task, budget, tenant=caller.tenant, idempotency_key=key, **options
                )
        except Conflict:
            if not (key and (earlier := await journal.with_key(caller.tenant, key))):
                raise
        else:
            location = quote(f"{caller.root_path}/runs/{run.id}")
            return as_json(await _detail(service, run.id), 201, {"Location": location})
    first = await _started(service, earlier.run_id)
    masked = [journal.redactor.scrubbed(each)[0] for each in attachments]
    asked = journal.redactor.text(task), budget, plan, follows, masked
    if asked != (first.task, first.budget, first.settings.plan, first.follows, first.attachments):
        raise Invalid("This Idempotency-Key was used for another request.", "Idempotency-Key")
    return as_json(await _detail(service, earlier.run_id))


@OPERATIONS.add("GET", "/runs")
async def list_runs(service: Service, caller: Caller, query: bodies.Page) -> list[RunRecord]:
    """List the tenant's runs, newest first, with the first 1,000 characters of each task."""
    return await service.journal.runs(
        tenant=caller.tenant,
        limit=query.limit,
        before=query.before,
        status=query.status,
        search=query.q,
        longest_task=_LISTED_OF_A_TASK,
    )


@OPERATIONS.add("GET", "/runs/{run_id}")
async def get_run(service: Service, caller: Caller, run_id: str) -> RunDetail:
    """Get a run, with its result once it has ended."""
    return await _detail(service, run_id)


@OPERATIONS.add("GET", "/runs/{run_id}/view")
async def view_run(service: Service, caller: Caller, run_id: str, query: bodies.Since) -> Any:
    """Get what the web page draws. Its shape is not a stable interface."""
    return await web.view(service.journal, run_id, query.after, public)


@OPERATIONS.add("GET", "/runs/{run_id}/events")
async def follow_run(
    service: Service,
    caller: Caller,
    run_id: str,
    query: bodies.StreamOptions,
    headers: bodies.StreamHeaders,
) -> EventStream:
    """Follow a run's events. The stream closes once the run isn't running."""
    still_allowed = functools.partial(service.journal.tokens.tenant_of, caller.token)
    started = await start_of(service.journal, run_id, headers.after)
    relayed = functools.partial(relay, service.supervisor, started, headers.after, query.text)
    return EventStream(relayed, service.streams, still_allowed)


@OPERATIONS.add("GET", "/runs/{run_id}/diff", 409)
async def get_diff(
    service: Service, caller: Caller, run_id: str, query: bodies.DiffOptions
) -> Patch:
    """Get what the run has changed so far, as a patch for `git apply`."""
    export = (await work.of(service, run_id)).patch(binary=query.binary)
    return Patch(await service.downloads.ready(export, caller.tenant), f"{run_id}.patch")


@OPERATIONS.add("GET", "/runs/{run_id}/files", 409)
async def list_files(service: Service, caller: Caller, run_id: str) -> list[bodies.ChangedFile]:
    """List the files that the run has added, changed or deleted so far."""
    return (await work.of(service, run_id)).files()


@OPERATIONS.add("GET", "/runs/{run_id}/files/{path}", 409)
async def get_file(service: Service, caller: Caller, run_id: str, path: str) -> Download:
    """Download one of those files, as the run left it."""
    export = (await work.of(service, run_id)).file(path)
    return Download(await service.downloads.ready(export, caller.tenant), path.rpartition("/")[2])


@OPERATIONS.add("POST", "/runs/{run_id}/cancel", 409)
async def cancel_run(
    service: Service, caller: Caller, run_id: str, body: bodies.Cancellation
) -> RunDetail:
    """Stop a run, or one of its workers, within a moment."""
    with refusals.blaming("worker"):
        await service.supervisor.cancel(run_id, body.worker)
    return await _detail(service, run_id)


@OPERATIONS.add("POST", "/runs/{run_id}/steer", 409)
async def steer_run(
    service: Service, caller: Caller, run_id: str, body: bodies.Instruction
) -> RunDetail:
    """Give a run's workers an instruction, at their next turn."""
    with refusals.blaming("text"):
        text = check_text("instruction", body.text)
    with refusals.blaming("worker"):
        await service.supervisor.steer(run_id, text, worker=body.worker, interrupt=body.interrupt)
    return await _detail(service, run_id)


@OPERATIONS.add("POST", "/runs/{run_id}/resume", 409, 429)
async def resume_run(
    service: Service, caller: Caller, run_id: str, body: bodies.Resumption
) -> RunDetail:
    """Carry on with a run that stopped short. If it can get no further, `advice` says why."""
    in_the_way = await _resume(service, run_id, body.budget)
    detail = await _detail(service, run_id)
    return msgspec.structs.replace(detail, advice=detail.advice or in_the_way)


@OPERATIONS.add("GET", "/approvals")
async def list_approvals(service: Service, caller: Caller) -> list[ApprovalRequest]:
    """List the calls that await a decision, newest first."""
    return await service.supervisor.approvals(tenant=caller.tenant)


@OPERATIONS.add("POST", "/approvals/{approval_id}", 409)
async def decide(
    service: Service, caller: Caller, approval_id: str, body: bodies.Answer
) -> RunDetail:
    """Approve or deny a call. Only the first decision counts."""
    decision = Decision(body.approved, body.reason, always=body.always)
    run_id = await service.supervisor.decide(approval_id, decision, tenant=caller.tenant)
    record = await service.journal.record(run_id)
    if record.status == "waiting" and not record.service:  # A named supervisor does this itself.
        with suppress(UsageError, Busy):  # The decision stands, and the run's status tells.
            await _resume(service, run_id, None)
    return await _detail(service, run_id)


@OPERATIONS.add("GET", "/tenant")
async def get_tenant(service: Service, caller: Caller) -> bodies.TenantDetail:
    """Get the tenant's limits, and its spend in the current day or month."""
    tenant = await service.tenant(caller.tenant)
    return bodies.TenantDetail(**msgspec.structs.asdict(tenant), resets_at=next_reset(tenant.per))


@OPERATIONS.add("GET", "/usage")
async def get_usage(
    service: Service, caller: Caller, query: bodies.UsageQuery, headers: bodies.FormatHeaders
) -> list[bill.UsageRow] | Csv:
    """Get what the tenant has spent, pruned runs included."""
    with refusals.blaming("by"):
        by = bill.groupings(query.by)
    with refusals.blaming("since"):
        since = bill.first_day(query.since)
    rows = await service.journal.usage(by=by, since=since, tenant=caller.tenant)
    as_csv = query.format == "csv" if query.format else Csv.is_first_in(headers.accept)
    return Csv(bill_text.as_csv(rows, by)) if as_csv else rows


@OPERATIONS.add("GET", "/health")
async def health(service: Service) -> bodies.Health:
    """Check that the supervisor is open and its journal answers."""
    await service.journal.check()
    return bodies.Health("ok")


async def _converted(service: Service, uploads: list[bodies.Upload]) -> list[Attachment]:
    """As a run stores them, which is all that a repeated request can be compared with."""
    if not uploads:
        return []
    files = [(upload.name, upload.data) for upload in uploads]
    with refusals.blaming("attachments"):
        return await anyio.to_thread.run_sync(read_all, files, limiter=service.converting)


async def _check_followable(service: Service, caller: Caller, run_id: str) -> None:
    await service.journal.record(run_id, tenant=caller.tenant)
    # A follow-up inherits the run's own options, as a resume does.
    service.check_in_workspace(await service.journal.state(run_id), "follow it")


async def _resume(
    service: Service, run_id: str, limits: bodies.Limits | None
) -> bodies.Advice | None:
    """Returns what will only stop it again, if anything."""
    state = await service.journal.state(run_id)
    service.check_in_workspace(state, "resume it")
    budget = within(service.max_budget, limits, state.budget, service.supervisor.limits)
    in_the_way = await advice.on_resume(service, state, budget)
    with refusals.of_a_resume(state, budget, service.maximum):
        await service.supervisor.reopen(run_id, budget)
    return in_the_way


async def _detail(service: Service, run_id: str) -> RunDetail:
    journal = service.journal
    record = await journal.record(run_id)
    result = None if record.status in UNENDED else await journal.result(run_id)
    started = await _started(service, run_id)
    return RunDetail(
        **msgspec.structs.asdict(record),
        result=result and public(result),
        approvals=await journal.mail.approvals(run_id=run_id),
        trace_url=trace_link(started.trace_id),
        follows=started.follows,
        advice=await advice.on_stop(service, record, result) if result else None,
    )


async def _started(service: Service, run_id: str) -> events.RunStarted:
    if run := service.supervisor.running(run_id):
        return run.state.started
    match await service.journal.page(run_id, 0, most=1):
        case [events.RunStarted() as started]:
            return started
    return (await service.journal.state(run_id)).started  # It says if that is pruning or damage.


@contextmanager
def _under_parent(headers: bodies.StartHeaders) -> Iterator[None]:
    carrier = {name: value for name, value in msgspec.to_builtins(headers).items() if value}
    incoming = TraceContextTextMapPropagator().extract(carrier, context.get_current())
    theirs, ours = (trace.get_current_span(c).get_span_context() for c in (incoming, None))
    # An application that traces its requests has a nearer parent in the same trace.
    token = context.attach(context.get_current() if ours.trace_id == theirs.trace_id else incoming)
    try:
        yield
    finally:
        context.detach(token)
