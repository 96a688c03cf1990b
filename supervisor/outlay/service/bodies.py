"""What requests may say, and what they are told. The OpenAPI document is made from these."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from outlay.money.bill import GROUPINGS
from outlay.money.caps import Tenant
from outlay.spec.approvals import ApprovalRequest
from outlay.spec.commands import LONGEST_TEXT
from outlay.store.records import RunRecord, Standing
from outlay_protocol.budget import LARGEST_COUNT
from outlay_protocol.result import Result
from outlay_workers.media.limits import MOST_FILES

_Text = Annotated[str, Meta(min_length=1, max_length=LONGEST_TEXT)]
_Count = Annotated[int, Meta(ge=1)]
_Seq = Annotated[int, Meta(ge=0, le=LARGEST_COUNT)]


class Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Limits(Strict, frozen=True):
    """Each is at most the server's maximum. `deadline` is seconds of running time."""

    usd: Annotated[float, Meta(gt=0)] | None = None
    tokens: _Count | None = None
    steps: _Count | None = None
    tool_calls: _Count | None = None
    deadline: Annotated[float, Meta(gt=0)] | None = None


class Upload(Strict, frozen=True):
    """A picture, a PDF or UTF-8 text. `data` is its content, in base64."""

    name: Annotated[str, Meta(min_length=1, max_length=1_000)]
    data: bytes


class NewRun(Strict, frozen=True):
    task: _Text
    budget: Limits | None = None
    plan: Annotated[bool, Meta(description="False gives it all to one worker.")] | None = None
    follows: (
        Annotated[str, Meta(description="The run whose conversation this one carries on.")] | None
    ) = None
    attachments: Annotated[list[Upload], Meta(max_length=MOST_FILES)] = []


class Cancellation(Strict, frozen=True):
    worker: str | None = None


class Instruction(Strict, frozen=True):
    text: _Text
    worker: str | None = None
    interrupt: bool = False


class Answer(Strict, frozen=True):
    """A decision. It can't edit the call's arguments, since that would be to choose a command."""

    approved: bool
    reason: Annotated[str, msgspec.Meta(max_length=10_000)] = ""
    always: bool = False


class Resumption(Strict, frozen=True):
    """The budget's parts are new totals, which include what has been spent."""

    budget: Limits | None = None


class Page(Strict, frozen=True):
    limit: Annotated[int, Meta(ge=1, le=1_000)] = 100
    before: Annotated[
        float, Meta(ge=0, le=LARGEST_COUNT, description="The `created` of the last run seen.")
    ] = LARGEST_COUNT
    status: Annotated[list[Standing], Meta(description="Repeated, or with commas.")] = []
    q: Annotated[str, Meta(max_length=1_000, description="Words of the task.")] = ""


class Since(Strict, frozen=True):
    after: _Seq = 0


class StreamOptions(Strict, frozen=True):
    text: Annotated[
        bool, Meta(description="Also send the answer as `text` and `text_withdrawn` events.")
    ] = False


class DiffOptions(Strict, frozen=True):
    binary: Annotated[
        bool, Meta(description="False only names binary files, for a patch that is to be read.")
    ] = True


class UsageQuery(Strict, frozen=True):
    by: Annotated[
        list[Annotated[str, Meta(extra_json_schema={"enum": list(GROUPINGS)})]],
        Meta(description="Repeated, or with commas. Unless stated: tenant, model and day."),
    ] = []
    since: (
        Annotated[str, Meta(description="The first UTC day.", extra_json_schema={"format": "date"})]
        | None
    ) = None
    format: Literal["json", "csv"] | None = None


class FormatHeaders(msgspec.Struct, frozen=True):
    accept: str = msgspec.field(default="", name="Accept")


class StartHeaders(msgspec.Struct, frozen=True):
    key: Annotated[str, Meta(min_length=1, max_length=255)] | None = msgspec.field(
        default=None, name="Idempotency-Key"
    )
    traceparent: str | None = None
    tracestate: str | None = None


class StreamHeaders(msgspec.Struct, frozen=True):
    after: _Seq = msgspec.field(default=0, name="Last-Event-ID")


class Advice(msgspec.Struct, frozen=True):
    """What a resume needs if it is to get any further, in words and as data."""

    message: str
    budget: dict[str, float] | None = None
    """A new total to resume with, within the server's maximum."""
    needs_operator: bool = False
    """The tenant's cap or the server's maximum is in the way."""
    resets_at: float | None = None
    """If the cap is in the way, when it starts afresh, in Unix time."""


class RunDetail(RunRecord, frozen=True):
    """`result` is null until the run has ended. `approvals` await a decision."""

    result: Result | None
    approvals: list[ApprovalRequest]
    trace_url: str
    follows: str | None
    advice: Advice | None
    """Null unless a limit keeps the run from going on."""


class ChangedFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """`bytes` is its size as the run left it. `unavailable` says why it can't be downloaded, if
    the run didn't delete it.
    """

    path: str
    change: Literal["added", "changed", "deleted"]
    bytes: int
    unavailable: str | None = None


class TenantDetail(Tenant, frozen=True, kw_only=True):
    """`resets_at` is when the next UTC day or month begins, in Unix time."""

    resets_at: float


class Health(msgspec.Struct, frozen=True):
    status: Literal["ok"]


class Problem(msgspec.Struct, frozen=True, omit_defaults=True):
    error: str
    field: str | None = None
