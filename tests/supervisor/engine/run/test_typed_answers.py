import time
from typing import Any, Literal

import msgspec
import pytest

from outlay.engine.run.typed_answer import typed_output
from outlay.testing import ScriptedModel
from support.rig import run

pytestmark = pytest.mark.virtual_time


class Offer(msgspec.Struct):
    euros: int
    note: str = ""


DRAFT = '```json\n{"euros": 1}\n```\n'
FINAL = '{"euros": 900}'


@pytest.mark.parametrize(
    "before",
    [
        "",
        "Adding up.\n",
        DRAFT + "No, rather:\n",
        '{"euros": 1} or rather ',
        '{"euros": 1,} is malformed, so:\n',
        '```json\n{"euros": [\n```\nAgain:\n',
        'For the 5" pipe: ',
        "Fill in {price} [see above], as in [1].\nA stray { is harmless.\n",
        "42\n",
    ],
)
@pytest.mark.parametrize("form", ["{}", "```json\n{}\n```", "```{}```", "`{}`"])
def test_the_last_value_is_the_answer(before, form):
    assert typed_output(before + form.format(FINAL), Offer) == Offer(900)


@pytest.mark.parametrize(
    "prose",
    [
        'That is 3 offers, and it\'s "true" that none was null.',
        "As the list says [1], and others too [2, 3][4-6] [^7] [Smith, 2020].",
        "Source: [1]",
        "[1] The price list\n[2]: https://example.test",
        'See [the list, "new"](https://example.test) and [1](https://example.test).',
        "- [x] compared\n- [ ] ordered",
        "I filled in {price}, and left out {} and [].",
        "Total: 900",
    ],
)
def test_prose_after_the_value_is_passed_over(prose):
    assert typed_output(f"{FINAL}\n{prose}", Offer) == Offer(900)
    assert typed_output(f"```json\n{FINAL}\n```\n{prose}", Offer) == Offer(900)


@pytest.mark.parametrize("note", ['} {"euros": 1}', DRAFT, "[", "\\"])
def test_what_a_string_holds_is_not_structure(note):
    offer = Offer(900, note)
    for value, kind in [(offer, Offer), (note, str)]:
        text = msgspec.json.encode(value).decode()
        for answer in (text, f"Here:\n```json\n{text}\n```\nDone.", f"Here: {text}"):
            assert typed_output(answer, kind) == value


@pytest.mark.parametrize(
    "last",
    [
        '{"euros": "many"}',
        '{"euros": 900,}',
        "{'euros': 900}",
        "{euros: 900}",
        '{"euros": 9',
        '{"euros": 900, "note": "cut',
        "{",
        "[900]",
        "900",
        "null",
        "```json\n",
        "```json\nnine hundred\n```",
        '{"best": {"euros": 2}',
        '{"best" {"euros": 2}}',
        '{"a": oops, "b": "}", "best": {"euros": 2}}',
        "{'a': '}', 'best': {\"euros\": 2}}",
        '{"a": 1}, "best": {"euros": 2}}',
        '[{"euros": 2}, {"euros": 3}',
        '[oops, {"euros": 2}]',
        '{"euros": 900, "note": "\ud800"}',
    ],
    ids=ascii,
)
def test_neither_a_draft_nor_a_part_stands_in_for_a_bad_last_value(last):
    for answer in (last, f"{DRAFT}No, rather:\n{last}"):
        with pytest.raises(msgspec.DecodeError):
            typed_output(answer, Offer)


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("-42", int, -42),
        ("1.5e3", float, 1500.0),
        ("false", bool, False),
        ('"North"', str, "North"),
        ('"b"', Literal["a", "b"], "b"),
        ("null", int | None, None),
        ("null", Offer | None, None),
        ("[7, 8]", list[int], [7, 8]),
        ("[]", list[str], []),
        ("{}", dict[str, int], {}),
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        " {}\n",
        "```json\n{}\n```",
        "```json {}```",
        "```\n{}\n```\nThat is all.",
        'Of 3 offers [1], {{"euros": 1}} is "odd".\r\n{}\r\n',
        "```json\n1\n```\nNo, rather: {}",
        "The result: **{}**.",
    ],
)
def test_a_small_value_may_be_bare_fenced_or_on_the_last_line(text, kind, value, form):
    assert typed_output(form.format(text), kind) == value


@pytest.mark.parametrize(
    ("answer", "kind", "value"),
    [
        ("42\nAs in [1], it is 42.", int, 42),
        ('["a"]\nSee [1].\n- [ ] check', list[str], ["a"]),
        ('Range [0, 5) is fine.\n["a"]\nThat is d["x"].', list[str], ["a"]),
        ('{"a": 1}\nOr rather {"a": 2} is right.', dict[str, int], {"a": 2}),
        ("The primes are [2, 3].", list[int], [2, 3]),
        ("[2, 3]\nNo, rather:\n[7]", list[int], [7]),
        ("[2, 3]\nSee [1](https://example.test).\n- [ ] check", list[int], [2, 3]),
    ],
)
def test_the_type_tells_a_value_from_prose(answer, kind, value):
    assert typed_output(answer, kind) == value


@pytest.mark.parametrize(
    ("answer", "kind"),
    [
        ("", int),
        ("I could not open invoice 3.", int),
        ("I checked rows[0] and the rest; none is overdue.", list[int]),
        ("As noted in [1], there are none.", list[int]),
        ('{"euros": 900}\nThe file had {"a": 1} in it.', dict[str, int]),
        ("true\nActually no, False.", bool),
        ("5\nCorrection:\n−5", int),
        ("41\nSorry, 42 is the total.", int),
        ("41\nNo, rather: 41.5", int),
        ("true\nFalse", bool),
        ('"a"\n"c"', Literal["a", "b"]),
        ('"North"\n"Sou', str),
        ("[2, 3]\nNo, only [2].", list[int]),
        ("[2, 3]\nSource: [1]", list[int]),
        ('["a"]\nNo, rather: [a, b]', list[str]),
    ],
)
def test_a_doubtful_small_value_is_refused(answer, kind):
    with pytest.raises(msgspec.DecodeError):
        typed_output(answer, kind)


@pytest.mark.parametrize(
    "unit", ["[", "{", "[,]", '{"a":', '["', "[a", "[a](", "[1] ", "[[]]", '\\"', ':"', "`", " "]
)
@pytest.mark.slow
def test_a_hostile_answer_is_refused_quickly(unit):
    began = time.process_time()
    with pytest.raises(msgspec.DecodeError):
        typed_output(unit * (500_000 // len(unit)), Offer)
    assert time.process_time() - began < 5


def test_deep_nesting_is_a_decode_error():
    with pytest.raises(msgspec.DecodeError):
        typed_output("[" * 200_000 + "]" * 200_000, Any)


async def test_a_broken_correction_goes_back_to_the_model():
    model = ScriptedModel([DRAFT + 'No, rather:\n{"euros": 9', f"Adding up.\n{FINAL}"])
    result = await run(model, output=Offer)
    assert (result.output, model.calls) == (Offer(900), 2)
