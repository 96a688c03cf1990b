"""Runs the application under uvicorn, from the first connection to the last parked run."""

import contextlib
import signal
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import anyio
import uvicorn

from outlay.concurrency import task_group
from outlay.runtime.supervisor import Supervisor
from outlay.service.app import create_app
from outlay.service.workspaces import Workspaces
from outlay_protocol.budget import Budget
from outlay_protocol.errors import UsageError

_BACKLOG = 2_048
_LAST_RESPONSE_SECONDS = 3


class _Server(uvicorn.Server):
    # Uvicorn's own handlers raise the signal again, which would kill us before runs are parked.
    capture_signals = staticmethod(contextlib.nullcontext)  # type: ignore[assignment]


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Can't listen on {host!r}, port {port}: {error}.") from error
    # Connections inherit it. Without it, each response waits 40 ms between its head and its body.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = "localhost" if host in ("0.0.0.0", "::") else host
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def serve(
    supervisor: Supervisor,
    listener: socket.socket,
    *,
    workspaces: Path,
    max_budget: Budget,
    on_ready: Callable[[], Awaitable[None]],
    on_stop: Callable[[], None],
) -> None:
    """Until SIGINT or SIGTERM, after which runs drain. A second signal parks them at once."""
    app = create_app(supervisor, workspaces=workspaces, max_budget=max_budget)
    server = _Server(
        uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_graceful_shutdown=_LAST_RESPONSE_SECONDS,
        )
    )
    draining = anyio.CancelScope()

    async def stop_serving() -> None:
        # Uvicorn would give tenants' calls only a moment. Runs are draining meanwhile.
        draining.deadline = anyio.current_time() + supervisor.drain + _LAST_RESPONSE_SECONDS
        with anyio.move_on_after(supervisor.drain):
            await app.state.finish_calls()
        server.should_exit = True

    async def heed(signals: AsyncIterator[int]) -> None:
        await anext(signals)
        group.start_soon(stop_serving)
        app.state.close_streams()
        on_stop()
        await anext(signals)
        server.should_exit = True
        draining.cancel()

    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
        async with task_group() as group:
            group.start_soon(heed, signals)
            with draining:
                async with supervisor:
                    supervisor.check(max_budget)
                    Workspaces(workspaces).prepare(supervisor.journal.path)
                    await on_ready()
                    with anyio.CancelScope(shield=True):
                        await server.serve([listener])
            group.cancel_scope.cancel()
