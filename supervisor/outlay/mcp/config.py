"""The `mcpServers` format that MCP clients share."""

import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from outlay.spec import jsonc
from outlay_protocol.errors import UsageError
from outlay_protocol.text import one_line, printable

LARGEST_CONFIG = 2**20

_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}]+?)(?::-([^{}]*))?\}")
_TRANSPORTS = {"stdio": "command", "http": "url", "streamablehttp": "url"}

Scalar = str | int | float | bool


class Server(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    type: str = ""
    command: str = ""
    args: list[Scalar] = []
    env: dict[str, Scalar] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, Scalar] = {}


def read_config(path: str | Path, dir: str | Path = ".") -> dict[str, Any]:
    """The file's enabled servers by name, with variables filled in, so perhaps with secrets."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(LARGEST_CONFIG + 1)
        if len(data) > LARGEST_CONFIG:
            raise ValueError(f"it is larger than {LARGEST_CONFIG >> 20} MB")
        entries = _entries(jsonc.loads(data, object_pairs_hook=_without_repeats))
        fill = functools.partial(_variable, _folders(Path(dir).resolve()))
        servers = {name: _server(name, _expand(entry, fill)) for name, entry in entries.items()}
    except json.JSONDecodeError as error:
        raise UsageError(
            _line(f"Can't use the MCP servers in {path}: not JSON ({error})")
        ) from error
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise UsageError(_line(f"Can't use the MCP servers in {path}: {cause}")) from error
    return {name: msgspec.to_builtins(server) for name, server in servers.items()}


def parse_servers(servers: Mapping[str, Any] | str | Path, workspace: Path) -> dict[str, Server]:
    config = servers if isinstance(servers, Mapping) else read_config(servers, workspace)
    folders = _folders(workspace)

    def fill(found: re.Match[str]) -> str:
        return folders.get(found[1], found[0])

    try:
        return {
            name: _server(name, _expand(entry, fill)) for name, entry in _entries(config).items()
        }
    except ValueError as error:
        raise UsageError(_line(f"Can't use these MCP servers: {error}")) from error


def as_text(value: Scalar) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _entries(config: Any) -> dict[str, Any]:
    # VS Code says `servers`, and some files have no wrapper at all.
    for wrapper in ("mcpServers", "servers"):
        if isinstance(config, Mapping) and wrapper in config and not _is_server(config[wrapper]):
            config = config[wrapper]
            break
    if not isinstance(config, Mapping) or _is_server(config):
        raise ValueError('it must look like {"mcpServers": {"NAME": {"command": "..."}}}')
    return {name: entry for name, entry in config.items() if not _is_disabled(entry)}


def _is_server(entry: Any) -> bool:
    return isinstance(entry, Mapping) and any(
        isinstance(entry.get(key), str) for key in ("command", "url", "httpUrl")
    )


def _is_disabled(entry: Any) -> bool:
    if not isinstance(entry, Mapping):
        return False
    disabled = msgspec.convert(entry.get("disabled") or False, bool, strict=False)
    return disabled or entry.get("enabled") is False


def _server(name: str, entry: Any) -> Server:
    try:
        fields = msgspec.to_builtins(entry, enc_hook=os.fspath)
        given = msgspec.convert(fields, dict[str, Any])
        given["url"] = given.get("httpUrl") or given.get("url")  # As Gemini CLI has it.
        server = msgspec.convert({k: v for k, v in given.items() if v is not None}, Server)
    except (msgspec.ValidationError, TypeError) as error:
        raise ValueError(f"the server `{name}` is malformed: {error}") from error
    if bool(server.command) == bool(server.url):
        raise ValueError(f"the server `{name}` needs either a `command` or a `url`")
    if server.url and not server.url.lower().startswith(("http://", "https://")):
        raise ValueError(f"the `url` of `{name}` must start with http:// or https://")
    needs = _TRANSPORTS.get(re.sub("[-_]", "", server.type.lower()))
    if server.type and not (needs and getattr(server, needs)):
        raise ValueError(
            f"`{name}` has the type `{server.type}`: use stdio with a command, or http with a url"
        )
    return server


def _folders(workspace: Path) -> dict[str, str]:
    """The variables that editors define."""
    named = {"workspaceFolder": workspace, "workspaceFolderBasename": workspace.name}
    return {name: str(value) for name, value in (named | {"userHome": Path.home()}).items()}


def _expand(value: Any, fill: Callable[[re.Match[str]], str]) -> Any:
    if isinstance(value, dict):
        return {name: _expand(item, fill) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, fill) for item in value]
    return _VARIABLE.sub(fill, value) if isinstance(value, str) else value


def _variable(folders: dict[str, str], found: re.Match[str]) -> str:
    name, default = found.groups()
    if name in folders:
        return folders[name]
    if name.startswith("ANTHROPIC_"):
        raise ValueError(f"servers are not given {name}, since they could spend past the budget")
    value: str | None = os.environ.get(name) if default is None else os.environ.get(name) or default
    if value is None:
        raise ValueError(f"the environment variable {name} is not set")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise ValueError(f"`{name}` is given twice")
    return found


def _line(message: str) -> str:
    return printable(one_line(message, 500)).rstrip(".") + "."
