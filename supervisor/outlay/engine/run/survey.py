"""What is found out about the workspace before anything is spent, so that no turn goes on that."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import anyio.to_thread

from outlay import events
from outlay.engine.books.recorder import Recorder
from outlay.engine.books.stops import Fatal
from outlay.engine.run.checks import Checks
from outlay.engine.worker.toolkit import Toolkit
from outlay_workers.builtins import lines
from outlay_workers.builtins.storage import open_file
from outlay_workers.builtins.workspace import Workspace
from outlay_workers.contract import ToolContext, ToolError
from outlay_workers.sandbox import bubblewrap

_CONVENTIONS = ("AGENTS.md", "CLAUDE.md")
_LONGEST_CONVENTIONS = 40_000


@dataclass(frozen=True)
class Survey:
    toolkit: Toolkit
    checks: Checks
    recorder: Recorder

    async def make(self) -> None:
        state = self.recorder.state
        if state.sandboxed is None and not state.workers and self.toolkit.works_on_files:
            self.recorder.emit(await anyio.to_thread.run_sync(self._look))
        if not state.settings.plan_only:
            await self.checks.try_commands()

    def _look(self) -> events.Surveyed:
        settings = self.recorder.state.settings
        root = Path(settings.dir)
        has_commands = self.toolkit.has_shell or settings.checks
        sandboxed = bool(has_commands and bubblewrap.find_bubblewrap(root))
        for name in _CONVENTIONS if self.toolkit.has_built_ins else ():
            with contextlib.suppress(OSError, ToolError):
                if text := self._read(Workspace(ToolContext(root)), name):
                    return events.Surveyed(sandboxed, text)
        return events.Surveyed(sandboxed)

    def _read(self, workspace: Workspace, name: str) -> str | None:
        """As `read_file` would, since it may be a link to anything."""
        place = workspace.locate(name)
        if self.toolkit.permissions.denies("read_file", workspace.name(place)):
            return None
        with open_file(workspace, place) as file:
            content = file.read(_LONGEST_CONVENTIONS)
            more = f"\n[It goes on: read the rest of {name}.]" * bool(file.peek())
        try:
            lines.require_text(name, content)
        except ToolError as error:
            raise Fatal(f"{error} Save it as UTF-8, so that workers can follow it.") from error
        return lines.shown_text(content).strip() + more
