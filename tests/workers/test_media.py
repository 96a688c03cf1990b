import io
import json
import os
import struct
import subprocess
import sys
import zlib

import pytest
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from outlay_protocol.attachments import Attachment, Picture
from outlay_protocol.errors import UsageError
from outlay_workers.builtins import FILE_TOOLS
from outlay_workers.contract import ToolResult
from outlay_workers.media import limits, pdfs
from outlay_workers.media.reading import read_all, read_pages
from outlay_workers.tools import tool
from support.media import noise, opened, pdf, plain_picture, saved
from support.tool_calls import Caller

PNG = plain_picture()


def parts_of(source):
    [attachment] = read_all([source])
    return attachment.parts


def seen(source):
    [picture] = parts_of(source)
    return opened(picture)


def is_near(image, place, colour):
    pixel = image.convert("RGB").getpixel(place)
    return all(abs(have - want) <= 8 for have, want in zip(pixel, colour, strict=True))


def refusal(*sources):
    with pytest.raises(UsageError) as caught:
        read_all(sources)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def test_every_form_of_source_is_read_by_its_content(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.txt").write_bytes(PNG)
    (tmp_path / "b.png").write_text("BMW é, and a few more words", "utf-8-sig")
    ready = Attachment("ready", ["words"])
    picture = Picture("image/png", PNG, 40, 30)
    assert read_all(["~/a.txt", tmp_path / "b.png", PNG, ("C:\\x\\c.md", b"GIF89a"), ready]) == [
        Attachment("a.txt", [picture]),
        Attachment("b.png", ["BMW é, and a few more words"]),
        Attachment("attachment 3", [picture]),
        Attachment("c.md", ["GIF89a"]),
        ready,
    ]


def test_names_and_texts_are_safe_to_send():
    [odd] = read_all([Attachment("a/\x1b\n\udcff" + "x" * 500, [" ", "b\udcff"])])
    assert odd.name.isprintable() and len(odd.name) == limits.LONGEST_NAME
    assert odd.parts == ["b\ufffd"]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_a_sound_picture_is_unchanged_and_half_of_one_is_refused(kind):
    content = saved(noise(60, 40), kind)
    assert parts_of(content) == [Picture(f"image/{kind.lower()}", content, 60, 40)]
    assert refusal(("half", content[: len(content) // 2])).startswith("half is a damaged")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "TIFF"])
def test_a_photo_is_turned_upright_and_loses_its_metadata(kind):
    photo, exif = Image.new("RGB", (80, 40), "blue"), Image.Exif()
    photo.paste("red", (0, 0, 40, 40))
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Artist] = 6, "Ada Private"
    [picture] = parts_of(saved(photo, kind, exif=exif))
    image = opened(picture)
    assert image.size == (40, 80) and is_near(image, (20, 10), (255, 0, 0))
    assert not image.getexif() and b"Private" not in picture.data


def test_other_places_for_private_notes_are_dropped_too():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Place", "Private Road")
    for content in (
        plain_picture(pnginfo=notes),
        plain_picture(kind="JPEG", comment="Private Road"),
        plain_picture(kind="JPEG", xmp=b"Private Road"),
        plain_picture(kind="JPEG") + b"Private Road",
        plain_picture(kind="GIF", comment="Private Road"),
        plain_picture(kind="WEBP", xmp=b"Private Road"),
    ):
        assert b"Private" in content and b"Private" not in parts_of(content)[0].data


def test_large_pictures_are_scaled_down():
    assert seen(plain_picture((4400, 1100), "JPEG")).size == (2000, 500)
    assert seen(plain_picture((1, 9000))).size == (1, 2000)
    [heavy] = parts_of(saved(noise(1100, 1000), "BMP"))
    assert len(heavy.data) <= limits.LARGEST_PICTURE and opened(heavy).size == (1100, 1000)


def test_many_pictures_share_the_room():
    heavy, *_ = read_all([saved(noise(800, 800), "JPEG", quality=95), *[PNG] * 99])
    assert len(heavy.parts[0].data) <= limits.LEAST_ROOM and opened(heavy.parts[0]).width > 500


@pytest.mark.parametrize(
    ("mode", "value", "kind", "colour"),
    [
        ("RGB", "red", "BMP", (255, 0, 0)),
        ("1", 1, "TIFF", (255, 255, 255)),
        ("P", (255, 0, 0), "TIFF", (255, 0, 0)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("I;16", 32_768, "PNG", (128, 128, 128)),
        ("I;16B", 32_768, "TIFF", (128, 128, 128)),
        ("F", 0.5, "TIFF", (255, 255, 255)),
        ("LA", (0, 128), "PNG", (127, 127, 127)),
    ],
)
def test_other_modes_keep_their_look(mode, value, kind, colour):
    image = seen(saved(Image.new(mode, (16, 16), value), kind))
    assert image.mode in ("L", "RGB") and is_near(image, (8, 8), colour)


def test_a_colour_profile_is_applied_and_a_broken_one_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    assert is_near(seen(plain_picture(kind="TIFF", icc_profile=swapped)), (0, 0), (0, 0, 255))
    assert is_near(seen(plain_picture(kind="TIFF", icc_profile=b"junk")), (0, 0), (255, 0, 0))


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
@pytest.mark.parametrize(("ink", "behind"), [(0, 255), (255, 105)])
def test_a_drawing_on_nothing_stays_visible(kind, ink, behind):
    drawing = Image.new("RGBA", (16, 16))
    drawing.paste((ink, ink, ink, 255), (0, 0, 8, 8))
    image = seen(saved(drawing, kind))
    assert is_near(image, (2, 2), [ink] * 3) and is_near(image, (12, 12), [behind] * 3)


@pytest.mark.parametrize("kind", ["PNG", "GIF", "WEBP"])
def test_an_animation_gives_its_first_frame(kind):
    later = [Image.new("RGB", (40, 30), "blue")]
    image = seen(plain_picture(kind=kind, save_all=True, append_images=later))
    assert not image.is_animated and is_near(image, (5, 5), (255, 0, 0))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (claiming(11_000, 11_000), "million pixels"),
        (claiming(100_000, 100_000), "million pixels"),
        (PNG[:-16] + b"oops" + PNG[-12:], "damaged"),
        (b"\0\0\0\x18ftypheic" + bytes(20), "HEIC format, which can't be read: convert it"),
        (plain_picture(kind="ICO"), "not a picture, a PDF or UTF-8"),
        ("hi".encode("utf-16"), "not a picture, a PDF or UTF-8"),
        ("é".encode("latin-1"), "not a picture, a PDF or UTF-8"),
        (b"\xef\xbb\xbf \n", "is empty"),
        (7, "give a path"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_named(content, cause):
    message = refusal(("up/load", content))
    assert message.startswith("load ") and cause in message


def test_postscript_is_never_run():
    content = plain_picture(kind="EPS")
    assert parts_of(content) == [content.decode()]
    assert "undecoded EPS" in refusal(Image.open(io.BytesIO(content)))


def test_only_regular_files_of_a_bounded_size_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(limits.LARGEST_SOURCE + 1)
    assert "is a folder" in refusal(tmp_path)
    assert "pipe is not a regular file" in refusal(tmp_path / "pipe")
    assert "huge is over 200 MB" in refusal(tmp_path / "huge")
    assert "gone can't be read (No such file" in refusal(tmp_path / "gone")
    assert "not a usable path" in refusal("a\0b")
    with pytest.raises(UsageError, match="in a list"):
        read_all("photo.png")


def test_the_limits_are_on_all_files_together():
    heavy = Attachment("heavy", [Picture("image/png", bytes(3 * limits.MB), 1, 1)])
    assert "attachment 101 takes the attachments past 100 pictures" in refusal(*[PNG] * 101)
    assert "15 MB of pictures" in refusal(*[heavy] * 6)
    assert "2 MB of text" in refusal(*[b"x" * limits.MB] * 3)
    assert "1,000 attachments" in refusal(*[b"x"] * 1001)


def test_text_loads_no_decoder():
    program = """if True:
        import sys, outlay_workers.builtins, outlay_workers.toolbox as toolbox
        toolbox.read_all([b"words"])
        sys.exit("PIL" in sys.modules or "pypdfium2" in sys.modules)"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_pdf_gives_each_pages_text_and_picture():
    first, drawn, second, blank = parts_of(pdf("Total: 42", ""))
    assert (first, second) == ("Page 1 of 2\nTotal: 42", "Page 2 of 2")
    assert opened(drawn).getextrema() == (0, 255) and opened(blank).getextrema() == (255, 255)


def test_dense_print_keeps_its_size_in_little_room():
    lines = ") Tj 0 12 Td (".join(" ".join(str(n**3) for n in range(k, k + 14)) for k in range(60))
    _, page = pdfs.convert(pdf(lines, size=(612, 792)), pdfs.Order(room=0)).parts
    assert opened(page).height == limits.PAGE_SIDE and len(page.data) <= limits.LEAST_ROOM


def test_a_huge_scanned_page_is_drawn_within_bounds():
    _, page = parts_of(saved(noise(600, 300), "PDF", resolution=1))
    assert opened(page).width <= limits.PAGE_SIDE and len(page.data) <= limits.LARGEST_PAGE


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        ([pdf("x", locked=True)], "is an encrypted PDF"),
        ([pdf("x")[:60]], "is a damaged PDF"),
        ([pdf()], "has no pages"),
        ([pdf(*"x" * 101)], "has 101 pages"),
        ([PNG, pdf(*"x" * 100)], "past 100 pictures and pages"),
    ],
    ids=range(5),
)
def test_a_pdf_that_cannot_be_read_says_why(sources, cause):
    assert cause in refusal(*sources)


def test_a_pdf_has_a_time_limit():
    with pytest.raises(UsageError, match=r"slow\.pdf took over 0\.01 seconds"):
        read_pages("slow.pdf", pdf("x"), 1, 1, seconds=0.01)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    assert "`pdf` extra" in refusal(pdf("x"))


def test_the_converter_gets_no_credentials_nor_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "pypdfium2.py").write_text("raise SystemExit(1)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("SOME_TOKEN", "hunter2")
    given, run = {}, subprocess.run
    monkeypatch.setattr(pdfs.subprocess, "run", lambda *a, **k: given.update(k) or run(*a, **k))
    assert parts_of(pdf("x"))[0] == "Page 1 of 1\nx"
    assert "hunter2" not in str(given["env"])


async def finish(caller, name, **arguments):
    intent = caller.prepare(name, **arguments)
    if intent.refusal:
        return json.loads(intent.refusal), []
    finished = await caller.toolbox.run(intent.call_id)
    return json.loads(finished.result), finished.attachments


@pytest.mark.parametrize(
    ("value", "data", "count"),
    [
        (PNG, "See attachment 1.", 1),
        (Image.new("RGBA", (40, 30), "red"), "See attachment 1.", 1),
        ([PNG, "and", bytearray(PNG)], ["See attachment 1.", "and", "See attachment 2."], 2),
        (ToolResult(PNG, attachments=[PNG]), "See attachment 2.", 2),
        (ToolResult(attachments=[PNG]), None, 1),
        (ToolResult([], attachments=[PNG]), [], 1),
        (b"abc", "YWJj", 0),
    ],
    ids=range(7),
)
async def test_a_tools_pictures_are_attached(value, data, count):
    @tool(effect="read")
    def look() -> object:
        """Look."""
        return value

    result, attachments = await finish(Caller([look]), "look")
    assert (result["status"], result["data"]) == ("success", data)
    assert "found nothing" not in result["next_action_hint"]
    assert [opened(each.parts[0]).size for each in attachments] == [(40, 30)] * count


async def test_read_file_shows_a_picture_that_is_no_secret(tmp_path):
    (tmp_path / ".aws").mkdir()
    for name, content in {"shot": PNG, ".aws/shot.png": PNG, "half.png": PNG[:50]}.items():
        (tmp_path / name).write_bytes(content)
    caller = Caller(FILE_TOOLS, tmp_path)
    _, [shot] = await finish(caller, "read_file", path="shot")
    assert (shot.name, shot.parts[0].data) == ("shot", PNG)
    for path, error in {".aws/shot.png": "forbidden", "half.png": "unsupported_file"}.items():
        result, attachments = await finish(caller, "read_file", path=path)
        assert (result["error_type"], attachments) == (error, [])


async def test_read_file_goes_through_a_long_pdf(tmp_path):
    (tmp_path / "long.pdf").write_bytes(pdf(*(f"n{n}" for n in range(1, 151))))
    caller = Caller(FILE_TOOLS, tmp_path)
    result, [pages] = await finish(caller, "read_file", path="long.pdf")
    assert (result["data"], len(pages.parts)) == ("Pages 1-5 of 150 of long.pdf are attached.", 10)
    assert not result["is_complete"] and "start_line=6" in result["next_action_hint"]
    result, [pages] = await finish(
        caller, "read_file", path="long.pdf", start_line=150, max_lines=2
    )
    assert result["is_complete"] and pages.parts[::2] == ["Page 150 of 150\nn150"]
    result, _ = await finish(caller, "read_file", path="long.pdf", start_line=151)
    assert "150 pages" in result["errors"]["start_line"]
