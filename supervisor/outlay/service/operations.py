"""One description of each endpoint, from which both its route and its documentation are made."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from outlay.errors import Conflict
from outlay.money.caps import Tenant
from outlay.runtime.supervisor import Supervisor
from outlay.service.downloads import Downloads
from outlay.service.reading import read_body, read_headers, read_query
from outlay.service.responses import as_json
from outlay.service.streams import Streams
from outlay.service.workspaces import Workspaces
from outlay.state.run import RunState
from outlay.store.journal import Journal
from outlay_protocol.budget import Budget, Limits
from outlay_protocol.errors import UsageError

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


@dataclass(frozen=True)
class Service:
    supervisor: Supervisor
    workspaces: Workspaces
    max_budget: Budget
    streams: Streams = field(default_factory=Streams)
    downloads: Downloads = field(default_factory=Downloads)
    converting: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(4))

    @property
    def journal(self) -> Journal:
        try:
            return self.supervisor.journal
        except UsageError as error:
            raise HTTPException(503, "The supervisor isn't open.", {"Retry-After": "5"}) from error

    @property
    def maximum(self) -> Limits:
        return self.supervisor.limits(self.max_budget)

    async def tenant(self, name: str) -> Tenant:
        return await (self.supervisor.shared_tenants or self.journal.tenants).get(name)

    def check_in_workspace(self, state: RunState, what: str) -> None:
        """A run that the operator began elsewhere holds files that are not the tenant's."""
        if Path(state.settings.dir) != self.workspaces.of(state.tenant, self.journal.path):
            raise Conflict(
                f"This run works outside the tenant's workspace, so only the operator can {what}."
            )


@dataclass(frozen=True)
class Caller:
    tenant: str
    token: str = field(repr=False)
    root_path: str
    """Where the application is mounted."""


@dataclass(frozen=True)
class Operation:
    """A handler takes the `Service`, and then what it names among `caller`, `body`, `query`,
    `headers` and the path's parameters. Without `caller`, it is open to anyone.
    """

    method: str
    path: str
    handler: Callable[..., Awaitable[Any]]
    takes: Mapping[str, Any]
    returns: Any
    statuses: tuple[int, ...]
    """Those that it may give besides the ones that follow from what it takes."""

    async def respond(self, service: Service, request: Request) -> Response:
        given: dict[str, Any] = dict(request.path_params)
        if "caller" in self.takes:
            given["caller"] = caller = await _authenticate(service.journal, request)
            # Here, so that no handler can forget it. An approval's id starts with its run's.
            if request.path_params:
                run_id = given.get("run_id") or given["approval_id"].partition("-")[0]
                await service.journal.record(run_id, tenant=caller.tenant)
        if "headers" in self.takes:
            given["headers"] = read_headers(request, self.takes["headers"])
        if "query" in self.takes:
            given["query"] = read_query(request, self.takes["query"])
        if "body" in self.takes:
            given["body"] = await read_body(request, self.takes["body"])
        value = await self.handler(service, **given)
        return value if isinstance(value, Response) else as_json(value)


class Operations(list[Operation]):
    def add(
        self, method: str, path: str, *statuses: int, returns: type[msgspec.Struct] | None = None
    ) -> Callable[[Handler], Handler]:
        """`returns` is for a handler that makes its own `Response`."""

        def register(handler: Handler) -> Handler:
            takes = get_type_hints(handler)
            kind = takes.pop("return")
            self.append(Operation(method, path, handler, takes, returns or kind, statuses))
            return handler

        return register


async def _authenticate(journal: Journal, request: Request) -> Caller:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    token = token.strip()
    if scheme.lower() != "bearer" or not token:
        message = "Send a token, as `Authorization: Bearer TOKEN`."
    elif tenant := await journal.tokens.tenant_of(token):
        return Caller(tenant, token, request.scope.get("root_path", ""))
    else:
        message = "The token is unknown or revoked."
    raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
