"""Pydantic's types and constraints, as arguments and as values: enforced or refused."""

import dataclasses
import datetime
import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict

import annotated_types as at
import jsonschema
import msgspec
import pydantic
import pytest
from msgspec import Meta, Struct
from pydantic import AfterValidator, BaseModel, Field, HttpUrl, PositiveInt, StringConstraints
from typing_extensions import TypeAliasType, TypeVar

from outlay import InvalidArguments, ToolContext, UsageError, tool
from outlay.engine.run.typed_answer import typed_output
from outlay.testing import ScriptedModel
from outlay_workers.typed import from_json, schema_of, to_json
from support.rig import run
from support.tool_calls import Caller

T = TypeVar("T")
Small = Annotated[int, Field(le=5)]
Slight = Annotated[int, Meta(le=5)]
Tree = TypeAliasType("Tree", "list[Small | Tree]")
Several = TypeAliasType("Several", list[T], type_params=(T,))


class Ticket(BaseModel):
    n: int = Field(le=5, description="How urgent.")


class Span(BaseModel, strict=True):
    start: datetime.date = Field(alias="from")
    end: datetime.date

    @pydantic.model_validator(mode="after")
    def in_order(self):
        if self.end < self.start:
            raise ValueError("it ends before it starts")
        return self


@pydantic.dataclasses.dataclass
class Checked:
    n: Small


@dataclasses.dataclass
class Data:
    n: int = Field(le=5)


@dataclasses.dataclass
class Decorated:
    n: int

    @pydantic.field_validator("n")
    @classmethod
    def small(cls, n):
        return at_most_five(n)


@dataclasses.dataclass
class Mixed:
    ticket: Ticket
    n: Slight = 0
    blob: bytes = b""


class Keys(TypedDict):
    n: "Small"
    other: "NotRequired[Slight]"


class Row(NamedTuple):
    n: int = Field(le=5)


class MixedRow(NamedTuple):
    n: Slight
    m: int = Field(1, le=5)


class Node(Struct, rename="camel", forbid_unknown_fields=True):
    """A branch."""

    top_ticket: Ticket | msgspec.UnsetType | None = msgspec.UNSET
    n: int = Field(default=1, le=5)
    nodes: "list[Node]" = []


class Plain(Struct, tag=True):
    size: Slight


class Other(Struct, tag=True):
    size: int


class Box(Struct, Generic[T]):
    item: T


class Early(BaseModel):
    later: "Later"


@dataclasses.dataclass
class Later:
    n: Slight


class WithMeta(BaseModel):
    n: Slight


@pydantic.dataclasses.dataclass
class Crate(Generic[T]):
    item: T


class Packed(Struct, array_like=True):
    n: Small


def at_most_five(n):
    if n > 5:
        raise ValueError("too many")
    return n


def taking(kind):
    def take(it: kind): ...

    return tool(take)


FIVE, SIX = {"n": 5}, {"n": 6}
SHOWN = [
    (Small, 5, 6),
    (Small | None, None, 6),
    (Annotated[float, Field(gt=0, le=100)], 99.5, 99_999),
    (Annotated[int, at.Gt(0)], 1, 0),
    (Annotated[list[int], at.Len(1, 2)], [1], [1, 2, 3]),
    (PositiveInt, 1, 0),
    (pydantic.conint(le=5), 5, 6),
    (Annotated[str, StringConstraints(pattern="^a")], "ab", "ba"),
    (list[Small], [5], [5, 6]),
    (dict[str, tuple[Small, ...]], {"a": [5]}, {"a": [6]}),
    (NewType("Count", Small), 5, 6),
    (TypeAliasType("Count", Small), 5, 6),
    (Tree, [5, [5]], [5, [6]]),
    (Several[Small], [5], [6]),
    (tuple[Several[Slight], Small], [[5], 5], [[6], 5]),
    (Annotated[int, Meta(le=5), Field(ge=0)], 5, 6),
    (Annotated[int, Meta(le=5), Field(ge=0)], 0, -1),
    (Annotated[list[Ticket], Meta(max_length=1)], [FIVE], [FIVE, FIVE]),
    (Annotated[Ticket, Meta(description="One.")], FIVE, SIX),
    (tuple[Annotated[str, Meta(pattern="^(?!b)")], Small], ["a", 5], ["b", 5]),
    *((kind, FIVE, SIX) for kind in (Ticket, Ticket | None, Checked, Data, Keys, Node)),
    (Keys, FIVE | {"other": 5}, FIVE | {"other": 6}),
    (Row, [5], [6]),
    (MixedRow, [5], [6]),
    (MixedRow, [5, 5], [5, 6]),
    (Mixed, {"ticket": FIVE, "blob": "/w=="}, {"ticket": SIX}),
    (Mixed, {"ticket": FIVE, "n": 5}, {"ticket": FIVE, "n": 6}),
    (Node, {"nodes": [{"topTicket": FIVE}]}, {"nodes": [{"topTicket": SIX}]}),
    (Node, {}, {"top_ticket": FIVE}),
    (Box[Ticket], {"item": FIVE}, {"item": SIX}),
    (
        list[Ticket | Plain | Other],
        [FIVE, {"type": "Other", "size": 6}, {"type": "Plain", "size": 5}],
        [{"type": "Plain", "size": 6}],
    ),
]
UNSHOWN = [
    (Annotated[int, AfterValidator(at_most_five)], 5, 6),
    (Annotated[str, at.Predicate(str.islower)], "a", "A"),
    (Annotated[int, Meta(le=5), Field(le=100)], 5, 6),
    (Annotated[float, Field(ge=0)], 1, "inf"),
    (Decorated, FIVE, SIX),
    (HttpUrl, "https://example.com/", "nowhere"),
    (
        Span,
        {"from": "2030-01-01", "end": "2030-01-02"},
        {"from": "2030-01-03", "end": "2030-01-02"},
    ),
]


@pytest.mark.parametrize(("kind", "good", "bad"), SHOWN + UNSHOWN)
def test_a_constraint_is_enforced_however_it_is_written(kind, good, bad):
    parse = taking(kind).parameters.parse
    value = from_json(json.dumps(good), kind)
    assert parse({"it": good}) == {"it": value}
    assert from_json(to_json(value), kind) == value
    with pytest.raises(InvalidArguments, match=r"^it: "):
        parse({"it": bad})
    with pytest.raises(msgspec.ValidationError):
        from_json(json.dumps(bad), kind)


@pytest.mark.parametrize(("kind", "good", "bad"), SHOWN)
def test_the_schema_says_the_same(kind, good, bad):
    of_tool = jsonschema.Draft202012Validator(taking(kind).spec.input_schema)
    alone = jsonschema.Draft202012Validator(schema_of(kind))
    assert of_tool.is_valid({"it": good}) and alone.is_valid(good)
    assert not of_tool.is_valid({"it": bad}) and not alone.is_valid(bad)


def test_values_arrive_as_the_classes_that_were_named():
    kind = tuple[Node, Mixed, MixedRow, Ticket | Plain]
    text = json.dumps([{"nodes": [{}]}, {"ticket": FIVE}, [2], {"type": "Plain", "size": 1}])
    value = from_json(text, kind)
    assert value == (Node(n=1, nodes=[Node(n=1)]), Mixed(Ticket(n=5)), (2, 1), Plain(1))
    assert type(value[2]) is MixedRow


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (WithMeta, "Meta within WithMeta; use Field"),
        (list[Early], "Meta within Early"),
        (Crate[Slight], "Meta within Crate"),
        (Packed, "array_like"),
        (Annotated[datetime.datetime, at.Timezone(None)], "Timezone"),
        (Annotated[str, Field(pattern="(")], "regex"),
        (tuple[Small, subprocess.Popen], "Popen.*use a model"),
    ],
)
def test_what_cannot_be_enforced_is_refused_in_one_line(kind, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        taking(kind)
    assert "\n" not in str(refusal.value)
    with pytest.raises(TypeError, match=cause):
        schema_of(kind)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="pydantic 1 doesn't run there")
def test_a_field_of_the_old_pydantic_is_refused():
    from pydantic import v1

    with pytest.raises(UsageError, match="use pydantic 2"):
        taking(Annotated[int, v1.Field(le=5)])


def test_a_parameter_takes_no_alias_since_rules_go_by_its_name():
    with pytest.raises(UsageError, match="`it` has an alias"):
        taking(Annotated[str, Field(alias="from")])


@tool
def refund(
    context: ToolContext,
    tickets: list[Ticket],
    usd: float = Field(le=100),
    tries: int = Field(default=5, description="How often."),
    tags: list[str] = Field(default_factory=list),  # noqa: B008
    how: Annotated[Literal[1, 2], Field(description="The way.")] = 1,
    log: Path = Path("log.txt"),
):
    return [sum(ticket.n for ticket in tickets), usd, tries, tags, how, log.suffix]


async def test_a_field_can_be_the_default_of_a_parameter():
    schema = refund.spec.input_schema
    assert schema["required"] == ["tickets", "usd"]
    assert schema["properties"]["usd"] == {"type": "number", "maximum": 100}
    tries = {"type": "integer", "default": 5, "description": "How often."}
    assert schema["properties"]["tries"] == tries
    assert schema["$defs"]["Ticket"]["properties"]["n"]["description"] == "How urgent."
    result = await Caller([refund])("refund", tickets=[FIVE], usd=1)
    assert result["data"] == [5, 1, 5, [], 1, ".txt"]


async def test_each_wrong_field_is_named():
    errors = (await Caller([refund])("refund", tickets=[SIX, {}], tries="x", spare=1))["errors"]
    assert errors.keys() == {"tickets", "usd", "tries", "spare"}
    assert errors["usd"] == "required"
    assert "$[0].n" in errors["tickets"] and "$[1].n" in errors["tickets"]


async def test_json_in_a_string_is_still_read():
    call = Caller([refund])
    result = await call("refund", tickets=json.dumps([json.dumps(FIVE)]), usd="7", how="2")
    assert result["data"] == [5, 7, 5, [], 2, ".txt"]
    assert list((await call("refund", tickets=[], usd="101"))["errors"]) == ["usd"]


class Renamed(BaseModel):
    n: int = Field(validation_alias="in", serialization_alias="out")

    @pydantic.computed_field
    def twice(self) -> int:
        return 2 * self.n


class Login(BaseModel):
    password: pydantic.SecretStr


def test_a_value_comes_back_from_its_json_or_is_refused():
    value = [Renamed(**{"in": 3})]
    assert from_json(to_json(value), list[Renamed]) == value
    span = {"from": "2030-01-01", "end": "2030-01-02"}
    assert from_json(to_json(from_json(json.dumps(span), Span)), Any) == span
    for lossy, cause in [(Login(password="hunter2"), "secret"), (object(), "object")]:
        with pytest.raises(TypeError, match=cause):
            to_json({"it": lossy})


def test_anything_with_validate_json_serves_as_a_type():
    class Even:
        def validate_json(self, text):
            if (number := int(text)) % 2:
                raise ValueError("it is odd")
            return number

    assert typed_output("So:\n4", Even()) == 4
    with pytest.raises(msgspec.ValidationError, match="it is odd"):
        typed_output("3", Even())
    assert from_json("5", pydantic.TypeAdapter(Small)) == 5
    assert schema_of(pydantic.TypeAdapter(Small)) == {"type": "integer", "maximum": 5}


async def test_an_answer_that_breaks_a_constraint_is_sent_back():
    model = ScriptedModel([json.dumps([SIX]), json.dumps([FIVE])])
    assert (await run(model, output=list[Ticket])).output == [Ticket(n=5)]
    assert "How urgent." in json.dumps(model.requests[0].body)
    assert "less than or equal to 5 - at `$[0].n`" in model.requests[1].notes[-1]


@pytest.mark.slow
def test_a_process_with_plain_tools_never_loads_pydantic():
    program = """if True:
        import sys, dataclasses, outlay_workers.__main__, outlay_workers.builtins
        from outlay import tool
        from outlay_workers import typed
        @dataclasses.dataclass
        class Point:
            x: int
        @tool
        def take(point: Point): ...
        point = take.parameters.parse({"point": {"x": "1"}})["point"]
        print(typed.from_json(typed.to_json(point), Point), "pydantic" in sys.modules)
    """
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stdout == "Point(x=1) False\n", ran.stderr
