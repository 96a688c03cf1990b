"""Credentials and TLS, as the NATS client takes them."""

import ssl
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nats.aio.client import RawCredentials

from outlay.cluster.address import FILES, Nats
from outlay_protocol.errors import UsageError


def client_options(settings: Nats) -> dict[str, Any]:
    creds, ca, cert, key = files = [settings.file(name) for name in FILES]
    for path in filter(None, files):
        if not Path(path).is_file():
            raise UsageError(f"There is no file {path}, which was given for NATS.")
    options: dict[str, Any] = settings.login._asdict()
    if ca or cert:
        try:
            options["tls"] = context = ssl.create_default_context(cafile=ca)
            if cert:
                context.load_cert_chain(cert, key, password="")
        except OSError as error:
            raise UsageError(
                f"The TLS files for NATS can't be loaded ({error}): give PEM, with no password."
            ) from error
    if creds:
        options |= _signing(Path(creds))
    return options


def _signing(path: Path) -> dict[str, Any]:
    """From a .creds file, or a file that holds only an NKey seed."""
    if not find_spec("nkeys"):
        raise UsageError("--nats-creds needs a package: install it with `pip install nkeys`.")
    import nkeys  # type: ignore[import-untyped]

    try:
        # The client's own reader hangs on a file with no JWT, and misreads Windows line ends.
        words = path.read_text(encoding="utf-8-sig").split()
        seed = next(word for word in words if word.startswith("SU") and len(word) > 50)
        nkeys.from_seed(bytearray(seed.encode()))
    except (OSError, ValueError, StopIteration, nkeys.NkeysError):
        raise UsageError(f"{path} can't be read as a NATS .creds file or NKey seed.") from None
    if jwt := next((word for word in words if word.startswith("eyJ")), None):
        text = f"BEGIN NATS USER JWT\n{jwt}\nBEGIN USER NKEY SEED\n{seed}\n"
        return {"user_credentials": RawCredentials(text)}
    return {"nkeys_seed_str": seed}
