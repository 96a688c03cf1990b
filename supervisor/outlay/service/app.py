"""Assembles the ASGI application."""

import functools
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from outlay import web
from outlay.proxy.api import MessagesApi
from outlay.runtime.supervisor import Supervisor
from outlay.service import openapi
from outlay.service.endpoints import OPERATIONS
from outlay.service.limits import DEFAULT_MAXIMUM
from outlay.service.messages import TenantsCalls
from outlay.service.operations import Service
from outlay.service.public_text import public_text
from outlay.service.responses import as_json, explain
from outlay.service.workspaces import Workspaces
from outlay_protocol.budget import Budget
from outlay_protocol.errors import OutlayError


class _FilePath(PathConvertor):
    regex = "(?s:.*)"  # A file's name may have a line break.


register_url_convertor("outlay_file", _FilePath())


def create_app(
    supervisor: Supervisor, *, workspaces: Path, max_budget: Budget = DEFAULT_MAXIMUM
) -> Starlette:
    """The API and the web page, to serve or to mount. It answers 503 until `supervisor` is open.

    Each tenant works in a folder of its own under `workspaces`. `app.state.close_streams()` ends
    every event stream, which a server would otherwise wait for as it shuts down.
    `await app.state.finish_calls()` lets tenants' calls of the Messages API end, and takes no more.
    """
    service = Service(supervisor, Workspaces(Path(workspaces)), max_budget)

    async def describe(request: Request) -> Response:
        return as_json(_described() | {"servers": [{"url": request.scope.get("root_path") or "/"}]})

    paths = dict.fromkeys(operation.path for operation in OPERATIONS)
    routes = [*(_route(service, path) for path in paths), Route("/openapi.json", describe)]
    calls = TenantsCalls(supervisor)
    routes.append(Route("/v1/{path:path}", MessagesApi(calls.sign_in, public_text)))
    handlers = {HTTPException: explain, OutlayError: explain}
    app = Starlette(routes=[*routes, *web.routes()], exception_handlers=handlers)
    app.state.close_streams = service.streams.close
    app.state.finish_calls = calls.finish
    return app


@functools.cache
def _described() -> dict[str, Any]:
    return openapi.document(OPERATIONS)


def _route(service: Service, path: str) -> Route:
    by_method = {operation.method: operation for operation in OPERATIONS if operation.path == path}

    async def endpoint(request: Request) -> Response:
        method = "GET" if request.method == "HEAD" else request.method
        return await by_method[method].respond(service, request)

    return Route(path.replace("{path}", "{path:outlay_file}"), endpoint, methods=list(by_method))
