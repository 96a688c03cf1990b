"""A gateway in front of the scripted model. It changes what comes back, but not the real bill."""

import json

import anyio
import httpx2


class Relay:
    """Stands in for its model. `edit` gets each reply's events, and returns those to pass on.

    `intercept` gets each request's body, and may return a response in the model's place.
    """

    def __init__(self, model, edit=None, intercept=None):
        self._model, self._edit, self._intercept = model, edit, intercept
        self._upstream = model.client()
        self.bodies = []

    def __getattr__(self, name):
        return getattr(self._model, name)

    def client(self):
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(self._answer))
        return self._upstream.with_options(http_client=http)

    async def _answer(self, request):
        self.bodies.append(body := json.loads(request.content))
        if self._intercept and (response := self._intercept(body)):
            return response
        response = await self._upstream._client.send(request)
        if response.status_code != 200 or not self._edit:
            return httpx2.Response(
                response.status_code, headers=response.headers, content=response.content
            )
        lines = response.text.split("\n")
        edited = self._edit([json.loads(line[5:]) for line in lines if line.startswith("data:")])
        if isinstance(edited, httpx2.Response):
            return edited
        return httpx2.Response(200, content=as_sse(edited))


def as_sse(stream):
    return "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in stream).encode()


def slowly(stream):
    """An `edit` that sends an event a second."""

    async def paced():
        for event in stream:
            await anyio.sleep(1)
            yield as_sse([event])

    return httpx2.Response(200, content=paced())


def refusing(status, message, headers=None, **error):
    body = {"type": "error", "error": {"type": "api_error", "message": message, **error}}
    return httpx2.Response(status, json=body, headers=headers)


def reporting(start=None, end=None):
    """An `edit` that passes the counts at a reply's start and end through these functions."""

    def edit(stream):
        for event in stream:
            if start and event["type"] == "message_start":
                event["message"]["usage"] = start(event["message"]["usage"])
            elif end and event["type"] == "message_delta":
                event["usage"] = end(event["usage"])
        return stream

    return edit
