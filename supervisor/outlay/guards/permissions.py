"""Whether a call runs, is asked about, or is refused."""

import glob
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from outlay.model.redaction import MASK
from outlay.spec.settings import Settings
from outlay_protocol.errors import UsageError
from outlay_protocol.messages import Effect, ToolSpec
from outlay_protocol.paths import Paths, alternatives

SHELL = "shell"
_READERS, _WRITERS = ("list_files", "search_files", "read_file"), ("edit_file", "write_file")
Verdict = Literal["run", "ask", "deny"]

_UNASKED: dict[str, tuple[Effect, ...]] = {
    "read": ("read",),
    "ask": ("read",),
    "write": ("read", "write"),
    "full": ("read", "write", "irreversible"),
}
# One line of plain words and quotes: nothing that chains, redirects or expands.
_SIMPLE_COMMAND = re.compile(r"""(?:[^;&|<>()`$\\'"\n\r]|'[^'\n]*'|"[^"`$\\\n]*")*+""")
_SEPARATORS = re.compile(r"[;&|<>(){}`\n\r]")
_LEAD_IN = re.compile(
    r"^(?:(?:\w+=\S*|!|if|then|else|do|time|env|exec|command|nohup|sudo|nice|xargs|timeout"
    r"|-\S+|[\d.]+[smh]?) )+"
)


@dataclass(frozen=True)
class Rule:
    """`TOOL` or `TOOL:PATTERN`. Both are globs; the pattern is for the first argument."""

    tool: str
    pattern: str | None

    @classmethod
    def parse(cls, text: str) -> "Rule":
        tool, colon, pattern = (part.strip() for part in text.partition(":"))
        if not tool or (colon and not pattern):
            raise UsageError(f"The rule {text!r} must look like TOOL or TOOL:PATTERN.")
        try:
            alternatives(pattern)
        except ValueError as error:
            raise UsageError(f"The rule {text!r:.80} can't be used: {error}.") from error
        return cls(tool, pattern if colon else None)

    def covers(self, tool: str, subject: str) -> bool:
        if not fnmatchcase(tool, self.tool):
            return False
        if self.pattern is None:
            return True
        # In a call, as in a rule, a key has been masked. The mask is no set of characters.
        matches = fnmatchcase(subject, self.pattern.replace(MASK, glob.escape(MASK)))
        return matches or self.pattern in (subject, f"{subject} *")  # `pytest *` covers `pytest`.


class Permissions:
    def __init__(
        self, settings: Settings, spell: Callable[[str], list[str]] = lambda p: [p]
    ) -> None:
        """`spell` gives a path in a rule as the file tools would name it."""
        self._spell = spell
        self._paths: dict[tuple[str, bool], Paths] = {}
        self._autonomy = settings.autonomy
        self._allow = [Rule.parse(rule) for rule in settings.allow]
        self._deny = [Rule.parse(rule) for rule in settings.deny]
        self._checks = [command.strip() for command in settings.checks]

    def require_known(self, tools: Collection[str]) -> None:
        """A mistyped deny rule would otherwise protect nothing, silently."""
        for rule in (*self._allow, *self._deny):
            if not any(fnmatchcase(tool, rule.tool) for tool in tools):
                raise UsageError(
                    f"A rule names the tool {rule.tool!r}, but the tools are: {', '.join(tools)}."
                )

    def offered(self, tools: Iterable[ToolSpec]) -> list[ToolSpec]:
        return [
            tool
            for tool in tools
            if (self._autonomy != "read" or tool.effect == "read")
            and not any(r.pattern is None and r.covers(tool.name, "") for r in self._deny)
        ]

    def denied_paths(self, tool: str) -> list[str]:
        """What may not be read can't be found either, and a rule on one way to write binds both."""
        kin = _WRITERS if tool in _WRITERS else (tool, "read_file")
        rules = [rule for rule in self._deny if any(fnmatchcase(name, rule.tool) for name in kin)]
        patterns = (rule.pattern or "." for rule in rules if rule.pattern or tool in _READERS)
        return [spelling for pattern in patterns for spelling in self._spell(pattern)]

    @property
    def paths_denied_to_commands(self) -> list[str]:
        """To change. With a way to write denied outright, a command must not be another."""
        whole = (rule for rule in self._deny if rule.pattern is None)
        outright = any(rule.covers(tool, "") for rule in whole for tool in _WRITERS)
        return ["."] if outright else self.denied_paths("edit_file")

    def would_ask(self, tools: Iterable[ToolSpec], *, sandboxed: bool) -> list[str]:
        """The tools whose ordinary calls may need a person."""
        return [
            tool.name
            for tool in self.offered(tools)
            if ("write" if sandboxed and tool.name == SHELL else tool.effect)
            not in _UNASKED[self._autonomy]
            and not any(r.pattern is None and r.covers(tool.name, "") for r in self._allow)
        ]

    def judge(
        self,
        tool: str,
        effect: Effect,
        subject: str,
        always: Sequence[tuple[str, str]] = (),
        *,
        unsandboxed: bool = False,
        ask: bool | None = None,
    ) -> Verdict:
        """`ask` is what the tool's author says of this call, if anything."""
        if self.denies(tool, subject):
            return "deny"
        if ask:
            return "ask"
        if ask is False and self._autonomy == "write":
            return "run"
        if effect in _UNASKED[self._autonomy]:
            return "run"
        if unsandboxed:
            return "ask"
        if tool in _WRITERS and self._paths_of(tool, allowed=True).covers(subject):
            return "run"
        rules = self._allow
        if tool == SHELL:
            if subject.strip() in self._checks or (tool, subject) in always:
                return "run"
            if not _SIMPLE_COMMAND.fullmatch(subject):
                rules = [rule for rule in rules if rule.pattern is None]
        elif any(tool == allowed for allowed, _ in always):
            return "run"
        return "run" if any(rule.covers(tool, subject.strip()) for rule in rules) else "ask"

    def denies(self, tool: str, subject: str) -> bool:
        readings = [subject, *commands_in(subject)] if tool == SHELL else [subject]
        if any(rule.covers(tool, reading) for rule in self._deny for reading in readings):
            return True
        is_for_files, may_be_folder = tool in (*_READERS, *_WRITERS), tool in _READERS
        return is_for_files and self._paths_of(tool).covers(subject, is_folder=may_be_folder)

    def _paths_of(self, tool: str, *, allowed: bool = False) -> Paths:
        if (tool, allowed) not in self._paths:
            rules = (rule for rule in self._allow if fnmatchcase(tool, rule.tool))
            spelled = (each for rule in rules if rule.pattern for each in self._spell(rule.pattern))
            self._paths[tool, allowed] = Paths(spelled if allowed else self.denied_paths(tool))
        return self._paths[tool, allowed]


def commands_in(line: str) -> list[str]:
    """Each command that the line may run, read generously, since this only ever adds caution."""
    commands = []
    for piece in _SEPARATORS.split(re.sub(r"""\\\n|['"\\]""", "", line)):
        command = " ".join(piece.split())
        program, space, rest = _LEAD_IN.sub("", command).partition(" ")
        commands += [command, program + space + rest, program.rpartition("/")[2] + space + rest]
    return commands
