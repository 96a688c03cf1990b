"""The shapes of request that current models refuse."""

import re
from itertools import groupby
from operator import itemgetter

from outlay.testing.script import Json, blocks, tool_choice

_LARGEST_MAX_TOKENS = 128_000
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")


class Refused(Exception):
    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def check_max_tokens(body: Json) -> None:
    limit = body["max_tokens"]
    if type(limit) is not int or not 1 <= limit <= _LARGEST_MAX_TOKENS:
        raise Refused(f"max_tokens: must be from 1 to {_LARGEST_MAX_TOKENS}, not {limit!r}")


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


def _content(message: Json, index: int) -> list[Json]:
    content = blocks(message["content"])
    if not content:
        raise Refused(f"messages.{index}: content must not be empty")
    for block in content:
        if block["type"] == "text" and not block["text"].strip():
            raise Refused(f"messages.{index}: text must not be empty or only whitespace")
    return content
