"""Validates and runs the calls of one assignment."""

import dataclasses
import functools
import hashlib
import inspect
import traceback
from collections import ChainMap
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any, cast

import anyio
import anyio.to_thread
import msgspec

from outlay_protocol.attachments import Attachment
from outlay_protocol.envelope import Envelope
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import Call, Endpoint, Finished, Intent, Shields
from outlay_protocol.text import well_formed
from outlay_workers import replies, typed
from outlay_workers.contract import (
    InvalidArguments,
    NotFound,
    Preview,
    ToolContext,
    ToolError,
    ToolResult,
)
from outlay_workers.media.reading import read_all
from outlay_workers.model_access import ModelAccess
from outlay_workers.tools import AnyTool

_CUT_RESULTS_KEPT = 4
_LONGEST_TRACEBACK = 20_000


class _Prepared(msgspec.Struct, frozen=True):
    tool: AnyTool
    arguments: dict[str, Any]
    summary: str
    fingerprint: str
    start: int
    preview: Preview
    kept: Envelope | None
    """The earlier result that this call reads on in."""
    key: str


class Toolbox:
    def __init__(self, tools: Mapping[str, AnyTool], context: ToolContext) -> None:
        self._tools, self.context = tools, context
        self._prepared: dict[str, _Prepared] = {}
        self._cut: dict[str, Envelope] = {}

    def prepare(self, call: Call) -> Intent:
        """Validate a call and describe it, with no effect on anything."""
        try:
            return self._prepare(call, _decode(call.arguments))
        except Exception as error:
            refusal = replies.raised(_summary_as_given(call), error).encode()
            return Intent(call.id, refusal=refusal, traceback=_traceback_of(error))

    async def run(
        self, call_id: str, shields: Shields | None = None, endpoint: Endpoint | None = None
    ) -> Finished:
        """Run a prepared call. Its result comes whole or not at all."""
        call = self._prepared.pop(call_id)
        seen: dict[str, str] = {}
        charges = [0] if call.kept else []
        attachments: list[Attachment] = []
        trace = None
        if (whole := call.kept) is None:
            try:
                result = replies.as_result(
                    await self._invoke(call, seen, shields, charges, endpoint)
                )
                attachments = await _attachments_of(result) if result.attachments else []
                whole = replies.returned(call.summary, result)
            except (Exception, SystemExit) as error:
                whole, trace = replies.raised(call.summary, error), _traceback_of(error)
        self.context.seen.update(seen)
        self._cut.pop(call.fingerprint, None)
        if call.start or len(whole.data) > replies.LARGEST_DATA:
            self._cut[call.fingerprint] = whole
            if len(self._cut) > _CUT_RESULTS_KEPT:
                del self._cut[next(iter(self._cut))]
            whole = replies.page(whole, call.start)
        charged = sum(charges) if charges else None
        return Finished(call_id, whole.encode(), seen, attachments, charged, trace)

    def _prepare(self, call: Call, given: dict[str, Any]) -> Intent:
        if (tool := self._tools.get(call.tool)) is None:
            raise NotFound(f"This worker was not started with the tool `{call.tool}`.")
        own = replies.READ_ON in tool.spec.input_schema.get("properties", ())
        start = 0 if own else given.pop(replies.READ_ON, 0)
        if type(start) is not int or start < 0:
            raise InvalidArguments(**{replies.READ_ON: "must be the number given in the hint"})
        arguments = tool.parameters.parse(given)
        named = SimpleNamespace(**arguments)
        if tool.validate:
            tool.validate(named)
        fingerprint = _fingerprint(
            tool.name, tool.normalise(named) if tool.normalise else arguments
        )
        kept = self._cut.get(fingerprint) if start else None
        if start and tool.spec.effect != "read" and kept is None:
            raise NotFound("The rest of that result is no longer kept.")
        if tool.preview:
            preview = tool.preview(self.context, named)
        else:
            preview = Preview(_first_argument(tool, arguments))
        summary = replies.summarise(tool.name, arguments)
        self._prepared[call.id] = _Prepared(
            tool, arguments, summary, fingerprint, start, preview, kept, call.key
        )
        subject = well_formed(preview.subject)
        ask = None if kept else _must_ask(tool, named)
        if start:
            return Intent(call.id, f"{fingerprint}+{start}", subject, reads_on=True, ask=ask)
        return Intent(
            call.id, fingerprint, subject, preview.change, confinement=preview.confinement, ask=ask
        )

    async def _invoke(
        self,
        call: _Prepared,
        seen: dict[str, str],
        shields: Shields | None,
        charges: list[int],
        endpoint: Endpoint | None,
    ) -> Any:
        function = functools.partial(call.tool.function, **call.arguments)
        if (kind := call.tool.parameters.context_type) is None:
            return await _value_of(function)
        # Writes land in `seen`, so that only what this call saw is reported.
        layered = cast(dict[str, str], ChainMap(seen, self.context.seen))
        context = dataclasses.replace(
            self.context,
            seen=layered,
            preview=call.preview,
            shields=shields,
            data=typed.from_json(self.context.caller.data, kind),
            call_id=call.key,
            charges=charges if call.tool.spec.max_usd else None,
            model=ModelAccess(endpoint, is_async=_is_async(call.tool.function)),
        )
        async with aclosing(context.model):
            return await _value_of(functools.partial(function, context))


async def _value_of(function: Callable[[], Any]) -> Any:
    value = await call_without_blocking(function)
    if isinstance(value, AsyncIterator):
        return [item async for item in value]
    # A generator does its work only now, and may block as its function might have.
    if isinstance(value, Iterator):
        return await call_without_blocking(lambda: list(value))
    return value


async def call_without_blocking(function: Callable[[], Any]) -> Any:
    """Await an async function, or run any other in a thread that a cancellation leaves behind."""
    if inspect.iscoroutinefunction(function):
        return await function()
    # The shared limiter would let a few dozen blocked tools hold up every other thread.
    alone = anyio.CapacityLimiter(1)
    value = await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=alone)
    return await value if inspect.isawaitable(value) else value


def _is_async(function: Callable[..., Any]) -> bool:
    inner = inspect.unwrap(function)
    return any(
        inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in (function, inner)
    )


async def _attachments_of(result: ToolResult) -> list[Attachment]:
    """The call has done its work, and must not seem to have failed for want of these."""
    try:
        read = functools.partial(read_all, result.attachments)
        return list(await call_without_blocking(read))
    except UsageError as error:
        return [Attachment("nothing", [f"What it attached can't be shown. {error}"])]


def _must_ask(tool: AnyTool, call: SimpleNamespace) -> bool | None:
    if not callable(tool.ask):
        return tool.ask
    said = tool.ask(call)
    return said is None or bool(said)  # A function that forgot a case has not waived it.


def _traceback_of(error: BaseException) -> str | None:
    """Only for what the tool's author did not mean to raise."""
    if isinstance(error, ToolError | InvalidArguments):
        return None
    return well_formed("".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:])


def _decode(arguments: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(arguments, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise InvalidArguments(arguments=f"must be one JSON object: {error}") from error


def _summary_as_given(call: Call) -> str:
    try:
        return replies.summarise(call.tool, _decode(call.arguments))
    except Exception:
        return call.tool


def _fingerprint(tool: str, meaning: object) -> str:
    plain = msgspec.to_builtins(meaning, enc_hook=_comparable, str_keys=True, order="deterministic")
    canonical = msgspec.json.encode([tool, plain], order="sorted")
    return hashlib.blake2b(canonical, digest_size=12).hexdigest()


def _comparable(value: Any) -> Any:
    """A repr may leave fields out, and masks secrets."""
    if hasattr(value, "get_secret_value"):
        return value.get_secret_value()
    return dict(value) if hasattr(value, "model_dump") else repr(value)


def _first_argument(tool: AnyTool, arguments: dict[str, Any]) -> str:
    value = arguments.get(next(iter(tool.spec.input_schema.get("properties", ())), ""), "")
    return value if isinstance(value, str) else replies.to_json(value).decode()
