"""Tells pictures and PDFs by their first bytes, without loading a decoder."""

import re
import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    from PIL.Image import Image

_SNIFFED_BYTES = 4_096
# Strict enough that a text which opens with "BMW" or "GIF89a" is still a text.
_SIGNATURES = re.compile(
    rb"""(?P<PNG> \x89PNG\r\n\x1a\n )
    | (?P<JPEG> \xff\xd8\xff )
    | (?P<GIF> GIF8[79]a [^\0]* \0 )
    | (?P<WebP> RIFF .{4} WEBPVP8 )
    | (?P<BMP> BM .{13} \0\0\0 )
    | (?P<TIFF> II[*+]\0 | MM\0[*+] )
    | (?P<HEIC> \0 .{3} ftyp (?: hei[cxms] | hev[cx] | m[is]f1 ) )
    | (?P<AVIF> \0 .{3} ftyp avi[fs] )
    | (?P<PDF> (?: \xef\xbb\xbf )? \s* %PDF- )""",
    re.VERBOSE | re.DOTALL,
)


def kind_of(start: bytes | bytearray) -> str | None:
    """The name of the format, if it is a picture's or "PDF"."""
    found = _SIGNATURES.match(start[:_SNIFFED_BYTES])
    return found.lastgroup if found else None


def is_pillow_image(value: object) -> TypeGuard["Image"]:
    pillow = sys.modules.get("PIL.Image")
    # Another thread may be halfway through importing it.
    return isinstance(value, getattr(pillow, "Image", ()))
