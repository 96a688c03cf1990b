"""The variables that a command gets."""

import os
import re
from collections.abc import Collection

_SECRET_VARIABLE = re.compile(
    r"^ANTHROPIC_|^NATS_|^OUTLAY_NATS|KEY|TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|WEBHOOK|AUTH(?!OR(_|$))"
    r"|_(PASS|PWD|PAT|JWT|DSN|HEADERS)$"
    # Git fails if these are left without their GIT_CONFIG_KEY_n.
    r"|^GIT_CONFIG_(COUNT|VALUE_)",
    re.IGNORECASE,
)
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:@]*:[^/\s@]+@|(nats|tls)://[^/\s@]+@|\bpassword *=")
_LET_IN = re.compile(
    r"""PATH | HOME | USER | LOGNAME | SHELL | TZ | CI | LANG(UAGE)? | LC_\w+ | SOURCE_DATE_EPOCH
    | VIRTUAL_ENV | PYTHON\w+ | PYTEST_\w+ | DJANGO_SETTINGS_MODULE | CONDA_(PREFIX|DEFAULT_ENV)
    | (PYENV|RBENV|NODENV)_(ROOT|VERSION) | (ASDF|MISE)_DATA_DIR | UV_(PYTHON|PROJECT_ENVIRONMENT)
    | NODE_(PATH|ENV|OPTIONS) | NVM_(DIR|BIN) | GO(ROOT|PATH|FLAGS|MODCACHE) | RUSTFLAGS
    | RUSTUP_TOOLCHAIN | (JAVA|CARGO|RUSTUP|MAVEN|GEM|VOLTA)_HOME | (GEM|PKG_CONFIG)_PATH
    | CC | CXX | (C|CXX|CPP|LD)FLAGS | (LD_)?LIBRARY_PATH | CPATH | DOTNET_ROOT
    | GIT_(AUTHOR|COMMITTER)_(NAME|EMAIL)""",
    re.VERBOSE,
)
_FOR_A_TENANT = re.compile(
    r"""PATH | HOME | USER | LOGNAME | SHELL | TZ | LANG(UAGE)? | LC_(ALL|CTYPE|COLLATE|MESSAGES)
    | LC_(MONETARY|NUMERIC|TIME) | (PYENV|RBENV|NODENV)_(ROOT|VERSION) | GOROOT | JAVA_HOME""",
    re.VERBOSE,
)
_FOR_THE_NETWORK = re.compile(r"(?i)\w+_proxy|SSL_CERT_\w+|\w+_CA_(BUNDLE|CERTS)|PIP_CERT")
_UNATTENDED = {"TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat", "GIT_TERMINAL_PROMPT": "0"}
_IN_THE_SANDBOX = {
    "TMPDIR": "/tmp",
    "XDG_CACHE_HOME": "/tmp/.cache",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_DISCOVERY_ACROSS_FILESYSTEM": "1",
}


def environment(
    expose: Collection[str], *, sandboxed: bool, for_tenant: bool = False
) -> dict[str, str]:
    """In the sandbox, a list of what is let in. Outside it, all but credentials."""
    let_in = _FOR_A_TENANT if for_tenant else _LET_IN

    def passes(name: str, value: str) -> bool:
        if f"env:{name}" in expose or (name == "SSH_AUTH_SOCK" and not sandboxed):
            return True
        if _SECRET_VARIABLE.search(name) or _URL_WITH_PASSWORD.search(value):
            return False
        for_network = "network" in expose and _FOR_THE_NETWORK.fullmatch(name)
        return bool(not sandboxed or let_in.fullmatch(name) or for_network)

    passed = {name: value for name, value in os.environ.items() if passes(name, value)}
    return passed | _UNATTENDED | (_IN_THE_SANDBOX if sandboxed else {})
