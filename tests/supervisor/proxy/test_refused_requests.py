"""What is not sent on gets a clear error in the API's shape, and costs nothing."""

import json

import pytest

from outlay import Budget
from outlay.testing import ScriptedModel
from support.outside import LOOKUP, asking, at_once, on_account, task
from support.relay import Relay, refusing
from support.rig import ended

SEARCH = {"type": "web_search_20250305", "name": "web_search"}
ADDED = {"type": "tool_addition", "tool": {"definition": SEARCH}}
UNBOUNDED = [
    ("tools.1", {"tools": [LOOKUP, SEARCH]}),
    ("tools.0", {"tools": [{"type": "not_invented_20300101", "name": "x"}]}),
    ("tools.0.allowed_callers", {"tools": [LOOKUP | {"allowed_callers": ["code_execution_1"]}]}),
    ("messages.0.content.0.tool", asking([ADDED])),
    ("mcp_servers", {"mcp_servers": [{"name": "x"}]}),
    ("container", {"container": "c"}),
    ("compaction", {"compaction": {}}),
    ("fallbacks", {"fallbacks": "default"}),
    ("thread", {"thread": {}}),
    ("resumption.token", {"resumption": {"token": "t"}}),
    ("context_management.edits.0", {"context_management": {"edits": [{"type": "compact_1"}]}}),
    ("model", {"model": "no-such-model"}),
]


def nested(depth):
    block = '{"type":"tool_result","content":[' * depth + "]}" * depth
    return json.dumps(asking(["?"])).replace('"?"', block).encode()


@pytest.mark.virtual_time
async def test_a_request_whose_cost_has_no_bound_is_refused_by_its_field():
    harmless = {
        "tools": [
            LOOKUP | {"allowed_callers": ["direct"]},
            {"type": "bash_20250124", "name": "sh"},
        ],
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
        "mcp_servers": [],
        "container": None,
    }
    async with on_account(model := ScriptedModel()) as program:
        for field, fields in UNBOUNDED:
            status, kind, words = (await program.send(asking() | fields)).refusal
            assert (status, kind, words.partition(":")[0]) == (400, "invalid_request_error", field)
        assert (await program.send(asking() | harmless)).status == 200
    assert (*ended(program.result), len(program.calls), model.calls) == ("completed", "done", 1, 1)


async def test_bad_input_is_named():
    count = "POST /v1/messages/count_tokens"
    async with on_account(ScriptedModel()) as program:
        for status, words, *sent in [
            (401, "not one of its tokens", asking(), "POST /v1/messages", {"x-api-key": "wrong"}),
            (401, "not one of its tokens", b"", "GET /v1/models", {"x-api-key": ""}),
            (400, "truncated", b""),
            (400, "malformed", b"not JSON"),
            (400, "not a request", b'{"model": "\xff"}'),
            (400, "not a request", asking("\ud83d")),
            (400, "got `array`", [asking()]),
            (400, "got `array`", [], count),
            (400, "`model`", {"messages": asking()["messages"]}, count),
            (400, "`max_tokens`", asking(max_tokens=-1)),
            (400, "`messages`", asking(messages=[])),
            (400, "`messages[0].content[0]`", asking(["a string"])),
            *((400, "nested", nested(depth)) for depth in (70, 400, 470, 50_000)),
            (413, "objects", asking(extra=[{}] * 200_001)),
            (413, "32 MB", b" " * (32 * 2**20 + 1)),
            (404, "serves only", asking(), "POST /v1/messages/batches"),
            (404, "serves only", b"", "GET /v1/messages"),
            (404, "serves only", b"", "GET /v1/models/../files"),
            (404, "serves only", asking(), "POST /v1/messages?a=#"),
        ]:
            refusal = (await program.send(*sent)).refusal
            assert refusal[0] == status and words in refusal[2], refusal
    assert (*ended(program.result), program.calls) == ("completed", "done", [])


def spoilt(value, wrong):
    """Each copy of it that has `wrong` in one place."""
    yield wrong
    if isinstance(value, dict):
        yield from (value | {k: bad} for k, v in value.items() for bad in spoilt(v, wrong))
    elif isinstance(value, list):
        for n, each in enumerate(value):
            yield from ([*value[:n], bad, *value[n + 1 :]] for bad in spoilt(each, wrong))


@pytest.mark.parametrize("wrong", [None, 10**400, [[]], {"type": {}}], ids=lambda w: str(w)[:6])
@pytest.mark.virtual_time
async def test_a_wrong_shape_anywhere_is_refused_here_or_by_the_server(wrong):
    text = {"type": "text", "text": "a"}
    document = {"type": "document", "source": {"type": "content", "content": [text]}}
    results = [document, {"type": "tool_reference", "tool_name": "lookup"}]
    said = [{"type": "thinking", "signature": "s"}, {"type": "tool_use", "name": "a", "input": {}}]
    body = task(thinking={"budget_tokens": 9_000}, tool_choice={"type": "auto"}, system=[text])
    body["messages"] += [
        {"role": "assistant", "content": said},
        {"role": "user", "content": [{"type": "tool_result", "content": results}]},
    ]
    model = Relay(ScriptedModel(), intercept=lambda _: refusing(400, "The server's own."))
    # With one step, each that may call tools is also made into a wrap-up.
    async with on_account(model, Budget(usd=5, steps=1)) as program:
        answers = [await program.send(each) for each in spoilt(body, wrong)]
    assert {(answer.status in (400, 429), answer.json["type"]) for answer in answers} == {
        (True, "error")
    }
    assert model.bodies and program.result.spent.usd == 0


async def test_a_request_of_very_many_parts_keeps_no_other_waiting():
    huge = task()
    huge["messages"] += [{"role": role, "content": "a"} for role in ("assistant", "user")] * 5_000
    answered = []

    async def send(body):
        answered.append((await program.send(body)).status)

    async with on_account(ScriptedModel(), Budget(usd=0.004)) as program:
        await at_once([send(huge), send(asking(max_tokens=9))])
    assert answered == [200, 429]
