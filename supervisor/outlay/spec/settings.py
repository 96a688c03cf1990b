"""How a run is to be carried out. These are saved with it, and a resume uses them again.

Each option is declared once, as a field of `Settings`. Its check, its default, its flag and its
line in `--help` all come from there.
"""

import functools
import os
import re
import zlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict

import msgspec
from msgspec import Meta
from typing_extensions import TypeForm

from outlay.model.abilities import Effort
from outlay.money.prices import Price
from outlay.spec.agents import Agent
from outlay.spec.commands import LONGEST_TEXT
from outlay.spec.outputs import name_of_type
from outlay.spec.plan import Plan
from outlay_protocol.errors import UsageError
from outlay_protocol.result import Output
from outlay_protocol.text import shorten
from outlay_workers import typed
from outlay_workers.contract import Attachable

DEFAULT_MODEL = "claude-sonnet-5-6"
DEFAULT_TENANT = "default"
ANY_MODEL = "*"
_AGENT_NAME = re.compile(r"[\w -]{1,64}")

Autonomy = Literal["read", "ask", "write", "full"]
Check = Callable[[Any], bool | str | Awaitable[bool | str]]
"""Gets the answer (or the typed output). Returns True, or False or the reason that it fails."""

Seconds = Annotated[float, Meta(gt=0, le=10**9)]


def _flag(group: str, says: str, metavar: str | None = None, name: str | None = None) -> Meta:
    """The option is also a flag of the commands that take `group`."""
    return Meta(description=says, extra={"group": group, "metavar": metavar, "name": name})


class Settings(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: Annotated[str, _flag("models", "The model.", "ID")] = DEFAULT_MODEL
    worker_model: Annotated[
        str | None, _flag("models", "Another model, for the workers alone.", "ID")
    ] = None
    fallback: Annotated[
        list[str], _flag("models", "Go on with this if a model is overloaded or too dear.", "ID")
    ] = []
    effort: Annotated[Effort | None, _flag("models", "How hard the model thinks.")] = None
    instructions: Annotated[str, Meta(max_length=LONGEST_TEXT)] = ""
    agents: dict[str, Agent] = {}
    context: Any = None
    """As plain JSON. Each tool reads it as the type that it asks for."""
    prices: dict[str, Price] = {}
    context_window: Annotated[
        Annotated[int, Meta(ge=2_000)] | None,
        _flag("models", "In tokens, for a model that isn't listed."),
    ] = None
    stream_timeout: Annotated[Seconds, _flag("models", "Longest silence.")] = 300.0
    workers: Annotated[int, Meta(ge=1), _flag("work", "How many work at once.")] = 4
    dir: Annotated[str, _flag("workspace", "The workspace.", "FOLDER")] = "."
    plan: bool | Plan = True
    plan_only: Annotated[bool, _flag("planning", "Print the plan, and stop.")] = False
    review_plan: Annotated[bool, _flag("planning", "Ask before the work starts.")] = False
    autonomy: Annotated[Autonomy, _flag("work", "What runs unasked.")] = "write"
    allow: Annotated[list[str], _flag("work", "Run unasked: 'shell:pytest *'.", "RULE")] = []
    deny: Annotated[list[str], _flag("work", "Never run. It beats --allow.", "RULE")] = []
    expose: Annotated[
        list[str], _flag("work", "Let into the sandbox: network, env:NAME or path:PATH.", "WHAT")
    ] = []
    approval_timeout: Annotated[Seconds, _flag("work", "Then deny.")] = 24 * 3600.0
    checks: Annotated[list[str], _flag("work", "It must pass at the end.", "COMMAND", "check")] = []
    verify: Annotated[bool, _flag("work", "Have a model verify.")] = True
    delegate: Annotated[bool, _flag("work", "Allow children.")] = True

    # The rest are no options. Most record what a resume must bring, since it can't be saved.
    python_checks: list[str] = []
    masked_checks: list[str] = []
    """The commands among `checks` that have a key in them."""
    dir_stated: bool = False
    account: bool = False
    """It only pays for an outside program's calls, and so can't be steered or resumed."""
    stated: list[str] = []
    """The options that were given to the run itself, and not to its supervisor."""
    output_schema: dict[str, Any] | None = None
    output_name: str | None = None
    mcp_file: str | None = None
    nats: dict[str, str | float] | None = None
    """How NATS was reached, less the credentials in its URL."""

    @property
    def usual_worker_model(self) -> str:
        """For those whose agent names none."""
        return self.worker_model or self.model

    @property
    def models(self) -> list[str]:
        """All that the run may call."""
        own = (agent.model for agent in self.agents.values())
        named = (self.model, self.worker_model, *own, *self.fallback)
        return [model for model in dict.fromkeys(named) if model is not None]

    @property
    def has_commands(self) -> bool:
        return any(agent.command for agent in self.agents.values())

    def price_of(self, model: str) -> Price | None:
        return self.prices.get(model) or self.prices.get(ANY_MODEL)

    def updated(self, options: "Options") -> "Settings":
        """These settings with `options` laid over them, validated. No deny rule ever lapses."""
        if unknown := options.keys() - OPTIONS:
            raise UsageError(f"There is no option {min(unknown)!r}.")
        changes: dict[str, Any] = dict(options)
        changes["dir_stated"] = self.dir_stated or "dir" in changes
        changes["dir"] = _workspace(changes.get("dir", self.dir))
        if isinstance(changes.get("checks"), Iterator):
            raise UsageError("checks must be a list, since each run reads it afresh.")
        try:
            if not isinstance(checks := changes.get("checks", ""), str):
                changes["checks"] = [check for check in checks if not callable(check)]
                changes["python_checks"] = [identity_of(c) for c in checks if callable(c)]
            if "output" in changes:
                kind = changes.pop("output")
                changes["output_schema"] = kind and typed.schema_of(kind)
                changes["output_name"] = kind and name_of_type(kind)
            if "context" in changes:
                changes["context"] = _context(changes["context"])
            plain = msgspec.json.encode(msgspec.structs.asdict(self) | changes)
            new = msgspec.json.decode(plain, type=Settings)
        except (msgspec.ValidationError, TypeError, UnicodeError, RecursionError) as error:
            raise UsageError(f"A bad option: {error}.".replace("$.", "")) from error
        for name, agent in new.agents.items():
            if not (_AGENT_NAME.fullmatch(name) and agent.description.strip()):
                raise UsageError(
                    f"The agent {name!r:.80} needs a description, and a name of 1 to 64 letters,"
                    " digits, spaces, `_` or `-`."
                )
        expose = [exposure(entry) for entry in new.expose]
        return msgspec.structs.replace(new, deny=_both(self.deny, new.deny), expose=expose)

    def for_account(self, options: "Options") -> "Settings":
        """Only what bears on a program's calls. Its files are watched if `dir` is given."""
        if unknown := options.keys() - ACCOUNT_OPTIONS:
            raise UsageError(f"An account has no option {min(unknown)!r}.")
        new = self.updated(options)
        kept = {name: getattr(new, name) for name in (*ACCOUNT_OPTIONS, "model", "nats")}
        return Settings(**kept, account=True, dir_stated="dir" in options, verify=False)

    def resumed_with(self, options: "Options", standing: "Settings") -> "Settings":
        """As `updated`, but no saved rule, check or price lapses because another is given.

        `standing` are those of the supervisor that resumes it, whose deny rules also hold.
        """
        new = self.updated(options)
        return msgspec.structs.replace(
            new,
            prices=self.prices | new.prices,
            agents=self.agents | new.agents,
            allow=_both(self.allow, new.allow),
            expose=_both(self.expose, new.expose),
            deny=_both(new.deny, standing.deny),
            checks=_both(self.checks, new.checks),
            python_checks=_both(self.python_checks, new.python_checks),
        )


_RECORDS = {
    *("python_checks", "masked_checks", "dir_stated", "account", "stated"),
    *("output_schema", "output_name", "mcp_file", "nats"),
}
ACCOUNT_OPTIONS = {"prices", "context_window", "stream_timeout", "dir"}
OPTIONS = {*Settings.__struct_fields__, "output"} - _RECORDS


class Options(TypedDict, Generic[Output], total=False):
    """The options as keyword arguments, for editors and type checkers, which can't derive this."""

    model: str
    worker_model: str | None
    fallback: Sequence[str]
    effort: Effort | None
    instructions: str
    agents: Mapping[str, Agent]
    context: object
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
    expose: Sequence[str]
    approval_timeout: float
    checks: Sequence[str | Check]
    verify: bool
    output: TypeForm[Output] | None


class RunOptions(Options[Output], total=False):
    """With those that only a new run takes."""

    follows: str | None
    attachments: Sequence[Attachable]


class Code(NamedTuple):
    """The options that are code, and so are not among a run's saved settings."""

    checks: Sequence[Check] = ()
    output: Any = None
    commands: Sequence[str] = ()
    """The checks that are commands, as they were given: with any key in them."""

    @classmethod
    def among(cls, options: Options) -> "Code":
        checks = options.get("checks", ())
        functions = [check for check in checks if callable(check)]
        output = None if options.get("plan_only") else options.get("output")
        return cls(functions, output, [check for check in checks if isinstance(check, str)])


def exposure(entry: str) -> str:
    """As it is stored."""
    kind, _, name = (part.strip() for part in entry.partition(":"))
    if kind == "env" and name.startswith("ANTHROPIC_"):
        raise UsageError(f"{name} can't be exposed, since a command could spend past the budget.")
    if kind == "env" and name.startswith("OUTLAY_WEBHOOK_"):
        raise UsageError(f"{name} can't be exposed, since a command could forge notifications.")
    if (kind, name) == ("network", ""):
        return kind
    if (kind == "env" and re.fullmatch(r"\w+", name)) or (
        kind == "path" and name and name.isprintable()
    ):
        return f"{kind}:{name}"
    raise UsageError(f"Can't expose {entry!r:.80}: give network, env:NAME or path:PATH.")


def name_of(check: Check) -> str:
    return getattr(check, "__name__", type(check).__name__)


def identity_of(check: Check) -> str:
    """What a resume knows it again by. A lambda has no name, so its words and constants serve."""
    if isinstance(check, functools.partial):
        return identity_of(check.func)
    if name_of(check) != "<lambda>":
        return name_of(check)
    constants = [each for each in check.__code__.co_consts if isinstance(each, str | int | float)]
    return f"<lambda {zlib.crc32(ascii([constants, check.__code__.co_names]).encode()):08x}>"


def _context(given: Any) -> msgspec.Raw:
    try:
        saved = typed.to_json(given)
    except TypeError as error:
        raise UsageError(
            f"context is saved with the run, so it must be plain data ({error}). Give an id, and"
            " look the rest up in the tool."
        ) from error
    if len(saved) > LONGEST_TEXT:
        raise UsageError(f"context is over {LONGEST_TEXT:,} characters: give an id in its place.")
    return msgspec.Raw(saved.encode())


def _workspace(given: Any) -> str:
    try:
        folder = Path(os.path.expanduser(given)).resolve()  # noqa: PTH111
        if folder.is_dir():
            return str(folder)
    except (TypeError, ValueError, OSError) as error:
        raise UsageError(f"dir must be a folder's path: {shorten(str(error), 200)}.") from error
    raise UsageError(f"The workspace {folder} is not a folder: create it, or name another.")


def _both(old: list[str], new: list[str]) -> list[str]:
    """Counted, since two checks may have one name, and both must be brought."""
    return [*old, *(Counter(new) - Counter(old)).elements()]
