"""Signatures by the Standard Webhooks specification, and the secret that they are made with."""

import base64
import contextlib
import hmac
import os
import secrets
import tempfile
import time
from pathlib import Path

from outlay.notifications import SECRET_VARIABLE
from outlay_protocol.errors import UsageError
from outlay_workers.files.credentials import outlay_home

_PREFIX, _SHORTEST_KEY = "whsec_", 24


class Signer:
    """With the environment's secret, or else one that is made once and kept in Outlay's home."""

    def __init__(self) -> None:
        source, secret = SECRET_VARIABLE, os.environ.get(SECRET_VARIABLE, "").strip()
        if not secret:
            path = outlay_home() / "webhook.key"
            source, secret = str(path), _kept_in(path)
        self.encoded_key = secret.removeprefix(_PREFIX)
        try:
            self._key = base64.b64decode(self.encoded_key, validate=True)
        except ValueError:
            self._key = b""
        if len(self._key) < _SHORTEST_KEY:
            raise UsageError(
                f"{source} must be at least {_SHORTEST_KEY} random bytes in base64, such as"
                f" {_PREFIX}$(openssl rand -base64 32)."
            )

    @property
    def secret(self) -> str:
        return _PREFIX + self.encoded_key

    def headers(self, message_id: str, body: bytes) -> dict[str, str]:
        """For one attempt: a receiver refuses an old timestamp."""
        now = int(time.time())
        signature = hmac.digest(self._key, f"{message_id}.{now}.".encode() + body, "sha256")
        return {
            "webhook-id": message_id,
            "webhook-timestamp": str(now),
            "webhook-signature": f"v1,{base64.b64encode(signature).decode()}",
        }


def _kept_in(path: Path) -> str:
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Linked into place whole, so that processes that start together agree on one.
            with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
                draft.write(_PREFIX.encode() + base64.b64encode(secrets.token_bytes(32)) + b"\n")
                draft.flush()
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):
                    path.hardlink_to(draft.name)
        return path.read_text(errors="replace").strip()
    except OSError as error:
        raise UsageError(
            f"Can't keep a secret for notifications in {path} ({error.strerror}):"
            f" set {SECRET_VARIABLE}."
        ) from error
