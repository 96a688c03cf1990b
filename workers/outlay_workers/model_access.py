"""One tool call's way to the model."""

import inspect
from typing import Any

from outlay_protocol.errors import UsageError
from outlay_protocol.messages import Endpoint


class ModelAccess:
    def __init__(self, endpoint: Endpoint | None = None, *, is_async: bool = False) -> None:
        self._endpoint, self._is_async = endpoint, is_async
        self._client: Any = None

    @property
    def client(self) -> Any:
        if not self._endpoint:
            raise UsageError(
                "context.client works only in a running tool, on its supervisor's machine. With"
                " NATS, give the tool host=True."
            )
        if not self._client:
            from outlay_workers.clients import async_client, sync_client

            self._client = (async_client if self._is_async else sync_client)(self._endpoint)
        return self._client

    async def aclose(self) -> None:
        if self._client and inspect.isawaitable(closing := self._client.close()):
            await closing
