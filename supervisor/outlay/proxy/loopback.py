"""A supervisor's proxy for the programs on its own machine. It listens once one needs it."""

import contextlib
import functools
import os
import re
import secrets
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

from anyio.abc import SocketListener, TaskGroup

from outlay.engine.books.stops import Fatal
from outlay.engine.outside.tab import Tab
from outlay.model.redaction import Redactor
from outlay.pool.toolset import worker_environment
from outlay.proxy.api import MessagesApi, Payer
from outlay.proxy.listener import serve
from outlay_protocol.messages import Endpoint

if TYPE_CHECKING:
    from outlay.model.gateway import Gateway

_HOST = "127.0.0.1"
_BACKLOG = 2_048
# Claude Code asks whether it may use each new key, and knows one by its last 20 characters.
_TOKEN_END = "-good-for-one-run-only"
_CHOICES = re.compile(r"ANTHROPIC_(\w*MODEL\w*|BETAS|LOG)")
_OTHER_WAYS_OUT = re.compile(
    r"CLAUDE_CODE_(USE_(BEDROCK|VERTEX|FOUNDRY|MANTLE|ANTHROPIC_\w+)|OAUTH_\w+)"
)


class Loopback:
    def __init__(self, gateway: "Gateway", redactor: Redactor, group: TaskGroup) -> None:
        self._gateway, self._redactor, self._group = gateway, redactor, group
        self._tabs: dict[str, Tab] = {}

    @contextlib.contextmanager
    def endpoint_for(self, tab: Tab) -> Iterator[Endpoint]:
        endpoint = Endpoint(self._url, f"outlay-{secrets.token_hex(16)}{_TOKEN_END}")
        self._tabs[endpoint.token] = tab
        try:
            yield endpoint
        finally:
            del self._tabs[endpoint.token]

    def environment(self, endpoint: Endpoint) -> dict[str, str]:
        inherited = worker_environment(self._redactor, self._gateway.provider)
        variables = {n: v for n, v in inherited.items() if not _OTHER_WAYS_OUT.fullmatch(n)}
        variables |= {n: v for n, v in os.environ.items() if _CHOICES.fullmatch(n)}
        exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        exempt = exempt if exempt == "*" else ",".join(filter(None, [exempt, _HOST]))
        own = {"ANTHROPIC_BASE_URL": endpoint.url, "ANTHROPIC_API_KEY": endpoint.token}
        return variables | own | {"no_proxy": exempt, "NO_PROXY": exempt}

    @functools.cached_property
    def _url(self) -> str:
        try:
            listening = socket.create_server((_HOST, 0), backlog=_BACKLOG)
        except OSError as error:
            raise Fatal(f"Outlay can't listen on {_HOST}: {error}.") from error
        self._group.start_soon(self._serve, listening)
        return f"http://{_HOST}:{listening.getsockname()[1]}"

    async def _serve(self, listening: socket.socket) -> None:
        await serve(MessagesApi(self._sign_in), await SocketListener.from_socket(listening))

    async def _sign_in(self, token: str) -> Payer | None:
        tab = self._tabs.get(token)
        return Payer(self._gateway, tab.take, tab.hear_of) if tab else None
