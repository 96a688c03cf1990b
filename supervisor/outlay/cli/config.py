"""Fills in the flags that were not given, from a preset and from outlay.toml."""

import os
import tomllib
from pathlib import Path
from typing import Any

import click
import msgspec
import platformdirs

from outlay.spec.agents import Agent
from outlay.store.address import MEMORY, as_typed, is_server
from outlay_protocol.errors import UsageError
from outlay_workers.files.credentials import PRIVATE_FILES

PRESETS: dict[str, dict[str, Any]] = {
    "quick": {"usd": 0.25, "steps": 10, "deadline": 120},
    "task": {"usd": 2, "steps": 100, "deadline": 1_800},
    "batch": {"usd": 10, "steps": 1_000, "deadline": 4 * 3_600},
}
_LARGEST_FILE = 1_000_000
_PATHS = ("dir", "mcp", "tools", "instructions", "nats_creds", "nats_ca", "nats_cert", "nats_key")
_NOT_DEFAULTS = ("task", "config", "as_json", "plan", "plan_only", "planner", "follows", "attach")


def with_defaults(flags: dict[str, Any], known: click.Command) -> dict[str, Any]:
    """A flag beats --preset, which beats the file. The file may set any flag of `known`."""
    named = flags.get("config")
    path = Path(named or _usual_file()).expanduser()
    saved = _read(path, known) if named or path.exists() else {}
    if saved.keys() & {"notify", "journal"}:
        _hide_from_tools(path)
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    merged = PRESETS.get(saved.get("preset", ""), {}) | saved
    merged |= PRESETS.get(given.get("preset", ""), {}) | given
    # A standing prohibition must not lapse because another was added.
    merged["deny"] = (*saved.get("deny", ()), *given.get("deny", ()))
    return flags | merged | {"journal": as_typed(merged.get("journal", "")) or None}


def journal_in(flag: str | None) -> str | None:
    """For a command that has no other use for the file, and must find the same runs."""
    if flag and flag.strip():
        return as_typed(flag)
    path = _usual_file()
    # A mistake in a file that names no journal is no concern of such a command.
    if not (os.access(path, os.R_OK) and path.is_file() and b"journal" in path.read_bytes()):
        return None
    return _located(str(_document(path).get("journal", "")), path.parent) or None


def with_standing_rules(flags: dict[str, Any], known: click.Command) -> dict[str, Any]:
    """For a resume, which has its other settings saved. The file's deny rules hold for it too,
    and so do its journal and its URL to notify, which are never saved.
    """
    merged = with_defaults(flags, known)
    return flags | {name: merged[name] for name in ("deny", "notify", "journal")}


def _hide_from_tools(path: Path) -> None:
    """It holds a secret, and may lie in the workspace."""
    hidden = os.environ.get(PRIVATE_FILES), str(path.resolve())
    os.environ[PRIVATE_FILES] = os.pathsep.join(filter(None, hidden))


def _usual_file() -> Path:
    return platformdirs.user_config_path("outlay") / "outlay.toml"


def _document(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is over {_LARGEST_FILE:,} bytes")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Can't read {path}: {error}") from error


def _read(path: Path, known: click.Command) -> dict[str, Any]:
    params = {p.name: p for p in known.params if p.name and p.name not in _NOT_DEFAULTS}
    document = _document(path)
    values: dict[str, Any] = {}
    if "agents" in document:
        values["agents"] = _agents(document.pop("agents"), path)
    for key, value in document.items():
        name = key.replace("-", "_")
        if name not in params or name in values:
            problem = "is set twice" if name in values else "is not a flag of `outlay run`"
            raise UsageError(f"{path}: `{key}` {problem}.")
        param = params[name]
        items = value if param.multiple and isinstance(value, list) else [value]
        try:
            converted = [_convert(param, item, path.resolve().parent) for item in items]
        except click.BadParameter as error:
            raise UsageError(f"{path}: `{key}`: {error.message}") from error
        values[name] = tuple(converted) if param.multiple else converted[0]
    return values


def _agents(tables: Any, path: Path) -> dict[str, Agent]:
    agents = {}
    for name, table in tables.items() if isinstance(tables, dict) else [("NAME", tables)]:
        match table:
            # Like any path here. In the workspace, it could be one that a model has written.
            case {"command": [str(program), *_]} if "/" in program:
                table["command"][0] = str(path.resolve().parent / Path(program).expanduser())
        try:
            agents[name] = msgspec.convert(table, Agent)
        except (msgspec.ValidationError, UsageError) as error:
            raise UsageError(f"{path}: [agents.{name}]: {error}".replace("$.", "")) from error
    return agents


def _convert(param: click.Parameter, value: Any, folder: Path) -> Any:
    if isinstance(value, list | dict):
        raise click.BadParameter("it takes a single value.")
    text = str(value)
    if param.name == "journal":
        return _located(text, folder)
    if param.name in _PATHS and (param.name != "tools" or text.endswith(".py")):
        return str(folder / Path(text).expanduser())
    return param.type.convert(text, param, None)


def _located(journal: str, folder: Path) -> str:
    journal = as_typed(journal)
    return journal if is_server(journal) or journal in ("", MEMORY) else str(folder / journal)
