"""What a script sees, what it may answer, and what is answered for it."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Literal, get_args

Json = dict[str, Any]
Fault = Literal["cut", "eof", "error", "stall", "drop", "unreachable", "overloaded"]

_QUOTED_RESULTS = 3
_LONGEST_QUOTE = 1_000
_ASKS_FOR_WORDS = re.compile(r"(?i)\bwithout tools\b")
_CLOSER, _PROBE = "You write the final answer to a task", "Reply with one word."
"""How the system prompts of Outlay's own calls begin."""
_WRAP_UP = "You must stop now, because"
_OTHER_SUBTASKS = re.compile(r"^Other workers have these subtasks:(\n- .*)*", re.MULTILINE)


@dataclass(frozen=True)
class Reply:
    """One answer of the model, or one way to fail."""

    text: str = ""
    calls: Sequence[tuple[str, Mapping[str, Any]]] = ()
    _: KW_ONLY
    thinking: int = 20
    """Hidden tokens, billed as output now and as input on every later turn."""
    stop_reason: str | None = None
    delay: float = 0.0
    """Seconds spent sending pings."""
    fault: Fault | None = None
    status: int | None = None
    retry_after: float | str | None = None
    error_code: str | None = None
    usage: Mapping[str, Any] | None = None
    """Fields that replace those of the reported usage. The bill follows them."""

    def __post_init__(self) -> None:
        if self.fault not in (None, *get_args(Fault)):
            raise ValueError(f"fault must be one of {get_args(Fault)}, not {self.fault!r}.")
        if self.status is not None and not 400 <= self.status < 600:
            raise ValueError(f"status must be an HTTP error, 400 to 599, not {self.status!r}.")


def call(tool: str, /, **arguments: Any) -> Reply:
    """A reply that calls one tool."""
    return Reply(calls=[(tool, arguments)])


class Request:
    """One well-formed request to the model."""

    def __init__(self, body: Json) -> None:
        self.body = body
        self.model: str = body["model"]
        self.max_tokens: int = body["max_tokens"]
        self.messages: list[Json] = body["messages"]
        self.opening = _text(self.messages[0]["content"])
        self.tools: list[str] = [tool["name"] for tool in body.get("tools") or ()]
        self.turn = sum(message["role"] == "assistant" for message in self.messages)
        self.can_call = bool(self.tools) and tool_choice(body) != "none"
        """The API would let a tool call through."""
        self.may_call = self.can_call and not _asks_for_words(self)
        self.attempt = 0
        """How many earlier requests had the same `opening`, `turn` and `may_call`."""

    def __repr__(self) -> str:
        return f"<Request {self.opening[:60]!r}, turn {self.turn}, attempt {self.attempt}>"

    @cached_property
    def results(self) -> list[Any]:
        """Every tool result so far, parsed where it is JSON."""
        return _results(block for message in self.messages for block in blocks(message["content"]))

    @cached_property
    def last_results(self) -> list[Any]:
        return _results(self._latest())

    @cached_property
    def notes(self) -> list[str]:
        """The text blocks of the last user message."""
        return [block["text"] for block in self._latest() if block["type"] == "text"]

    def _latest(self) -> list[Json]:
        """All that follows the model's last reply, which the API reads as one message."""
        latest: list[Json] = []
        for message in reversed(self.messages):
            if message["role"] == "assistant":
                break
            latest[:0] = blocks(message["content"])
        return latest


Answer = Reply | str | None
Replies = Callable[[Request], Answer | Awaitable[Answer]] | Sequence[Reply | str] | Reply | str
Script = Replies | Mapping[str, Replies]


class Director:
    """Chooses the reply to each request."""

    def __init__(
        self,
        script: Script | None,
        plan: Sequence[Mapping[str, Any]] | None,
        verdicts: Iterable[bool | str] | None,
    ) -> None:
        self._script = script
        self._plan = plan
        self._verdicts = iter(verdicts or ())

    async def reply_to(self, request: Request) -> Reply:
        answer: Answer = None
        if callable(self._script) or _is_work(request):
            answer = await _follow(self._script, request)
        if answer is None:
            answer = self._default(request)
        reply = Reply(answer) if isinstance(answer, str) else answer
        if not isinstance(reply, Reply):
            raise TypeError(f"A script must give a Reply, a string or None, not {reply!r}.")
        if reply.calls and not request.can_call:
            # The API never lets such a call through, however much the model wants it.
            return replace(reply, calls=(), text=reply.text or _excerpt(request))
        return reply

    def _default(self, request: Request) -> Reply | str:
        if not request.may_call:
            return _excerpt(request)
        if "submit_plan" in request.tools:
            whole = [{"id": "main", "goal": request.opening, "weight": 1}]
            return call("submit_plan", subtasks=whole if self._plan is None else self._plan)
        if "submit_verdict" in request.tools:
            verdict = next(self._verdicts, True)
            reason = "The work is complete." if verdict is True else verdict or "It falls short."
            return call("submit_verdict", passed=verdict is True, reason=reason)
        return "Done."


def _asks_for_words(request: Request) -> bool:
    return bool(request.turn) and any(map(_ASKS_FOR_WORDS.search, request.notes[-1:]))


def _is_work(request: Request) -> bool:
    if not request.tools:
        is_own = _text(request.body.get("system")).startswith((_CLOSER, _PROBE))
        # A wrap-up may open a conversation, when it is given only a digest.
        is_wrap_up = any(note.startswith(_WRAP_UP) for note in request.notes[-1:])
        return not (is_own or is_wrap_up or _asks_for_words(request))
    return request.may_call and not {"submit_plan", "submit_verdict"}.intersection(request.tools)


async def _follow(script: Script | None, request: Request) -> Answer:
    if isinstance(script, Mapping):
        own = _OTHER_SUBTASKS.sub("", request.opening)
        present = [phrase for phrase in script if phrase in own]
        if not present:
            return None
        # Of "part 1" and "part 10" in the same place, the longer one is meant.
        script = script[min(present, key=lambda p: (own.find(p), -len(p)))]
    if script is None or isinstance(script, Reply | str):
        return script
    if callable(script):
        answer = script(request)
        return await answer if inspect.isawaitable(answer) else answer
    return script[min(request.turn, len(script) - 1)] if script else None


def _excerpt(request: Request) -> str:
    results = request.results[-_QUOTED_RESULTS:]
    quotes = [request.opening, *(json.dumps(result, ensure_ascii=False) for result in results)]
    half = _LONGEST_QUOTE // 2
    kept = [q if len(q) <= _LONGEST_QUOTE else f"{q[:half]} … {q[-half:]}" for q in quotes]
    return "\n".join(["From what I have so far:", *kept])


def blocks(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def tool_choice(body: Json) -> str:
    choice: str = (body.get("tool_choice") or {"type": "auto"})["type"]
    return choice


def _text(content: str | list[Json] | None) -> str:
    return "\n".join(block["text"] for block in blocks(content) if block["type"] == "text")


def _results(among: Iterable[Json]) -> list[Any]:
    return [_parse(blocks(b.get("content"))) for b in among if b["type"] == "tool_result"]


def _parse(content: list[Json]) -> Any:
    """Any attachments come after the JSON."""
    try:
        return json.loads(_text(content[:1]))
    except ValueError:
        return _text(content)
