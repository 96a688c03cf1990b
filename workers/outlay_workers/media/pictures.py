"""Makes pictures that the API takes. This loads Pillow, so import it late."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, Literal

from PIL import Image, ImageChops, ImageFile, ImageOps, ImageStat
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from outlay_protocol.attachments import Picture
from outlay_workers.media.limits import LONGEST_SIDE, MOST_PIXELS, Unreadable

# `Image.open` would also try decoders that are little tested, or that start other programs.
_DECODERS: dict[str, type[ImageFile.ImageFile]] = {
    "PNG": PngImageFile,
    "JPEG": JpegImageFile,
    "GIF": GifImageFile,
    "WebP": WebPImageFile,
    "BMP": BmpImageFile,
    "TIFF": TiffImageFile,
}
_MEDIA_TYPES: dict[str, Literal["image/png", "image/jpeg", "image/gif", "image/webp"]] = {
    "PNG": "image/png",
    "JPEG": "image/jpeg",
    "GIF": "image/gif",
    "WebP": "image/webp",
}
_ENDINGS = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9", "GIF": b"\0;", "WebP": b""}
_HARMLESS_INFO = {
    *("adobe", "adobe_transform", "aspect", "background", "chromaticity", "dpi", "duration"),
    *("gamma", "icc_profile", "interlace", "jfif", "jfif_density", "jfif_unit", "jfif_version"),
    *("loop", "progression", "progressive", "srgb", "timestamp", "transparency", "version"),
}
_HARMLESS_JPEG_SEGMENTS = (b"JFIF\0", b"ICC_PROFILE\0", b"Adobe")
_JPEG_QUALITIES = (88, 70, 45)
_NEARLY_WHITE = 235
_FAINT_TINT = 40
_FOUR_GREYS = [grey for grey in (0, 85, 170, 255) for _ in "RGB"]
_TOO_MANY_PIXELS = f"has more than {MOST_PIXELS // 10**6} million pixels: scale it down."


def from_bytes(content: bytes, kind: str, room: int) -> Picture:
    """A picture of at most `room` bytes."""
    if kind not in _DECODERS:
        raise Unreadable(
            f"is in the {kind} format, which can't be read: convert it to JPEG or PNG."
        )
    with _decoding(), _DECODERS[kind](io.BytesIO(content)) as image:
        _check_pixels(image)
        if kind == "PNG":
            # Decoding alone ignores the checksums.
            PngImageFile(io.BytesIO(content)).verify()
        fits = max(image.size) <= LONGEST_SIDE and len(content) <= room
        if (scale := LONGEST_SIDE / max(image.size)) < 1:
            image.draft(None, _scaled(image, scale))
        image.load()
        if fits and _can_go_as_it_is(image, kind, content):
            return Picture(_MEDIA_TYPES[kind], content, *image.size)
        return _encode(_normalised(image), room, lossless=kind != "JPEG")


def from_image(image: Image.Image, room: int) -> Picture:
    if getattr(image, "tile", None) and not isinstance(image, tuple(_DECODERS.values())):
        raise Unreadable(f"is an undecoded {image.format} image: call its load() first.")
    with _decoding():
        _check_pixels(image)
        return _encode(_normalised(image.copy()), room, lossless=image.format != "JPEG")


def from_page(image: Image.Image, room: int) -> Picture:
    """Print is easier to read in four greys than scaled down, if it must be one or the other."""
    grey = image.convert("L")
    tint = ImageChops.difference(image, grey.convert("RGB"))
    picture = _encode(image if tint.getbbox() else grey, room, lossless=True)
    if (
        picture.width == image.width
        or max(b for _, b in ImageStat.Stat(tint).extrema) > _FAINT_TINT
    ):
        return picture
    coarse = grey.point(lambda value: value // 64)
    coarse.putpalette(_FOUR_GREYS)
    data = _saved(coarse, "PNG", bits=2)
    return Picture("image/png", data, *image.size) if len(data) <= room else picture


def _encode(image: Image.Image, room: int, *, lossless: bool) -> Picture:
    """Gives up quality, and then size, until it fits. PNG comes first since it keeps text sharp."""
    image.info = {}
    if lossless and len(data := _saved(image, "PNG")) <= room:
        return Picture("image/png", data, *image.size)
    smaller, scale = image, 1.0
    for quality in _JPEG_QUALITIES:
        if len(data := _saved(image, "JPEG", quality=quality, optimize=True)) <= room:
            break
    while len(data) > room:
        scale *= 0.97 * (room / len(data)) ** 0.5
        smaller = image.resize(_scaled(image, scale), Image.Resampling.LANCZOS)
        data = _saved(smaller, "JPEG", quality=quality, optimize=True)
    return Picture("image/jpeg", data, *smaller.size)


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Image.DecompressionBombError as error:
        raise Unreadable(_TOO_MANY_PIXELS) from error
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise Unreadable("is a damaged or incomplete picture: save it again.") from error


def _check_pixels(image: Image.Image) -> None:
    if image.width * image.height > MOST_PIXELS:
        raise Unreadable(_TOO_MANY_PIXELS)


def _can_go_as_it_is(image: Image.Image, kind: str, content: bytes) -> bool:
    segments = (data for _, data in getattr(image, "applist", ()))
    return (
        kind in _MEDIA_TYPES
        and content.endswith(_ENDINGS[kind])
        and image.mode in ("1", "L", "P", "RGB", "RGBA")
        and image.info.keys() <= _HARMLESS_INFO
        and all(data.startswith(_HARMLESS_JPEG_SEGMENTS) for data in segments)
        and not getattr(image, "private_chunks", None)
        and not _is_see_through(image)
        and not getattr(image, "is_animated", False)
    )


def _is_see_through(image: Image.Image) -> bool:
    return image.has_transparency_data and any(
        image.convert("RGBA").getchannel("A").histogram()[:255]
    )


def _normalised(image: Image.Image) -> Image.Image:
    """Upright, opaque, in 8-bit grey or sRGB, and small enough. It may change the one given."""
    # Faulty metadata is no reason to refuse sound pixels.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    elif image.has_transparency_data:
        image = image.convert("RGBA")
    elif image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE), Image.Resampling.LANCZOS)
    if image.mode == "RGBA":
        image = _on_a_background(image)
    return image if image.mode == "L" else _in_srgb(image)


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which leaves most such pictures white."""
    values = image.convert("F")
    extremes: Any = (0, 65_535) if image.mode.startswith("I;16") else values.getextrema()
    low, high = min(0, extremes[0]), extremes[1]
    return values.point(lambda value: (value - low) * (255 / (high - low or 1)) + 0.5).convert("L")


def _on_a_background(image: Image.Image) -> Image.Image:
    """White, unless what is drawn would vanish on it."""
    alpha = image.getchannel("A")
    drawn = ImageStat.Stat(image.convert("L"), alpha)
    is_white = drawn.count[0] and drawn.extrema[0][0] >= _NEARLY_WHITE
    flat = Image.new("RGB", image.size, "dimgray" if is_white else "white")
    flat.paste(image, mask=alpha)
    flat.info = image.info
    return flat


def _in_srgb(image: Image.Image) -> Image.Image:
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        with contextlib.suppress(ImageCms.PyCMSError):
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image.convert("RGB")


def _scaled(image: Image.Image, scale: float) -> tuple[int, int]:
    return max(1, int(image.width * scale)), max(1, int(image.height * scale))


def _saved(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()
