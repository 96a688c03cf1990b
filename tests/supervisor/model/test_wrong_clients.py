"""A client of the wrong kind gets one line that says what to pass."""

import anthropic
import httpx2
import pytest

from outlay import Supervisor, UsageError
from outlay.testing import ScriptedModel

KEY = "sk-made-up-for-this-test"


class AsyncOpenAI:
    base_url = httpx2.URL("http://scripted.invalid")

    async def post(self): ...
    def with_options(self): ...
    def __repr__(self):
        return KEY


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: anthropic.Anthropic(api_key=KEY), "of Anthropic: pass anthropic.AsyncAnthropic("),
        (lambda: anthropic.AnthropicBedrock, "pass anthropic.AsyncAnthropicBedrock("),
        (lambda: anthropic.AsyncAnthropic, "not the class AsyncAnthropic"),
        (AsyncOpenAI, "of AsyncOpenAI: pass anthropic.AsyncAnthropic("),
        (lambda: KEY, "api_key=..., base_url=..."),
        (lambda: {"api_key": KEY}, "of dict"),
        (ScriptedModel, ".client()"),
        (lambda: ScriptedModel().client, "call it"),
    ],
)
def test_a_wrong_client_is_told_what_to_pass(make, advice):
    with pytest.raises(UsageError) as refusal:
        Supervisor(client=make(), journal=":memory:").run_sync("Do it.")
    message = str(refusal.value)
    assert advice in message
    assert KEY not in message and "\n" not in message
