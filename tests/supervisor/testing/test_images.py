"""How the scripted model bills and refuses images."""

import base64

import anthropic
import pytest

from outlay.testing import ScriptedModel
from outlay.testing.prompt import Prompt
from outlay_protocol.attachments import Picture
from support.media import noise, plain_picture, saved

MODEL = "claude-sonnet-5-6"


def image(content, media_type="image/png"):
    data = content if isinstance(content, str) else base64.b64encode(content).decode()
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def in_a_result(*content):
    return [{"type": "tool_result", "tool_use_id": "a", "content": list(content)}]


def prompt(content, model=MODEL):
    return Prompt({"model": model, "messages": [{"role": "user", "content": content}]})


@pytest.mark.parametrize(
    ("size", "model", "tokens"),
    [
        ((1, 1), MODEL, 1),
        ((56, 57), MODEL, 6),
        ((8000, 1), MODEL, 286),
        ((2000, 2000), "claude-opus-4-7", 4784),
        ((2000, 2000), "claude-opus-5", 4784),
        ((2000, 2000), "claude-sonnet-4-6", 1568),
        ((2000, 2000), "claude-sonnet-4-20250514", 1568),
    ],
)
def test_an_image_costs_its_patches_and_never_more_than_is_held(size, model, tokens):
    block = image(plain_picture(size, "JPEG"), "image/jpeg")
    assert prompt([block], model).tokens - prompt([], model).tokens == tokens
    assert prompt(in_a_result(block), model).tokens - prompt(in_a_result(), model).tokens == tokens
    assert Picture("image/jpeg", b"", *size).tokens >= tokens


@pytest.mark.parametrize("place", [lambda block: [block], in_a_result], ids=["message", "result"])
def test_another_image_is_another_prefix_at_the_same_cost(place):
    red, again, other = (
        prompt(place(image(content))).prefixes[-1]
        for content in (plain_picture(), plain_picture(), saved(noise(40, 30)))
    )
    assert red == again and red != other and red.tokens == other.tokens


SMALL, WIDE = image(plain_picture()), image(plain_picture((2001, 1)))


@pytest.mark.parametrize(
    ("taken", "refused", "model", "reason"),
    [
        ([SMALL], [image(plain_picture(), "image/jpeg")], MODEL, "does not match"),
        ([SMALL], [image(plain_picture(kind="BMP"), "image/bmp")], MODEL, "must be one of"),
        ([SMALL], [image("not base64")], MODEL, "Could not process"),
        ([SMALL], [image(saved(noise(40, 30))[:999])], MODEL, "Could not process"),
        ([SMALL], [image(plain_picture() + bytes(4 * 2**20))], MODEL, "5 MB"),
        ([WIDE], [image(plain_picture((1, 8001)))], MODEL, "8000 pixels"),
        ([WIDE] * 20, [WIDE, *[SMALL] * 20], MODEL, "2000 pixels"),
        ([SMALL] * 600, [SMALL] * 601, MODEL, "too many images"),
        ([SMALL] * 100, [SMALL] * 101, "claude-haiku-4-5", "too many images"),
    ],
    ids=range(9),
)
async def test_it_refuses_the_images_that_the_api_does(taken, refused, model, reason):
    client = ScriptedModel().client()

    async def send(content):
        messages = [{"role": "user", "content": content}]
        return await client.messages.create(model=model, max_tokens=10, messages=messages)

    assert (await send(taken)).usage.input_tokens == prompt(taken, model).tokens
    with pytest.raises(anthropic.BadRequestError, match=reason):
        await send(refused)


async def test_a_result_that_is_an_error_may_hold_no_image():
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [in_a_result(SMALL)[0] | {"is_error": True}]},
    ]
    with pytest.raises(anthropic.BadRequestError, match="is_error"):
        await ScriptedModel().client().messages.create(model=MODEL, max_tokens=9, messages=messages)
