"""The OpenAPI document, made from the operations and their msgspec types."""

import importlib.metadata
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, get_args

import msgspec

from outlay.service.bodies import Problem
from outlay.service.csv_response import Csv
from outlay.service.downloads import Download, Patch
from outlay.service.operations import Operation
from outlay.service.reading import LARGEST_BODY, LARGEST_UPLOAD
from outlay.service.streams import EventStream

Json = dict[str, Any]

_MEANINGS = {
    200: "Done.",
    201: "The run is on record, and is running or queued.",
    401: "The token is missing, unknown or revoked.",
    404: "The tenant has no such run, approval or file.",
    409: "The run, approval or file is not in a state that allows this.",
    413: f"The body is over {LARGEST_BODY:,} bytes, or {LARGEST_UPLOAD:,} with attachments.",
    422: "The request is at fault, in `field`.",
    429: "The queue is full, or the tenant is at a limit. See Retry-After.",
    503: "The supervisor isn't open, isn't set up for this, or can't use its storage.",
}
_FOLLOW_FROM = {
    "caller": [401],
    "run_id": [404],
    "approval_id": [404],
    "body": [413, 422],
    "query": [422],
    "headers": [422],
}


def document(operations: Iterable[Operation]) -> Json:
    schemas: Json = {}

    def schema_of(kind: Any) -> Json:
        template = "#/components/schemas/{name}"
        (schema,), named = msgspec.json.schema_components([kind], ref_template=template)
        schemas.update(named)
        return schema

    paths: Json = {}
    for operation in operations:
        described = _describe(operation, schema_of)
        paths.setdefault(operation.path, {})[operation.method.lower()] = described
    bearer = {"type": "http", "scheme": "bearer"}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Outlay", "version": importlib.metadata.version("outlay")},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": bearer}},
    }


def _describe(operation: Operation, schema_of: Callable[[Any], Json]) -> Json:
    def content(kind: Any) -> Json:
        if kind in (EventStream, Download, Patch):
            return {kind.media_type: {}}
        if Csv in get_args(kind):
            return content(get_args(kind)[0]) | {Csv.media_type: {}}
        return {"application/json": {"schema": schema_of(kind)}}

    implied = (status for name in operation.takes for status in _FOLLOW_FROM.get(name, ()))
    described: Json = {
        "operationId": operation.handler.__name__,
        "summary": inspect.getdoc(operation.handler),
        "security": [{"token": []}] if "caller" in operation.takes else [],
        "parameters": _parameters(operation),
        "responses": {
            str(status): {
                "description": _MEANINGS[status],
                "content": content(operation.returns if status < 400 else Problem),
            }
            for status in sorted({200, 503, *operation.statuses, *implied})
        },
    }
    if body := operation.takes.get("body"):
        required = any(field.required for field in msgspec.structs.fields(body))
        described["requestBody"] = {"required": required, "content": content(body)}
    return described


def _parameters(operation: Operation) -> list[Json]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", operation.path)
    ]
    for part, place in (("query", "query"), ("headers", "header")):
        if kind := operation.takes.get(part):
            _, named = msgspec.json.schema_components([kind])
            for name, schema in named[kind.__name__]["properties"].items():
                # A parameter is left out, rather than null.
                stated = schema.get("anyOf", [schema])[0]
                parameters.append({"name": name, "in": place, "schema": stated})
    return parameters
