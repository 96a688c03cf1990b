"""The scripted model: checks a request, asks the script, bills the reply and sends it."""

import logging
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import httpx2
import msgspec

from outlay.testing import rules, wire
from outlay.testing.bill import Bill
from outlay.testing.output import Output
from outlay.testing.prompt import Cache, Prompt, remember
from outlay.testing.rules import Refused
from outlay.testing.script import Director, Json, Reply, Request, Script
from outlay.testing.server import serving
from outlay.testing.transport import Transport

if TYPE_CHECKING:
    import anthropic

_MESSAGES = "/v1/messages"
_COUNT_TOKENS = "/v1/messages/count_tokens"
_MOST_REFUSALS_KEPT = 100
_TIMEOUTS = (408, 504, 524)


class ScriptedModel:
    """A Messages API that says what its script says, and keeps its own bill.

    `script` is a function from a `Request` to a reply, a list of replies by turn, or a dict from
    a phrase in the conversation's first message to either. `price` is dollars per million input
    and output tokens, in place of the model's list price.
    """

    def __init__(
        self,
        script: Script | None = None,
        *,
        plan: Sequence[Mapping[str, Any]] | None = None,
        verdicts: Iterable[bool | str] | None = None,
        latency: float = 0.0,
        cache: bool = True,
        context_window: int = 1_000_000,
        delta_size: int | None = None,
        keep_requests: bool = True,
        price: tuple[float, float] | None = None,
    ) -> None:
        self.latency = latency
        self.context_window = context_window
        self.delta_size = delta_size
        self.requests: list[Request] = []
        """Every request that was well formed, in order of arrival, apart from renewals."""
        self.renewals = 0
        """How many requests only kept a prompt in the cache. The script doesn't see those."""
        self.refused: list[str] = []
        """Why each of the others was refused, and any error that the script raised."""
        self._keep_requests = keep_requests
        self._director = Director(script, plan, verdicts)
        self._cache = Cache() if cache else None
        self._bill = Bill(price)
        self._attempts: OrderedDict[tuple[int, int, bool], int] = OrderedDict()

    @property
    def nano_usd(self) -> int:
        return self._bill.nano_usd

    @property
    def usd(self) -> float:
        return self._bill.nano_usd / 10**9

    @property
    def tokens(self) -> int:
        """All billed input, cached or not, plus output."""
        return self._bill.tokens

    @property
    def calls(self) -> int:
        """How many calls were billed."""
        return self._bill.calls

    def client(self) -> "anthropic.AsyncAnthropic":
        """A real client that reaches this model without a socket."""
        import anthropic  # slow to load, and `serve` has no need of it

        http = httpx2.AsyncClient(transport=Transport(self._respond), trust_env=False)
        url = "http://scripted.invalid"
        return _threadless(anthropic.AsyncAnthropic(api_key="any", base_url=url, http_client=http))

    def serve(self, *, api_key: str | None = None) -> AbstractContextManager[str]:
        """Listen on a free loopback port, and give the base URL. Other keys get 401."""
        return serving(self._respond, api_key)

    async def _respond(self, path: str, content: bytes) -> wire.Response:
        if path not in (_MESSAGES, _COUNT_TOKENS):
            return wire.failure(404, f"The scripted model has no {path}")
        try:
            body, prompt = self._read(content, generating=path == _MESSAGES)
        except Refused as refusal:
            return self._refuse(str(refusal), refusal.status)
        if path == _COUNT_TOKENS:
            return wire.plain({"input_tokens": prompt.tokens})
        if body["max_tokens"] <= 1 and prompt.breakpoints:
            self.renewals += 1
            return self._perform(Request(body), prompt, Reply())
        request = self._record(body)
        try:
            reply = await self._director.reply_to(request)
            response = self._perform(request, prompt, reply)
        except wire.Unreachable:
            raise
        except Exception as error:
            # Left to rise, the SDK would report it as a connection error, and retry.
            logging.getLogger(__name__).exception("The script failed on %r", request)
            return self._refuse(f"The script raised {error!r}", 400)
        response.headers["request-id"] = f"req_{prompt.fingerprint}{request.attempt}"
        is_pinging = response.status == 200 and body.get("stream")
        response.wait = self.latency + (0 if is_pinging else reply.delay)
        return response

    def _refuse(self, reason: str, status: int) -> wire.Response:
        if self._keep_requests or len(self.refused) < _MOST_REFUSALS_KEPT:
            self.refused.append(reason)
        return wire.failure(status, reason)

    def _read(self, content: bytes, *, generating: bool) -> tuple[Json, Prompt]:
        try:
            body = msgspec.json.decode(content, type=Json)
            rules.check_tools(body)
            rules.check_messages(body["messages"])
            if generating:
                rules.check_output(body)
            prompt = Prompt(body)
        except KeyError as missing:
            raise Refused(f"{missing.args[0]}: field required") from None
        except (msgspec.DecodeError, UnicodeError, TypeError, AttributeError) as error:
            raise Refused(f"The request is malformed: {error}") from None
        if not self._bill.can_price(body["model"]):
            raise Refused(f"model: {body['model']} (give ScriptedModel its price)", status=404)
        if generating and prompt.tokens > self.context_window:
            sizes = f"{prompt.tokens} tokens > {self.context_window} maximum"
            raise Refused(f"prompt is too long: {sizes}")
        return body, prompt

    def _record(self, body: Json) -> Request:
        request = Request(body)
        place = hash(request.opening), request.turn, request.may_call
        request.attempt = self._attempts.get(place, 0)
        remember(self._attempts, place, request.attempt + 1)
        if self._keep_requests:
            self.requests.append(request)
        return request

    def _perform(self, request: Request, prompt: Prompt, reply: Reply) -> wire.Response:
        if reply.fault == "unreachable":
            raise wire.Unreachable
        if reply.status:
            if reply.status in _TIMEOUTS:
                self._generate(request, prompt, reply)
            reason = reply.text or f"Scripted error {reply.status}"
            return wire.failure(reply.status, reason, reply.error_code, reply.retry_after)
        if reply.fault == "overloaded":
            return wire.overloaded(streaming=bool(request.body.get("stream")))
        message, output = self._generate(request, prompt, reply)
        if reply.fault == "drop":
            return wire.Response(None)
        if request.body.get("stream"):
            return wire.streamed(message, output.blocks, reply, self.delta_size)
        return wire.unstreamed(message, reply)

    def _generate(self, request: Request, prompt: Prompt, reply: Reply) -> tuple[Json, Output]:
        """Write the message and bill it, whether or not any of it will arrive."""
        serial = f"{prompt.fingerprint}{self.calls}"
        room = min(request.max_tokens, self.context_window - prompt.tokens)
        output = Output(reply, prompt, room, f"toolu_{serial}")
        if not output.truncated:
            stop_reason = reply.stop_reason or ("tool_use" if reply.calls else "end_turn")
        elif room == request.max_tokens:
            stop_reason = "max_tokens"
        else:
            stop_reason = "model_context_window_exceeded"
        usage = self._usage(request, prompt, output, reply.usage or {})
        self._bill.charge(request.model, usage)
        return {
            "id": f"msg_{serial}",
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": [block.whole for block in output.blocks],
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": usage,
        }, output

    def _usage(
        self, request: Request, prompt: Prompt, output: Output, overrides: Mapping[str, Any]
    ) -> Json:
        usage = {
            "input_tokens": prompt.tokens,
            "cache_read_input_tokens": 0,
            "cache_creation_input_tokens": 0,
            "cache_creation": None,
            "output_tokens": output.tokens,
            "output_tokens_details": {"thinking_tokens": output.thinking_tokens},
            "service_tier": "standard",
            "inference_geo": request.body.get("inference_geo") or "global",
            **(self._cache.use(prompt) if self._cache else {}),
        }
        if "cache_creation_input_tokens" in overrides:
            usage["cache_creation"] = None  # its parts would no longer add up
        return usage | dict(overrides)


def _threadless(client: "anthropic.AsyncAnthropic") -> "anthropic.AsyncAnthropic":
    """Stop the client, and every copy of it, from naming its platform in a thread.

    A virtual clock takes that wait for idleness, and jumps to the next deadline.
    """
    copy = client.copy

    def threadless_copy(**options: Any) -> "anthropic.AsyncAnthropic":
        return _threadless(copy(**options))

    vars(client).update(_platform="Unknown", copy=threadless_copy, with_options=threadless_copy)
    return client
