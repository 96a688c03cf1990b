"""A workspace on disk, with runs in it that use the built-in tools."""

import os
import stat
import subprocess
from pathlib import Path

from outlay import BUILTIN_TOOLS, Journal
from outlay.runtime import review
from outlay.testing import ScriptedModel, call
from support.programs import require
from support.rig import run_with_events


def sh(command, **more):
    return call("shell", command=command, **more)


class Project:
    def __init__(self, root):
        self.root = root
        root.mkdir(parents=True, exist_ok=True)

    def write(self, files, commit=False):
        for name, content in files.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(
                content.encode() if isinstance(content, str) else content
            )
        if commit:
            self.git("init", "-q")
            self.git("add", "-A")
            self.git("commit", "-qm", "start")

    def git(self, *words, input=None):
        line = [require("git"), "-c", "user.name=A", "-c", "user.email=a@example.org", *words]
        return subprocess.check_output(line, cwd=self.root, input=input, stderr=subprocess.STDOUT)

    def tree(self):
        """Every path, with its mode and content."""
        found = {}
        for parent, folders, files in os.walk(self.root):
            for place in (Path(parent, name) for name in folders + files):
                mode = place.lstat().st_mode
                content = place.read_bytes() if stat.S_ISREG(mode) else None
                content = place.readlink() if stat.S_ISLNK(mode) else content
                found[str(place.relative_to(self.root))] = mode, content
        return found

    def text(self, name):
        return (self.root / name).read_text()

    async def run(self, *replies, model=None, **options):
        """One worker gives these replies, and then its answer."""
        self.model = model or ScriptedModel([*replies, "Done."])
        options = {"tools": BUILTIN_TOOLS, "dir": self.root, "journal": None} | options
        self.result, self.history = await run_with_events(self.model, **options)
        return self.result

    @property
    def results(self):
        return max((request.results for request in self.model.requests), key=len)

    @property
    def outputs(self):
        return [result["data"]["output"] for result in self.results]

    @property
    def sent(self):
        return str([request.body for request in self.model.requests])

    async def diff(self, run_id=None):
        async with Journal() as journal:
            return b"".join(await review.diff(journal, run_id or self.result.run_id))

    async def undo(self, run_id=None, keep=()):
        async with Journal() as journal:
            return await review.undo(journal, run_id or self.result.run_id, keep)


def stored():
    """All that the snapshots hold."""
    from outlay_workers.files.git import libgit

    folders = Path(os.environ["OUTLAY_HOME"]).glob("journal.db-snapshots/*/objects")
    stores = [libgit().Odb(str(folder)) for folder in folders]
    return [store.read(name)[1] for store in stores for name in store]
