"""Serves the page. It holds no data, so it needs no token."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from starlette.routing import Route

STATIC = Path(__file__).with_name("static")

# Trusted Types make the browser refuse any string that a script tries to turn into markup.
LOCKED_DOWN = (
    "default-src 'none'; img-src data:; base-uri 'none'; form-action 'none';"
    " require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": f"{LOCKED_DOWN}; script-src 'self'; style-src 'self';"
    " connect-src 'self'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript"}


def routes() -> "list[Route]":
    """`GET /` and `GET /static/*`."""
    from starlette.requests import Request
    from starlette.responses import Response
    from starlette.routing import Route

    def route(path: str, file: Path, media_type: str) -> Route:
        content = file.read_bytes()

        async def send(_: Request) -> Response:
            return Response(content, headers=_HEADERS, media_type=media_type)

        return Route(path, send, name=file.name, include_in_schema=False)

    return [route("/", STATIC / "index.html", "text/html")] + [
        route(f"/static/{file.name}", file, _MEDIA_TYPES[file.suffix])
        for file in STATIC.iterdir()
        if file.suffix in _MEDIA_TYPES
    ]
