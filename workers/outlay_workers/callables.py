"""Sees through partials, bound methods, decorators and callable objects."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

from outlay_protocol.errors import UsageError
from outlay_workers.annotations import resolved

Receiver = Literal["self", "cls"]
_DEEPEST = 100


class Callee:
    """The function that does the work, and the parameters that are still open."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.layers = [function]
        """From what was given to the function inside it."""
        while (inner := _inside(self.layers[-1])) is not None:
            if len(self.layers) > _DEEPEST:
                raise UsageError("A tool's function wraps itself: pass a plain function.")
            self.layers.append(inner)

    @property
    def name(self) -> str:
        names = (getattr(layer, "__name__", "__call__") for layer in self.layers)
        objects = (type(x).__name__ for x in reversed(self.layers) if not inspect.isroutine(x))
        return next((name for name in names if name != "__call__"), None) or next(objects, "")

    @property
    def description(self) -> str | None:
        for layer in self.layers:
            if _is_plumbing(layer):
                doc = vars(layer).get("__doc__")  # Its class's is about partials or tools.
            elif _is_object(layer):
                doc = vars(layer).get("__doc__") if hasattr(layer, "__dict__") else None
                doc = doc or type(layer).__call__.__doc__ or type(layer).__doc__
            else:
                doc = inspect.getdoc(layer)
            # A decorator may have copied that of `partial` itself.
            if doc and (doc := inspect.cleandoc(doc)) != inspect.getdoc(functools.partial):
                return str(doc)
        return None

    @functools.cached_property
    def receiver(self) -> Receiver | None:
        """What a method that is not yet bound takes first."""
        scopes = getattr(self.layers[-1], "__qualname__", "").split(".")[:-1]
        if not scopes or scopes[-1] == "<locals>" or not self._open:
            return None
        first = self._open[0]
        if first.name == "cls" and first.annotation is first.empty:
            return "cls"
        return "self" if first.name == "self" else None

    def parameters(self) -> list[inspect.Parameter]:
        """With their annotations resolved. Those of the others may name what isn't imported."""
        remaining = self._open[bool(self.receiver) :]
        written = {p.name: p.annotation for p in remaining if p.annotation is not p.empty}
        hints = resolved(written, self.layers[-1])
        return [p.replace(annotation=hints.get(p.name, p.empty)) for p in remaining]

    @functools.cached_property
    def _open(self) -> list[inspect.Parameter]:
        # Put together afresh, since `update_wrapper` makes a partial show what it has bound.
        arguments: tuple[Any, ...] = ()
        for core in self.layers:
            if not _is_plumbing(core):
                break
            arguments = (*getattr(core, "args", ()), *arguments)
        partials = [layer for layer in self.layers if isinstance(layer, functools.partial)]
        bound = {name: None for partial in partials for name in partial.keywords}
        try:
            signature = inspect.signature(functools.partial(core, *arguments, **bound))
        except ValueError as error:
            # Not its own message, which shows the bound values.
            cause = error.__cause__ or "it has no signature"
            raise UsageError(f"its parameters can't be worked out ({cause})") from None
        return [p for p in signature.parameters.values() if p.name not in bound]


class Wrapper:
    """Passes its calls on to `function`, unchanged."""


def _is_plumbing(layer: Any) -> bool:
    return isinstance(layer, functools.partial | Wrapper)


def _is_object(layer: Any) -> bool:
    return not inspect.isclass(layer) and inspect.isfunction(type(layer).__call__)


def _inside(layer: Any) -> Any:
    if isinstance(layer, functools.partial):
        return layer.func
    if isinstance(layer, Wrapper):
        return vars(layer)["function"]
    if inspect.ismethod(layer):
        return layer.__func__
    return getattr(layer, "__wrapped__", type(layer).__call__ if _is_object(layer) else None)
