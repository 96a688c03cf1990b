"""How to reach a NATS server, kept apart from the credentials in its URL."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import msgspec

from outlay_protocol.budget import require_positive
from outlay_protocol.errors import UsageError
from outlay_workers.files.credentials import PRIVATE_FILES

FILES = ("creds", "ca", "cert", "key")
_LONGEST_WAIT = 86_400
_SHORTEST_SECRET = 8


class Login(NamedTuple):
    user: str | None = None
    password: str | None = None
    token: str | None = None


class Nats(msgspec.Struct, frozen=True):
    """See docs/many-machines.md."""

    url: str
    """`nats://` or `tls://`, with `user:password@` or `token@`. Commas separate servers."""
    creds: str | Path | None = None
    ca: str | Path | None = None
    cert: str | Path | None = None
    key: str | Path | None = None
    lease: float = 15.0
    """Seconds for which a host and a supervisor may be out of touch."""
    patience: float = 60.0
    """Seconds that a run waits when no host is there, or the store can't be reached."""

    def __post_init__(self) -> None:
        _parse(self.url)
        require_positive("lease", self.lease, (int, float), _LONGEST_WAIT)
        require_positive("patience", self.patience, (int, float), _LONGEST_WAIT)
        if self.lease < 1:
            raise UsageError(f"A lease must last at least a second, not {self.lease:g}.")
        if self.key and not self.cert:
            raise UsageError("A key for NATS needs its certificate: give --nats-cert too.")

    def __repr__(self) -> str:
        return f"Nats({self.address!r})"

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [("url", self.address)]

    @property
    def address(self) -> str:
        """The URL without its credentials."""
        return _parse(self.url)[0]

    @property
    def login(self) -> Login:
        return _parse(self.url)[1]

    def file(self, name: str) -> str | None:
        given = getattr(self, name)
        return str(Path(given).expanduser().absolute()) if given else None

    def to_save(self) -> dict[str, str | float]:
        """Arguments that give these settings again, less the credentials in the URL."""
        files = {name: path for name in FILES if (path := self.file(name))}
        return {"url": self.address, **files, "lease": self.lease, "patience": self.patience}

    def hidden_from(self, environment: Mapping[str, str]) -> dict[str, str]:
        """A worker's environment: it isn't told how to log in, and its tools avoid the keys."""
        _, password, token = self.login
        secret = password or token
        keys = os.pathsep.join(filter(None, map(self.file, ("creds", "cert", "key"))))
        return {PRIVATE_FILES: keys} | {
            name: value
            for name, value in environment.items()
            if not name.startswith(("NATS_", "OUTLAY_NATS"))
            and not (secret and _holds(unquote(value), secret))
        }


def _holds(value: str, secret: str) -> bool:
    # A short one, such as "bin", would turn up in PATH by chance.
    alone = secret == value or f"{secret}@" in value
    return alone or (len(secret) >= _SHORTEST_SECRET and secret in value)


def _parse(url: str) -> tuple[str, Login]:
    servers, logins = [], set()
    for server in url.split(","):
        server = server.strip()
        try:
            parts = urlsplit(server if "://" in server else f"nats://{server}")
            rest = parts.path.strip("/") + parts.query + parts.fragment
            if parts.scheme not in ("nats", "tls") or not parts.hostname or rest:
                raise ValueError
            host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
            servers.append(f"{parts.scheme}://{host}:{parts.port or 4222}")
        except ValueError:
            # Neither the URL nor the cause is shown, since either may hold a password.
            raise UsageError(
                "A NATS URL is nats://HOST:PORT or tls://HOST:PORT, with USER:PASSWORD@ or TOKEN@"
                " before the host if need be. Percent-encode any of , / ? # in those."
            ) from None
        if parts.password is not None:
            logins.add(Login(unquote(parts.username or ""), unquote(parts.password)))
        elif parts.username:
            logins.add(Login(token=unquote(parts.username)))
        if len(logins) > 1 or (logins and "@" not in url.partition(",")[0]):
            raise UsageError(
                "Give NATS one login, on the first server, and write a comma in it as %2C."
            )
    return ",".join(servers), next(iter(logins), Login())
