"""The shapes of request that current models refuse."""

import base64
import io
import re
from itertools import groupby
from operator import itemgetter

from outlay.testing.script import Json, blocks, tool_choice

_LARGEST_MAX_TOKENS = 128_000
_SMALLER_MAX_TOKENS = {"-4-5": 64_000}
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_FEWER_EFFORTS = {"haiku-4-5": (), "sonnet-4-5": (), "-4-6": ("low", "medium", "high", "max")}
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")

_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d+)(?:[-.](\d\d?)\b)?")
_IMAGE_FORMATS = {
    "image/png": "PNG",
    "image/jpeg": "JPEG",
    "image/gif": "GIF",
    "image/webp": "WEBP",
}
_LARGEST_IMAGE = 5 * 2**20
_LONGEST_SIDE = 8_000
_MANY_IMAGES = 20
_LONGEST_SIDE_OF_MANY = 2_000
_MOST_IMAGES = 600
_MOST_IMAGES_IN_A_SMALL_WINDOW = 100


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


def is_before(model: str, version: tuple[int, int]) -> bool:
    found = _VERSION.search(model)
    return found is not None and (int(found[1]), int(found[2] or 0)) < version


def image_size(source: Json) -> tuple[int, int]:
    """The width and height of an image that the API would take."""
    from PIL import Image  # slow to load, and most requests have no image

    if source["type"] != "base64":
        raise Refused("image.source: the scripted model takes only base64")
    media_type, data = source["media_type"], source["data"]
    if media_type not in _IMAGE_FORMATS:
        raise Refused(f"image.source.media_type: must be one of {list(_IMAGE_FORMATS)}")
    if len(data) > _LARGEST_IMAGE:
        raise Refused(f"image exceeds 5 MB maximum: {len(data)} bytes > {_LARGEST_IMAGE} bytes")
    try:
        file = io.BytesIO(base64.b64decode(data, validate=True))
        image = Image.open(file, formats=list(_IMAGE_FORMATS.values()))
        if max(image.size) <= _LONGEST_SIDE:
            image.load()
    except Exception as error:
        raise Refused(f"Could not process image: {error}") from None
    if max(image.size) > _LONGEST_SIDE:
        raise Refused(f"image dimensions exceed max allowed size: {_LONGEST_SIDE} pixels")
    # Pillow has another name for a JPEG that carries a second picture.
    if _IMAGE_FORMATS[media_type] != ("JPEG" if image.format == "MPO" else image.format):
        raise Refused(f"Image does not match the provided media type {media_type}")
    return image.size


def check_images(model: str, sizes: list[tuple[int, int]]) -> None:
    most = _MOST_IMAGES_IN_A_SMALL_WINDOW if is_before(model, (4, 6)) else _MOST_IMAGES
    if len(sizes) > most:
        raise Refused(f"too many images: {len(sizes)} > {most}")
    if len(sizes) > _MANY_IMAGES and max(map(max, sizes)) > _LONGEST_SIDE_OF_MANY:
        raise Refused(
            "image dimensions exceed max allowed size for many-image requests:"
            f" {_LONGEST_SIDE_OF_MANY} pixels"
        )


def _content(message: Json, index: int) -> list[Json]:
    content = blocks(message["content"])
    if not content:
        raise Refused(f"messages.{index}: content must not be empty")
    # A reply may open with white space, and is accepted back as it came.
    blank = "" if message["role"] == "assistant" else None
    for block in content:
        if block["type"] == "text" and not block["text"].strip(blank):
            raise Refused(f"messages.{index}: text must not be empty or only whitespace")
        if block.get("is_error") and any(b["type"] != "text" for b in blocks(block.get("content"))):
            raise Refused(f"messages.{index}: all content must be text if is_error is true")
    return content
