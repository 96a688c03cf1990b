"""Where credentials are usually kept, so that tools can stay away from them."""

import contextlib
import os
import re
import stat
import sys
from pathlib import Path

SECRET_FOLDERS = frozenset({".ssh", ".aws", ".gnupg"})
TENANTS_MARK = ".outlay-tenants"
"""Marks a folder of tenants' workspaces. Each of its lines is one more place to hide from them."""
PRIVATE_FILES = "OUTLAY_PRIVATE_FILES"
"""The variable in which a host lists its own keys for its workers."""

_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY")
_KEYS_START, _LARGEST_KEY = 200, 32_000
_SECRET_FILE = re.compile(
    r"""(?!.*\.(example|sample|template|dist|pub)$)
    ( \.env([._-].*)? | .*\.(env|key|creds|nk|p8|p12|pfx|ppk|jks|keystore|tfstate|tfvars)
    | id_(rsa|dsa|ecdsa|ed25519)[^.]* | \.?secrets\.(ya?ml|json|toml) | \.dev\.vars
    | \.(envrc|netrc|pypirc|pgpass|git-credentials) | \.?credentials\.json | \.mcp\.json )
    ( ~ | \.(bak|backup|old|orig|save) )?""",
    re.VERBOSE | re.IGNORECASE | re.DOTALL,
)
# Most of these are public certificates and plain settings, which programs need.
_SECRET_IF_IT_HOLDS = {"pem": _PRIVATE_KEY, "npmrc": re.compile(rb"_auth|_password")}
_SERVERS_FILE = re.compile(r"\.(log|out|toml)$")
_IN_HOME = (
    *SECRET_FOLDERS,
    *(".azure", ".docker", ".kube", ".password-store", ".local/share/keyrings"),
    *(".config/anthropic", ".config/gcloud", ".config/gh", ".claude", ".claude.json"),
    *(".env", ".netrc", ".npmrc", ".pypirc", ".pgpass", ".git-credentials"),
    *(".cargo/credentials.toml", ".condarc", ".pip", ".config/pip", ".config/uv"),
    ".cache/huggingface/token",
    # People export their keys from these.
    *(".bashrc", ".bash_profile", ".profile", ".zshrc", ".zshenv", ".zprofile"),
    *(".bash_history", ".zsh_history"),
)


def is_secret_file(path: str) -> bool:
    name = path.rpartition("/")[2]
    if sign := _SECRET_IF_IT_HOLDS.get(name.lower().rpartition(".")[2]):
        return bool(sign.search(_start_of(path, 2**20)))
    return bool(_SECRET_FILE.fullmatch(name))


def is_private_key(path: str) -> bool:
    """Only a small file is opened, since a folder of data may hold millions."""
    try:
        status = os.lstat(path)
    except OSError:
        return False
    may_be = stat.S_ISREG(status.st_mode) and status.st_size < _LARGEST_KEY
    return may_be and starts_as_a_key(_start_of(path, _KEYS_START))


def starts_as_a_key(content: bytes) -> bool:
    return bool(_PRIVATE_KEY.match(content[:_KEYS_START].lstrip()))


def _start_of(path: str, size: int) -> bytes:
    try:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(size) or b""
    except OSError:
        return b""


def outlay_home() -> Path:
    """Where Outlay keeps its state."""
    import platformdirs

    return Path(os.environ.get("OUTLAY_HOME") or platformdirs.user_data_dir("outlay")).expanduser()


def private_places() -> set[Path]:
    """Outlay's state and the user's credentials, with links resolved."""
    import platformdirs

    places = [f"~/{name}" for name in _IN_HOME]
    places += [str(outlay_home()), platformdirs.user_config_dir("outlay")]
    if configured := os.environ.get("ANTHROPIC_CONFIG_DIR"):
        places.append(configured)
    places += filter(None, os.environ.get(PRIVATE_FILES, "").split(os.pathsep))
    return {Path(os.path.realpath(os.path.expanduser(place))) for place in places}  # noqa: PTH111


def is_tenants(workspace: Path) -> bool:
    return (workspace.parent / TENANTS_MARK).exists()


def hidden_from_tenants(workspace: Path) -> list[Path]:
    """The folder of workspaces that this one is in, and what its mark lists."""
    listed = (workspace.parent / TENANTS_MARK).read_bytes()
    return [workspace.parent, *(Path(os.fsdecode(line)) for line in listed.splitlines())]


def places_of_this_process() -> set[Path]:
    """Its folder, its virtual environment's, its user's home, and where its output goes."""
    places = {Path(os.path.realpath(Path.home()))}
    if sys.prefix != sys.base_prefix:
        places.add(Path(os.path.realpath(sys.prefix)).parent)
    outputs = (Path(os.path.realpath(f"/proc/self/fd/{number}")) for number in (1, 2))
    with contextlib.suppress(OSError):
        places.update(filter(Path.is_file, outputs))
    with contextlib.suppress(OSError):
        places.add(folder := Path.cwd())
        # By name too, since a folder such as /usr/local can't be hidden whole.
        files = (entry.path for entry in os.scandir(folder) if entry.is_file())
        places.update(
            Path(os.path.realpath(file))
            for file in files
            if is_secret_file(file) or _SERVERS_FILE.search(file)
        )
    return places
