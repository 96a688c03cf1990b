"""The `@tool` decorator."""

import functools
import inspect
import math
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from outlay_protocol.budget import LARGEST_USD, require_positive
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import Effect, ToolSpec
from outlay_workers.callables import Callee, Receiver, Wrapper
from outlay_workers.contract import Preview, ToolContext
from outlay_workers.parameters import Parameters, Signature

DEFAULT_TIMEOUT = 60.0
DEFAULT_POLLS = 20
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class Tool(Wrapper, Generic[P, R]):
    """A function that a model may call. Calling it directly calls the function."""

    function: Callable[P, R]
    spec: ToolSpec
    parameters: Parameters
    validate: Callable[[Any], object] | None = None
    normalise: Callable[[Any], object] | None = None
    preview: Callable[[ToolContext, Any], Preview] | None = None
    ask: bool | Callable[[Any], object] | None = None
    receiver: Receiver | None = None
    """What a method has yet to be bound to."""
    options: "ToolOptions" = field(default_factory=lambda: ToolOptions())

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[..., R]":
        target = owner if self.receiver == "cls" else instance
        if self.receiver is None or target is None:
            return self
        return replace(self, function=MethodType(self.function, target), receiver=None)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    @property
    def name(self) -> str:
        return self.spec.name


AnyTool = Tool[..., Any]


class ToolOptions(TypedDict, total=False):
    """The hooks get the validated arguments as the attributes of one object."""

    name: str
    effect: Effect
    """`read`, `write` (can be undone; the default) or `irreversible`."""
    timeout: float
    poll: bool | int
    """The same call may be repeated, with backoff: 20 times, or as many as this says."""
    host: bool
    """Run it in the embedding application, where it can't be killed if it blocks."""
    max_usd: float
    """The most that a call may cost. That is held first, and `context.charge` settles it."""
    ask: bool | Callable[[Any], object]
    """Whether a person must approve the call."""
    validate: Callable[[Any], object]
    """Checks rules that span fields, and raises `InvalidArguments`."""
    normalise: Callable[[Any], object]
    """Returns a value that is equal for calls that mean the same."""
    preview: Callable[[ToolContext, Any], Preview]
    """Says what the call would do, for approvals, rules and undo."""


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> Tool[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a typed function, method, partial or callable object, sync or async, into a tool.

    The model reads its docstring, and never sees an argument that is already bound.
    """
    if function is None:
        return lambda function: tool(function, **options)
    if isinstance(function, staticmethod | classmethod):
        function = function.__func__
    if not callable(function):
        raise UsageError(f"A {type(function).__name__} can't be a tool: pass a function.")
    callee = Callee(function)
    # Or a partial of a tool would lose its effect, and its need of approval.
    if earlier := next((layer for layer in callee.layers if isinstance(layer, Tool)), None):
        options = earlier.options | options
    name = options.get("name") or callee.name
    try:
        _check(name, options)
        parameters = callee.parameters()
        signature = Signature(parameters)
    except (UsageError, TypeError, NameError) as error:
        raise UsageError(f"`{name}` can't be a tool: {str(error).rstrip('.')}.") from error
    poll = options.get("poll", False)
    spec = ToolSpec(
        name=name,
        description=callee.description or name,
        input_schema=signature.schema,
        effect=options.get("effect", "write"),
        timeout=options.get("timeout", DEFAULT_TIMEOUT),
        max_polls=DEFAULT_POLLS if poll is True else int(poll),
        host=options.get("host", False),
        max_usd=options.get("max_usd", 0.0),
    )
    hooks = options.get("validate"), options.get("normalise"), options.get("preview")
    if signature.context_type is not None and parameters[0].kind is inspect.Parameter.KEYWORD_ONLY:
        function = _naming_context(function, parameters[0].name)
    return Tool(function, spec, signature, *hooks, options.get("ask"), callee.receiver, options)


def _naming_context(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """A context is passed by position, which fails once a partial names an earlier argument."""

    @functools.wraps(function)
    def named(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[-1], ToolContext):
            return function(*args[:-1], **{name: args[-1]}, **kwargs)
        return function(*args, **kwargs)

    return named


def _check(name: str, options: ToolOptions) -> None:
    if unknown := options.keys() - ToolOptions.__annotations__.keys():
        raise UsageError(f"there is no option `{min(unknown)}`")
    if not _NAME.fullmatch(name):
        raise UsageError("a name has 1 to 64 ASCII letters, digits, `_` or `-`; pass name=")
    if options.get("effect", "write") not in typing.get_args(Effect):
        raise UsageError("effect must be read, write or irreversible")
    if not 0 < options.get("timeout", DEFAULT_TIMEOUT) < math.inf:
        raise UsageError("timeout must be a positive number of seconds")
    if not isinstance(poll := options.get("poll", False), int) or poll < 0:
        raise UsageError("poll must be True, or how often a call may be repeated")
    if "max_usd" in options:
        require_positive("max_usd", options["max_usd"], (int, float), LARGEST_USD)
    ask = options.get("ask", False)
    if not (isinstance(ask, bool) or callable(ask)) or inspect.iscoroutinefunction(ask):
        raise UsageError("ask must be True, False, or a plain function of the arguments")
