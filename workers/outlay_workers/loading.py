"""Finds tools in files and modules, and tells another process where to find them again."""

import ast
import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from outlay_protocol.errors import UsageError
from outlay_protocol.messages import ToolSource
from outlay_protocol.text import one_line
from outlay_workers.callables import Callee
from outlay_workers.tools import AnyTool, Tool

_WITHOUT_TOOLS = {*sys.stdlib_module_names, "anthropic"}
"""Thousands of modules, which would be slow to search."""
_FROM_FILE = "_outlay_tools_"


def load_tools(file_or_module: str) -> list[AnyTool]:
    """Every tool in a Python file or an importable module."""
    is_file = file_or_module.endswith(".py") or "/" in file_or_module
    module = _import(None, file_or_module) if is_file else _import(file_or_module, None)
    tools = [value for value in vars(module).values() if isinstance(value, Tool)]
    if not tools:
        raise UsageError(f"{file_or_module} has no tools: mark its functions with @tool.")
    return list(dict.fromkeys(tools))


def load_source(source: ToolSource) -> AnyTool:
    by_path = source.module == "__main__" or source.module.startswith(_FROM_FILE)
    module = _import(None if by_path else source.module, source.file)
    found = getattr(module, source.attribute, None)
    if not isinstance(found, Tool):
        raise UsageError(
            f"{source.file or source.module} has no tool `{source.attribute}` when it is imported:"
            " define it at the top level, or give it host=True."
        )
    return found


def source_of(tool: AnyTool) -> ToolSource | None:
    """None if a new process couldn't import it."""
    for module in map(sys.modules.get, _modules_that_may_hold(tool)):
        members = getattr(module, "__dict__", {})
        if module and id(tool) in map(id, members.values()) and _importable(module):
            attribute = next(name for name, value in members.items() if value is tool)
            return ToolSource(module.__name__, attribute, module.__file__)
    return None


def was_typed_in(tool: AnyTool) -> bool:
    """Whether it comes from a notebook, a REPL or the like, which has no file to import."""
    main = sys.modules.get("__main__")
    is_own = getattr(Callee(tool).layers[-1], "__module__", None) == "__main__"
    is_held = id(tool) in map(id, getattr(main, "__dict__", {}).values())
    return (is_own or is_held) and _file_of(main) is None


def _modules_that_may_hold(tool: AnyTool) -> Iterator[str]:
    # Its own module first; `tool(function)` may also have been assigned in another.
    yield getattr(tool.function, "__module__", "")
    # The script comes last, since it may import far more than a worker needs.
    names = sorted(sys.modules, key="__main__".__eq__)
    yield from (name for name in names if name.partition(".")[0] not in _WITHOUT_TOOLS)


def _file_of(module: ModuleType | None) -> Path | None:
    file = Path(getattr(module, "__file__", None) or "")
    # The REPL of Python 3.13 leaves a file of its own there.
    return file if file.is_file() and file.parent.name != "_pyrepl" else None


def _importable(module: ModuleType) -> bool:
    if (file := _file_of(module)) is None:
        return False
    if module.__name__ != "__main__":
        return True
    # Importing a script with no such guard would run the whole program again.
    statements = ast.parse(file.read_bytes()).body
    return any(isinstance(s, ast.If) and "__main__" in ast.unparse(s.test) for s in statements)


def _import(name: str | None, file: str | None) -> ModuleType:
    try:
        if name is None:
            return _import_file(Path(file or "").expanduser().resolve())
        if file and name not in sys.modules:
            depth = name.count(".") + file.endswith("__init__.py")
            _search(Path(file).parents[depth])
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        cause = one_line(f"{type(error).__name__}: {error}", 300).rstrip(".")
        raise UsageError(
            f"Can't import tools from {file or name} ({cause}): fix that, or name another file."
        ) from error


def _import_file(path: Path) -> ModuleType:
    # Named by its path, so that a file called json.py doesn't replace the real one.
    name = _FROM_FILE + hashlib.blake2b(bytes(path), digest_size=6).hexdigest()
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if not (spec and spec.loader):
            raise ImportError("not a .py file")
        _search(path.parent)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
