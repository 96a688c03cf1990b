"""The built-in tools."""

from outlay_workers.builtins.commands import shell
from outlay_workers.builtins.editing import edit_file, write_file
from outlay_workers.builtins.finding import list_files, search_files
from outlay_workers.builtins.reading import read_file
from outlay_workers.tools import AnyTool

FILE_TOOLS: list[AnyTool] = [list_files, read_file, search_files, write_file, edit_file]
BUILTIN_TOOLS: list[AnyTool] = [*FILE_TOOLS, shell]

__all__ = [
    "BUILTIN_TOOLS",
    "FILE_TOOLS",
    "edit_file",
    "list_files",
    "read_file",
    "search_files",
    "shell",
    "write_file",
]
