"""The shapes of request that current models refuse."""

import re
from itertools import groupby
from operator import itemgetter

from outlay.testing.script import Json, blocks, tool_choice

_LARGEST_MAX_TOKENS = 128_000
_SMALLER_MAX_TOKENS = {"-4-5": 64_000}
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_FEWER_EFFORTS = {"haiku-4-5": (), "sonnet-4-5": (), "-4-6": ("low", "medium", "high", "max")}
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")


class Refused(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def check_output(body: Json) -> None:
    model, limit = body["model"], body["max_tokens"]
    least = 1 if body.get("stream") else 0
    if type(limit) is not int or limit < least:
        raise Refused(f"max_tokens: must be a whole number, {least} or more, not {limit!r}")
    most = next(
        (n for part, n in _SMALLER_MAX_TOKENS.items() if part in model), _LARGEST_MAX_TOKENS
    )
    if limit > most:
        raise Refused(f"max_tokens: {limit} > {most}, the most that this model can write")
    efforts = next((some for part, some in _FEWER_EFFORTS.items() if part in model), _EFFORTS)
    if (effort := (body.get("output_config") or {}).get("effort")) not in (None, *efforts):
        raise Refused(f"output_config.effort: this model does not take {effort!r}")


def check_tools(body: Json) -> None:
    if tool_choice(body) not in ("auto", "none"):
        raise Refused("tool_choice: forced tool use is not supported by this model")
    names = [tool["name"] for tool in body.get("tools") or ()]
    if len(set(names)) < len(names):
        raise Refused("tools: tool names must be unique")
    for name in names:
        if not _TOOL_NAME.fullmatch(name):
            raise Refused(f"tools: the name {name!r} must match {_TOOL_NAME.pattern}")


def check_messages(messages: list[Json]) -> None:
    if not messages or messages[0]["role"] != "user":
        raise Refused("messages: the first message must have the role user")
    if messages[-1]["role"] == "assistant":
        raise Refused("messages: this model does not support prefill; end with a user message")
    unanswered: list[str] = []
    called: list[str] = []
    index = 0
    # The API reads neighbouring messages of one role as a single turn.
    for role, neighbours in groupby(messages, itemgetter("role")):
        where = f"messages.{index}"
        if role not in ("user", "assistant", "system"):
            raise Refused(f"{where}: unknown role {role!r}")
        turn: list[Json] = []
        for message in neighbours:
            turn += _content(message, index)
            index += 1
        answered = [block["tool_use_id"] for block in turn if block["type"] == "tool_result"]
        if strays := set(answered).difference(unanswered):
            raise Refused(f"{where}: tool_result without a tool_use just before: {sorted(strays)}")
        leading = [block.get("tool_use_id", "") for block in turn[: len(answered)]]
        if sorted(leading) != unanswered:
            raise Refused(f"{where}: must start with one tool_result for each of {unanswered}")
        unanswered = sorted(block["id"] for block in turn if block["type"] == "tool_use")
        called += unanswered
    if len(set(called)) < len(called):
        raise Refused("messages: tool_use ids must be unique")


def _content(message: Json, index: int) -> list[Json]:
    content = blocks(message["content"])
    if not content:
        raise Refused(f"messages.{index}: content must not be empty")
    # A reply may open with white space, and is accepted back as it came.
    blank = "" if message["role"] == "assistant" else None
    for block in content:
        if block["type"] == "text" and not block["text"].strip(blank):
            raise Refused(f"messages.{index}: text must not be empty or only whitespace")
    return content
