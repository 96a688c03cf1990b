"""Fills in the flags that were not given, from a preset and from outlay.toml."""

import os
import tomllib
from pathlib import Path
from typing import Any

import click
import msgspec
import platformdirs

from outlay.spec.agents import Agent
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
    path = Path(named or platformdirs.user_config_path("outlay") / "outlay.toml").expanduser()
    saved = _read(path, known) if named or path.exists() else {}
    if "notify" in saved:
        _hide_from_tools(path)
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    merged = PRESETS.get(saved.get("preset", ""), {}) | saved
    merged |= PRESETS.get(given.get("preset", ""), {}) | given
    # A standing prohibition must not lapse because another was added.
    merged["deny"] = (*saved.get("deny", ()), *given.get("deny", ()))
    return flags | merged


def with_standing_rules(flags: dict[str, Any], known: click.Command) -> dict[str, Any]:
    """For a resume, which has its other settings saved. The file's deny rules hold for it too,
    and so does its URL to notify, which is never saved.
    """
    merged = with_defaults(flags, known)
    return flags | {"deny": merged["deny"], "notify": merged["notify"]}


def _hide_from_tools(path: Path) -> None:
    """It holds a secret, and may lie in the workspace."""
    hidden = os.environ.get(PRIVATE_FILES), str(path.resolve())
    os.environ[PRIVATE_FILES] = os.pathsep.join(filter(None, hidden))


def _read(path: Path, known: click.Command) -> dict[str, Any]:
    params = {p.name: p for p in known.params if p.name and p.name not in _NOT_DEFAULTS}
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"it is over {_LARGEST_FILE:,} bytes")
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"Can't read {path}: {error}") from error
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
    if param.name in _PATHS and (param.name != "tools" or text.endswith(".py")):
        return str(folder / Path(text).expanduser())
    return param.type.convert(text, param, None)
