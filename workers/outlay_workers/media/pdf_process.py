"""The program that turns a PDF on its input into each page's text and picture."""

import contextlib
import math
import resource
import signal
import sys

import msgspec
import pypdfium2 as pdfium  # type: ignore[import-untyped]

from outlay_protocol.attachments import Picture
from outlay_workers.media import limits, pictures
from outlay_workers.media.limits import Unreadable
from outlay_workers.media.pdfs import Order, Pages

_LOCKED = (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
_LARGEST_SCALE = 4
"""288 dots an inch. A small page would gain nothing from more, and would cost more."""


def main() -> None:
    order = msgspec.json.decode(sys.argv[1], type=Order)
    # The parent keeps the time too, but it may be killed first.
    signal.alarm(math.ceil(order.seconds))
    for limit, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, limits.PDF_MEMORY):
        with contextlib.suppress(ValueError, OSError):  # it is lower already, or this is macOS
            resource.setrlimit(limit, (most, most))
    answer: Pages | str
    try:
        answer = _pages(sys.stdin.buffer.read(), order)
    except Unreadable as error:
        answer = str(error)
    except pdfium.PdfiumError as error:
        if error.err_code in _LOCKED:
            answer = "is an encrypted PDF: save a copy without its password."
        else:
            answer = "is a damaged PDF, or has no pages: export it again."
    sys.stdout.buffer.write(msgspec.msgpack.encode(answer))


def _pages(content: bytes, order: Order) -> Pages:
    document = pdfium.PdfDocument(content)
    document.init_forms()  # or what was filled in would not be drawn
    total = len(document)
    if order.whole and total > order.most:
        return Pages(total, [])
    numbers = range(order.first, total + 1)[: order.most]
    room = min(limits.LARGEST_PAGE, max(limits.LEAST_ROOM, order.room // (len(numbers) or 1)))
    parts: list[str | Picture] = []
    text_bytes = 0
    for number in numbers:
        with contextlib.closing(document[number - 1]) as page:
            text = _text(page)
            if (text_bytes := text_bytes + len(text.encode())) > limits.MOST_TEXT_BYTES:
                most = limits.MOST_TEXT_BYTES // limits.MB
                raise Unreadable(f"has over {most} MB of text: take fewer pages.")
            parts += [f"Page {number} of {total}\n{text}".strip(), _picture(page, room)]
    return Pages(total, parts)


def _text(page: pdfium.PdfPage) -> str:
    text: str = page.get_textpage().get_text_bounded()
    # pdfium gives a hyphen at the end of a line as U+0002.
    return text.replace("\r\n", "\n").replace("\x02", "-").replace("\0", "")


def _picture(page: pdfium.PdfPage, room: int) -> Picture:
    # Half a pixel short, since pdfium rounds up.
    scale = min(_LARGEST_SCALE, (limits.PAGE_SIDE - 0.5) / max(page.get_size()))
    return pictures.from_page(page.render(scale=scale).to_pil(), room)


if __name__ == "__main__":
    main()
