import datetime
import decimal
import enum
import json
import math
import subprocess
import sys
import threading
from pathlib import Path
from typing import Annotated, Any, Literal

import anyio
import msgspec
import pytest

from outlay_protocol.errors import UsageError
from outlay_protocol.framing import frame
from outlay_protocol.messages import Call, Prepared
from outlay_workers.contract import (
    AuthFailed,
    InvalidArguments,
    Preview,
    RateLimited,
    ToolContext,
    ToolError,
    ToolResult,
)
from outlay_workers.loading import load_source, load_tools, source_of
from outlay_workers.replies import LARGEST_DATA, to_json
from outlay_workers.tools import tool
from support.tool_calls import Caller


class Guest(msgspec.Struct):
    age: Annotated[int, msgspec.Meta(ge=0)]


class Colour(enum.Enum):
    RED = "red"


def in_order(call):
    if call.leave <= call.arrive:
        raise InvalidArguments(leave="must be after arrive")


@tool(effect="read", validate=in_order)
def book(
    city: str,
    arrive: datetime.date,
    leave: datetime.date,
    rooms: Annotated[int, msgspec.Meta(ge=1, le=9)] = 1,
    board: Literal["none", "full"] = "none",
    guest: Guest | None = None,
):
    """Find a room."""
    return {"nights": (leave - arrive).days, "age": guest and guest.age}


CIRCULAR = []
CIRCULAR.append(CIRCULAR)
STAY = {"city": "Oslo", "arrive": "2030-01-01", "leave": "2030-01-03"}


def giving(outcome, **options):
    def give():
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    return Caller([tool(give, **options)])


async def read_on(call, name):
    pages, start = [await call(name)], 0
    while not pages[-1]["is_complete"]:
        start += len(pages[-1]["data"])
        assert f'"continue_from": {start}' in pages[-1]["next_action_hint"]
        assert len(pages[-1]["data"]), "a page made no progress"
        pages.append(await call(name, continue_from=start))
    assert all(len(to_json(page["data"])) <= LARGEST_DATA for page in pages)
    return [page["data"] for page in pages]


def test_the_schema_and_description_come_from_the_function():
    schema = book.spec.input_schema
    assert (book.name, book.spec.description) == ("book", "Find a room.")
    assert schema["required"] == ["city", "arrive", "leave"]
    assert schema["properties"]["rooms"] == {
        "type": "integer",
        "minimum": 1,
        "maximum": 9,
        "default": 1,
    }
    assert schema["$defs"]["Guest"]["required"] == ["age"]
    assert book("Oslo", datetime.date(2030, 1, 1), datetime.date(2030, 1, 2))["nights"] == 1


def test_a_bare_tool_is_assumed_to_write():
    @tool
    def bare(): ...

    assert (bare.spec.effect, bare.spec.max_polls, bare.spec.host) == ("write", 0, False)
    assert tool(bare.function, poll=True).spec.max_polls == 20


def untyped(a): ...
def variadic(*a: int): ...
def unknown_type(a: threading.Thread): ...
def fine(): ...


@pytest.mark.parametrize(
    ("function", "options", "cause"),
    [
        (untyped, {}, "annotation"),
        (variadic, {}, "by name"),
        (unknown_type, {}, "Thread"),
        (lambda: 0, {}, "pass name="),
        (fine, {"effect": "reads"}, "effect"),
        (fine, {"timeout": 0}, "timeout"),
        (fine, {"timeot": 1}, "timeot"),
        (fine, {"poll": -1}, "poll"),
        (fine, {"poll": "yes"}, "poll"),
    ],
)
def test_a_function_that_cannot_be_a_tool_is_told_why(function, options, cause):
    with pytest.raises(UsageError, match=cause):
        tool(function, **options)


async def test_arguments_arrive_as_their_types():
    result = await Caller([book])("book", **STAY, guest={"age": 3})
    assert result.pop("query_summary").startswith('book(city="Oslo", arrive="2030-01-01"')
    assert result == {
        "status": "success",
        "data": {"nights": 2, "age": 3},
        "is_complete": True,
        "next_action_hint": "Use this result.",
    }


async def test_paths_and_other_common_types_can_be_arguments():
    @tool
    def take(
        path: Path,
        counts: dict[int, str],
        price: decimal.Decimal,
        colour: Colour,
        out: Path = Path("o"),
    ):
        return [path.suffix, sum(counts), price * 2, colour.name, out.name]

    call = Caller([take])
    arguments = {"counts": {"1": "a", "2": "b"}, "price": "0.1", "colour": "red"}
    assert (await call("take", path="a.py", **arguments))["data"] == [".py", 3, "0.2", "RED", "o"]
    assert list((await call("take", path=1, **arguments))["errors"]) == ["path"]


class Step(msgspec.Struct):
    id: str
    after: list[str] = []
    steps: "list[Step]" = []


class Count(msgspec.Struct, tag=True):
    value: int


class Label(msgspec.Struct, tag=True):
    value: str


def parsed_as(kind, value):
    def take(it: kind): ...

    return tool(take).parameters.parse({"it": value})["it"]


@pytest.mark.parametrize(
    ("kind", "sent", "meant"),
    [
        (int, "5", 5),
        (float, "5", 5.0),
        (bool, "true", True),
        (int | None, "null", None),
        (Literal[1, 2], "2", 2),
        (Literal["all"] | int, "5", 5),
        (dict[str, int], '{"a": "1"}', {"a": 1}),
        (tuple[str, int], ["1", "2"], ("1", 2)),
        (Guest | None, '{"age": "3"}', Guest(3)),
        (list[Step], '[{"id": "1"}]', [Step("1")]),
        (
            list[Step],
            [{"id": "1", "steps": ['{"id": "2", "after": "[\\"1\\"]"}']}],
            [Step("1", steps=[Step("2", ["1"])])],
        ),
        (
            list[Count | Label],
            [{"type": "Count", "value": "1"}, {"type": "Label", "value": "1"}],
            [Count(1), Label("1")],
        ),
    ],
)
def test_an_argument_may_come_as_json_in_a_string(kind, sent, meant):
    parsed = parsed_as(kind, sent)
    assert (parsed, type(parsed)) == (meant, type(meant))


@pytest.mark.parametrize("kind", [str, str | list[str], str | None, Any])
@pytest.mark.parametrize("text", ['["a"]', "null", '"a"'])
def test_a_string_stays_one_where_it_is_allowed(kind, text):
    assert parsed_as(kind, text) == text
    assert parsed_as(tuple[kind, int], [text, "1"]) == (text, 1)


@pytest.mark.parametrize(
    "text", ["plenty", "true", "1.5", "[1]", '"1"', "", "9" * 5000, "[" * 50_000], ids=len
)
def test_a_string_of_another_type_is_refused_as_a_string(text):
    with pytest.raises(InvalidArguments) as refusal:
        book.parameters.parse(STAY | {"rooms": text})
    assert refusal.value.errors == {"rooms": "Expected `int`, got `str`"}


async def test_a_decoded_argument_is_validated_and_fingerprinted_like_any_other():
    call = Caller([book])
    assert (await call("book", **STAY, rooms="0"))["errors"] == {"rooms": "Expected `int` >= 1"}
    quoted, plain = (call.prepare("book", **STAY, rooms=rooms) for rooms in ("2", 2))
    assert quoted.fingerprint == plain.fingerprint != ""


def test_decoding_goes_only_so_deep():
    with pytest.raises(InvalidArguments, match="got `str`"):
        parsed_as(Step, '{"id": "a", "steps": [' * 100 + "]}" * 100)


async def test_every_wrong_field_is_named_at_once():
    wrong = {"arrive": "soon", "leave": "2030-01-01", "rooms": 0, "guest": {"age": -1}, "pets": 1}
    result = await Caller([book])("book", **wrong)
    assert (result["status"], result["retryable_after_correction"]) == ("validation_error", True)
    assert set(result["errors"]) == {"city", "arrive", "rooms", "guest", "pets"}


async def test_a_rule_across_fields_stops_the_call():
    result = await Caller([book])("book", **STAY | {"leave": "2029-01-01"})
    assert result["errors"] == {"leave": "must be after arrive"}


@pytest.mark.parametrize(
    "arguments",
    ["[]", "{", r'{"city": "\ud800"}', '{"city":' + "[" * 50_000, '{"rooms":' + "9" * 5000 + "}"],
    ids=["list", "cut", "surrogate", "nested", "digits"],
)
def test_arguments_that_cannot_be_decoded_are_the_models_to_correct(arguments):
    intent = Caller([book]).toolbox.prepare(Call("1", "book", arguments))
    assert json.loads(intent.refusal)["status"] == "validation_error"


async def test_an_unknown_tool_is_refused():
    assert (await Caller([book])("boko"))["error_type"] == "not_found"


def test_calls_that_mean_the_same_share_a_fingerprint():
    @tool(normalise=lambda call: set(call.words.split()))
    def find(words: str): ...

    @tool
    def label(names: dict[int, str]): ...

    call = Caller([book, find, label])

    def mark(name, **arguments):
        return call.prepare(name, **arguments).fingerprint

    assert mark("book", **STAY) == mark("book", rooms=1, **dict(reversed(STAY.items())))
    assert mark("book", **STAY) != mark("book", rooms=2, **STAY)
    assert mark("find", words="a b") == mark("find", words="b a") != mark("find", words="a")
    assert mark("label", names={1: "a", 2: "b"}) == mark("label", names={2: "b", 1: "a"}) != ""


@pytest.mark.parametrize("nothing", [[], "", {}, iter(()), ToolResult([])])
async def test_empty_is_success_with_a_hint_not_to_retry(nothing):
    result = await giving(nothing)("give")
    assert result["status"] == "success"
    assert "Don't retry" in result["next_action_hint"]


async def test_an_author_can_set_every_field():
    fields = {
        "query_summary": "q",
        "total_matches": 9,
        "is_complete": False,
        "next_action_hint": "h",
    }
    assert await giving(ToolResult([1], **fields))("give") == {
        "status": "success",
        "data": [1],
        **fields,
    }


async def test_a_failure_that_is_returned_is_as_whole_as_one_that_is_raised():
    result = await giving(ToolResult("no", status="error"))("give")
    assert (result["error_type"], result["retryable"], result["data"]) == ("failed", False, "no")


@pytest.mark.parametrize("wrong", [{"status": "ok"}, {"total_matches": "9"}, {"is_complete": None}])
async def test_a_malformed_result_is_an_error_and_not_a_malformed_envelope(wrong):
    assert (await giving(ToolResult(1, **wrong))("give"))["error_type"] == "exception"


async def test_a_typed_error_says_how_to_retry():
    error = RateLimited("slow down", retry_after=1.5, max_retries=3, user_facing_message="Busy.")
    expected = {
        "status": "error",
        "error_type": "rate_limit",
        "error_message": "slow down",
        "retryable": True,
        "retry_after_ms": 1500,
        "max_retries_remaining": 3,
        "user_facing_message": "Busy.",
    }
    assert expected.items() <= (await giving(error)("give")).items()


@pytest.mark.parametrize(
    ("outcome", "kind"),
    [
        (AuthFailed("no"), "auth"),
        (KeyError("k"), "exception"),
        (SystemExit(1), "exception"),
        (ToolError("odd data", data=CIRCULAR), "exception"),
        (RateLimited("odd wait", retry_after=math.inf), "exception"),
        (RateLimited("odd wait", retry_after="5"), "exception"),
        (CIRCULAR, "exception"),
    ],
)
async def test_any_other_failure_is_an_error_not_to_retry(outcome, kind):
    result = await giving(outcome)("give")
    assert (result["status"], result["error_type"], result["retryable"]) == ("error", kind, False)


async def test_a_generator_runs_off_the_event_loop_and_gives_all_or_nothing():
    @tool
    def numbers(fail: bool):
        yield threading.current_thread() is threading.main_thread()
        if fail:
            raise ValueError("halfway")

    @tool
    async def later():
        yield 1

    call = Caller([numbers, later])
    assert (await call("numbers", fail=False))["data"] == [False]
    assert (await call("numbers", fail=True))["data"] is None
    assert (await call("later"))["data"] == [1]


async def test_lone_surrogates_never_reach_an_encoder():
    assert (await giving({"a\udce9": ["\ud800"]})("give"))["data"] == {"a\ufffd": ["\ufffd"]}
    assert (await giving(ValueError("\udce9"))("give"))["error_message"] == "ValueError: \ufffd"
    intent = giving(1, preview=lambda context, call: Preview("\udce9")).prepare("give")
    assert "\ufffd".encode() in frame(Prepared([intent]))


async def test_big_integers_travel_exactly():
    @tool
    def double(number: int):
        return [2 * number] * 1000

    assert (await Caller([double])("double", number=10**30 + 1))["data"][0] == 2 * 10**30 + 2


@pytest.mark.parametrize("text", ["x" * 50_000, '"\x01😀я' * 9_000], ids=["plain", "escaped"])
async def test_long_text_is_read_on_to_its_end(text):
    assert "".join(await read_on(giving(text), "give")) == text


@pytest.mark.parametrize("items", [list(range(10_000)), ["x" * 7_997] * 5, ["x" * 15_996] * 3])
async def test_a_long_list_is_cut_between_items(items):
    pages = await read_on(giving(items), "give")
    assert [item for page in pages for item in page] == items


@pytest.mark.parametrize("value", [{"a": "я" * 20_000}, ["x" * 20_000, 1], ["x" * 15_997] * 2])
async def test_anything_else_is_cut_as_json_text(value):
    assert json.loads("".join(await read_on(giving(value), "give"))) == value


async def test_reading_on_never_repeats_a_change():
    runs = []

    @tool
    def change(n: int = 0):
        runs.append(n)
        return "x" * 20_000

    call = Caller([change])
    await call("change")
    intent = call.prepare("change", continue_from=16_000)
    assert intent.reads_on
    for n in range(1, 6):
        await call("change", n=n)
    assert (await call.run(intent))["data"] == "x" * 4_000
    assert (await call("change", n=9, continue_from=5))["error_type"] == "not_found"
    assert runs == [0, 1, 2, 3, 4, 5]
    assert "continue_from" in (await call("change", continue_from=-1))["errors"]


async def test_reading_on_continues_the_latest_result():
    results = iter(["a" * 20_000, "short"])
    call = Caller([tool(lambda: next(results), name="next")])
    await call("next")
    await call("next")
    assert (await call("next", continue_from=16_000))["error_type"] == "not_found"


async def test_the_context_is_hidden_and_reports_only_what_a_call_saw():
    @tool
    def look(context: ToolContext, name: str):
        context.seen[name] = "v"
        return sorted(context.seen)

    call = Caller([look])
    await call("look", name="a")
    finished = await call.toolbox.run(call.prepare("look", name="b").call_id)
    assert (json.loads(finished.result)["data"], finished.seen) == (["a", "b"], {"b": "v"})
    assert list(look.spec.input_schema["properties"]) == ["name"]


async def test_blocking_tools_run_side_by_side():
    everyone, results = threading.Barrier(50, timeout=30), []
    call = Caller([tool(lambda: everyone.wait(), name="meet")])

    async def meet():
        results.append((await call("meet"))["data"])

    async with anyio.create_task_group() as group:
        for _ in range(50):
            group.start_soon(meet)
    assert sorted(results) == list(range(50))


TOOLS = "from outlay_workers.tools import tool\n@tool\ndef hello(): return 'hi'\nalias = hello\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_another_process_finds_a_tool_from_a_file(folder):
    (folder / "json.py").write_text("import tools_neighbour\n" + TOOLS)
    (folder / "tools_neighbour.py").touch()
    [hello] = load_tools(str(folder / "json.py"))
    script = (
        "from outlay_workers.loading import *;"
        f"print(load_source({source_of(hello)!r})(), hasattr(__import__('json'), 'loads'))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"hi True\n"


def test_tools_load_from_a_module():
    assert load_tools(__name__) == [book]
    assert load_source(source_of(book)) is book
    assert source_of(tool(fine)) is None


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "FileNotFoundError"),
        ("def (", "SyntaxError"),
        ("import no_such_module", "no_such_module"),
        ("raise SystemExit('a\\nb')", "a b"),
        ("x = 1", "has no tools"),
    ],
)
def test_a_file_that_will_not_load_gets_one_line(folder, source, cause):
    if source:
        (folder / "tools.py").write_text(source)
    with pytest.raises(UsageError, match=cause) as raised:
        load_tools(str(folder / "tools.py"))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(("guard", "importable"), [("__name__ == '__main__'", True), ("1", False)])
def test_a_script_is_importable_only_if_that_would_not_run_it_again(folder, guard, importable):
    ending = f"from outlay_workers.loading import *\nif {guard}: print(bool(source_of(hello)))"
    (folder / "app.py").write_text(TOOLS + ending)
    assert (
        subprocess.check_output([sys.executable, folder / "app.py"]) == f"{importable}\n".encode()
    )
