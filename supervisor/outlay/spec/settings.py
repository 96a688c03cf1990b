"""How a run is to be carried out. These are saved with it, and a resume uses them again."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec

from outlay.money.prices import Price
from outlay.spec.plan import Plan
from outlay_protocol.errors import UsageError

DEFAULT_MODEL = "claude-sonnet-5-6"
DEFAULT_TENANT = "default"
ANY_MODEL = "*"

Autonomy = Literal["read", "ask", "write", "full"]
Effort = Literal["low", "medium", "high", "xhigh", "max"]
Check = Callable[[Any], bool | str | Awaitable[bool | str]]
"""Gets the answer (or the typed output). Returns True, or False or the reason that it fails."""

_Seconds = Annotated[float, msgspec.Meta(gt=0, le=10**9)]


class Options(TypedDict, total=False):
    """Given to a `Supervisor` for all its runs, or to one run. See `Settings` for the defaults."""

    model: str
    worker_model: str | None
    effort: Effort | None
    prices: Mapping[str, Price]
    context_window: int | None
    stream_timeout: float
    workers: int
    dir: str | Path
    plan: bool | Plan
    plan_only: bool
    review_plan: bool
    delegate: bool
    autonomy: Autonomy
    allow: Sequence[str]
    deny: Sequence[str]
    approval_timeout: float
    checks: Sequence[str | Check]
    verify: bool
    output: Any


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: str = DEFAULT_MODEL
    worker_model: str | None = None
    effort: Effort | None = None
    prices: dict[str, Price] = {}
    context_window: Annotated[int, msgspec.Meta(ge=2_000)] | None = None
    stream_timeout: _Seconds = 300.0
    workers: Annotated[int, msgspec.Meta(ge=1)] = 4
    dir: str = "."
    plan: bool | Plan = True
    plan_only: bool = False
    review_plan: bool = False
    delegate: bool = True
    autonomy: Autonomy = "write"
    allow: list[str] = []
    deny: list[str] = []
    approval_timeout: _Seconds = 24 * 3600.0
    checks: list[str] = []
    verify: bool = True
    # Code can't be saved. These record that a resume must bring it.
    python_checks: list[str] = []
    output_schema: dict[str, Any] | None = None
    mcp_file: str | None = None
    nats: dict[str, str | float] | None = None
    """How NATS was reached, less the credentials in its URL."""

    def price_of(self, model: str) -> Price | None:
        return self.prices.get(model) or self.prices.get(ANY_MODEL)

    def updated(self, options: Options) -> "Settings":
        """These settings with `options` laid over them, validated."""
        if unknown := options.keys() - Options.__annotations__.keys():
            raise UsageError(f"There is no option {min(unknown)!r}.")
        changes: dict[str, Any] = dict(options)
        folder = Path(os.path.expanduser(changes.get("dir", self.dir))).resolve()  # noqa: PTH111
        if not folder.is_dir():
            raise UsageError(f"The workspace {folder} is not a folder: create it, or name another.")
        changes["dir"] = str(folder)
        try:
            if not isinstance(checks := changes.get("checks", ""), str):
                changes["checks"] = [check for check in checks if not callable(check)]
                changes["python_checks"] = [name_of(c) for c in checks if callable(c)]
            if "output" in changes:
                kind = changes.pop("output")
                changes["output_schema"] = kind and msgspec.json.schema(kind)
            plain = msgspec.json.encode(msgspec.structs.asdict(self) | changes)
            return msgspec.json.decode(plain, type=Settings)
        except (msgspec.ValidationError, TypeError, UnicodeError) as error:
            raise UsageError(f"A bad option: {error}.".replace("$.", "")) from error

    def resumed_with(self, options: Options) -> "Settings":
        """As `updated`, but no saved rule, check or price lapses because another is given."""
        new = self.updated(options)
        both = {
            name: list(dict.fromkeys([*getattr(self, name), *getattr(new, name)]))
            for name in ("allow", "deny", "checks", "python_checks")
        }
        return msgspec.structs.replace(new, prices=self.prices | new.prices, **both)


def name_of(check: Check) -> str:
    return getattr(check, "__name__", type(check).__name__)
