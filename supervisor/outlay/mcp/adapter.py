"""A server's tools under Outlay's tool contract."""

import base64
import hashlib
import itertools
import json
import re
from collections import Counter
from typing import Any

from jsonschema import Draft202012Validator, SchemaError, ValidationError
from jsonschema.protocols import Validator
from jsonschema.validators import validator_for
from mcp import types
from referencing import Registry
from referencing.exceptions import Unresolvable

from outlay.mcp import schemas
from outlay.mcp.connection import Connection
from outlay_protocol.attachments import Attachment
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import Effect, ToolSpec
from outlay_protocol.text import shorten
from outlay_workers.contract import InvalidArguments, ToolError, ToolResult
from outlay_workers.media.kinds import kind_of
from outlay_workers.media.reading import read_all
from outlay_workers.toolbox import call_without_blocking
from outlay_workers.tools import AnyTool, Tool
from outlay_workers.unquoting import unquoted

_LONGEST_NAME = 64
_MOST_ERRORS = 100


def as_tools(connections: list[Connection], timeout: float) -> list[AnyTool]:
    listed = {(c.name, tool.name): (c, tool) for c in connections for tool in c.tools}
    # Always with the server's name, since many servers have a `read_file` of their own.
    names = {key: re.sub(r"[^a-zA-Z0-9_-]", "_", "__".join(key)) for key in listed}
    uses = Counter(names.values())
    for key, name in names.items():
        if uses[name] > 1 or len(name) > _LONGEST_NAME:
            mark = hashlib.blake2b(ascii(key).encode(), digest_size=4).hexdigest()
            names[key] = f"{name[len(mark) + 1 - _LONGEST_NAME :]}_{mark}"
    return [_as_tool(names[key], *found, timeout) for key, found in listed.items()]


def _as_tool(name: str, connection: Connection, listed: types.Tool, timeout: float) -> AnyTool:
    parameters, effect = JsonSchema(connection.schemas[listed.name]), _effect(listed.annotations)

    async def call(**arguments: Any) -> Any:
        result = await connection.call(listed.name, arguments, reads=effect == "read")
        if result.is_error or not any(map(_encoded, result.content)):
            return _data(result)
        return await call_without_blocking(lambda: _with_attachments(result))

    spec = ToolSpec(
        name=name,
        description=listed.description or listed.title or listed.name,
        input_schema=parameters.schema,
        effect=effect,
        timeout=timeout,
        host=True,
    )
    return Tool(call, spec, parameters)


def _effect(hints: types.ToolAnnotations | None) -> Effect:
    if hints and hints.read_only_hint:
        return "read"
    if hints and hints.destructive_hint is False and hints.open_world_hint is False:
        return "write"
    return "irreversible"


class JsonSchema:
    """Parameters that a schema describes. Where it is itself faulty, the server is the judge."""

    context_type = None

    def __init__(self, schema: dict[str, Any]) -> None:
        """What the API can't be shown is still enforced."""
        shown = schemas.as_object(schema)
        self._safe_names = schemas.safe_names(shown)
        self._real_names = {safe: name for name, safe in self._safe_names.items()}
        self.schema = schemas.renamed(shown, self._safe_names)
        kind = validator_for(schema, default=Draft202012Validator)
        try:
            kind.check_schema(schema)
        except SchemaError:
            schema = {}
        self._enforced = schema
        # The default registry would fetch any address that a `$ref` names.
        self._validator: Validator = kind(schema, registry=Registry())

    def parse(self, arguments: dict[str, Any]) -> dict[str, Any]:
        arguments = {self._real_names.get(name, name): each for name, each in arguments.items()}
        if not self._errors(arguments):
            return arguments
        arguments = unquoted(arguments, self._enforced)
        if found := self._errors(arguments):
            problems = (pair for error in found for pair in _by_field(error))
            raise InvalidArguments(**{self._safe_names.get(name, name): p for name, p in problems})
        return arguments

    def _errors(self, arguments: dict[str, Any]) -> list[ValidationError]:
        try:
            return list(itertools.islice(self._validator.iter_errors(arguments), _MOST_ERRORS))
        except Unresolvable:
            return []


def _by_field(error: ValidationError) -> list[tuple[str, str]]:
    path = list(map(str, error.absolute_path))
    wanted, given = error.validator_value, error.instance
    if error.validator == "required" and isinstance(wanted, list) and isinstance(given, dict):
        return [(".".join([*path, name]), "required") for name in wanted if name not in given]
    # The message opens with the whole value, however long.
    problem = error.message.replace(repr(given), shorten(repr(given), 80), 1)
    return [(".".join(path) or "arguments", problem)]


def _data(result: types.CallToolResult) -> Any:
    text = "\n".join(map(_as_text, result.content))
    if result.is_error:
        raise ToolError(text or "The tool failed.", data=result.structured_content)
    structured = result.structured_content
    # Beside an image or a blob, the structured form holds those bytes again.
    if structured is None or any(block.type != "text" for block in result.content):
        return text
    if isinstance(structured, dict) and list(structured) == ["result"]:
        return structured["result"]
    if isinstance(structured, dict) and list(structured.values()) == [text]:
        return text
    if not text or _is_json_of(text, structured):
        return structured
    return {"text": text, "structured": structured}


def _is_json_of(text: str, value: Any) -> bool:
    try:
        return bool(json.loads(text) == value)
    except ValueError:
        return False


def _as_text(block: types.ContentBlock) -> str:
    part = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(part, types.TextContent | types.TextResourceContents):
        return part.text
    if isinstance(part, types.ResourceLink):
        return f"[link to {part.name}: {shorten(part.uri, 500)}]"
    return f"[{part.mime_type or 'binary'} content left out: it can't be shown]"


def _encoded(block: types.ContentBlock) -> str | None:
    """The base64 of what may be a picture or a PDF."""
    part = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(part, types.ImageContent):
        return part.data
    return part.blob if isinstance(part, types.BlobResourceContents) else None


def _with_attachments(result: types.CallToolResult) -> ToolResult | str:
    """The call has had its effect, so what can't be read leaves a note and no error."""
    attachments: list[Attachment] = []
    lines = []
    for block in result.content:
        line = _as_text(block)
        try:
            if kind_of(content := base64.b64decode(_encoded(block) or "")):
                name = block.resource.uri if isinstance(block, types.EmbeddedResource) else ""
                # With the earlier ones, since the limits are on all of them together.
                attachments = read_all([*attachments, (name.partition("?")[0], content)])
                line = f"[attached: {attachments[-1].name}]"
        except UsageError as error:
            line = f"[left out: {error}]"
        except ValueError:
            line = "[left out: content that is not valid base64]"
        lines.append(line)
    text = "\n".join(lines)
    return ToolResult(text, attachments=attachments) if attachments else text
