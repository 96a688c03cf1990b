"""The HTTP service. It needs the `serve` extra."""

from outlay.service.app import create_app

__all__ = ["create_app"]
