"""Checks the tools that a supervisor is given, and works out where each one runs."""

import inspect
import os
from collections.abc import Iterable, Mapping
from typing import get_args

import msgspec

from outlay.model.redaction import Redactor
from outlay.spec.roles import REPORT_BLOCKED, SubmitTool
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import ToolSpec
from outlay_workers.loading import source_of, was_typed_in
from outlay_workers.tools import AnyTool, Tool

_RESERVED = ("delegate", REPORT_BLOCKED, *get_args(SubmitTool))
_PROVIDER_VARIABLES = {
    "anthropic": ("ANTHROPIC_", "AWS_BEARER_TOKEN_BEDROCK"),
    "aws.bedrock": ("ANTHROPIC_", "AWS_"),
    "gcp.vertex_ai": ("ANTHROPIC_", "GOOGLE_APPLICATION_CREDENTIALS", "CLOUDSDK_AUTH_"),
}


def by_name(tools: Iterable[AnyTool]) -> dict[str, AnyTool]:
    named: dict[str, AnyTool] = {}
    for tool in tools:
        if isinstance(tool, Mapping):
            raise UsageError("Server tools are refused, because their cost can't be bounded.")
        if not isinstance(tool, Tool):
            raise UsageError(
                f"{getattr(tool, '__name__', tool)!r} is not a tool: mark it with @tool."
            )
        if tool.receiver:
            holder = "an instance" if tool.receiver == "self" else "its class"
            raise UsageError(f"The tool `{tool.name}` is a method: take it from {holder}.")
        if tool.name in _RESERVED or named.setdefault(tool.name, tool) is not tool:
            raise UsageError(f"The tool name {tool.name!r} is taken: pass @tool(name=...).")
    return named


def spec_of(tool: AnyTool, *, must_import: bool) -> ToolSpec:
    source = source_of(tool)
    if must_import and not source and not tool.spec.host:
        if inspect.ismethod(tool.function):
            raise UsageError(
                f"A worker process can't import the method `{tool.name}`. Give it host=True, to use"
                f" your own object. Or write `{tool.name} = THE_TOOL` at the top level of a module,"
                " and each process will have a copy."
            )
        if was_typed_in(tool):
            raise UsageError(
                f"A worker process can't import the tool `{tool.name}` from a notebook or a REPL."
                ' Mark it @tool(host=True) or pass Supervisor(isolation="task") to run it in this'
                " process, or move it to the top level of a .py file and import it from there."
            )
        raise UsageError(
            f"A worker process can't import the tool `{tool.name}`. Define it at the top level of a"
            ' module (in a script, put the rest under `if __name__ == "__main__":`), or mark it'
            " @tool(host=True) to run it in this process."
        )
    return msgspec.structs.replace(
        tool.spec, source=source, takes_context=tool.parameters.context_type is not None
    )


def worker_environment(redactor: Redactor, provider: str = "anthropic") -> dict[str, str]:
    """This process's environment, less the model's and the journal's credentials under any name."""
    prefixes = _PROVIDER_VARIABLES[provider]
    return {
        name: value
        for name, value in os.environ.items()
        # The file tools need to know the config folder, to keep out of it.
        if (name == "ANTHROPIC_CONFIG_DIR" or not name.startswith(prefixes))
        and not redactor.gives_away(value)
    }
