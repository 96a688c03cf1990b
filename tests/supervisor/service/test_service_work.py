import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import pytest

from outlay import FILE_TOOLS, ToolContext, tool
from outlay.runtime import review
from outlay.snapshots import export
from outlay.testing import ScriptedModel, call
from support.service_rig import frames, reaches, refusal, serving, start, until_event, wait

pytestmark = pytest.mark.slow

ODD = 'a "b";\r\nX: \u202e%é?.html\n'
MADE = {"deep/all.bin": bytes(range(256)), ODD: b"<script>", "empty": b"", "old.txt": b"new\n"}


@tool(effect="write")
def make(context: ToolContext) -> str:
    """Leave files of every kind."""
    root = Path(context.workspace)
    (root / "deep").mkdir()
    for name, content in (MADE | {".env": b"PASSWORD=hunter2"}).items():
        (root / name).write_bytes(content)
    (root / os.fsdecode(b"caf\xe9")).write_bytes(b"latin")
    (root / "gone.txt").unlink()
    (root / "link").symlink_to("../../journal.db")
    with (root / "huge").open("wb") as file:
        file.truncate(101 * 2**20)
    return "made"


def writes(content):
    return [call("read_file", path="old.txt"), call("write_file", path="old.txt", content=content)]


async def test_a_tenant_collects_what_its_run_left_and_nothing_else(tmp_path, monkeypatch):
    subprocess.run(["git", "init", "-q", tmp_path], check=True)  # The server's own repository.
    (folder := tmp_path / "work/acme").mkdir(parents=True)
    for name in ("old.txt", "gone.txt", "untouched.txt"):
        (folder / name).write_text(f"{name}\n")
    copy = shutil.copytree(folder, tmp_path / "copy")
    scripts = {"First.": [call("make"), "Done."], "Second.": [*writes("later\n"), call("wait")]}
    tools = [*FILE_TOOLS, make, wait]
    async with serving(ScriptedModel(scripts), tmp_path, tools=tools, autonomy="full") as site:
        first = await start(site.acme, "First.")
        await reaches(site.acme, first, "completed")
        second, at = await start(site.acme, "Second."), f"/runs/{first}"
        async with site.acme.stream("GET", f"/runs/{second}/events") as response:
            stream = frames(response)
            while (await until_event(stream, "tool_started"))["data"]["tool"] != "wait":
                pass
        assert (await site.acme.get(f"/runs/{second}/files/old.txt")).text == "later\n"

        listed = {each["path"]: each for each in (await site.acme.get(f"{at}/files")).json()}
        assert listed.keys() == {*MADE, ".env", "caf\\xe9", "gone.txt", "link", "huge"}
        assert [listed[name] for name in ("empty", "old.txt", "gone.txt")] == [
            {"path": "empty", "change": "added", "bytes": 0},
            {"path": "old.txt", "change": "changed", "bytes": 4},
            {"path": "gone.txt", "change": "deleted", "bytes": 0},
        ]
        for name, content in (MADE | {"caf\\xe9": b"latin"}).items():
            got = await site.acme.get(f"{at}/files/{quote(name)}")
            assert (got.content, got.headers["content-type"]) == (
                content,
                "application/octet-stream",
            )
        headers = (await site.acme.get(f"{at}/files/{quote(ODD)}")).headers
        assert headers["content-disposition"] == (
            'attachment; filename="a _b____X_ ____.html_";'
            " filename*=UTF-8''a%20%22b%22%3B__X%3A%20_%25%C3%A9%3F.html_"
        )
        assert headers["x-content-type-options"] == "nosniff"
        assert "sandbox" in headers["content-security-policy"]
        for name, why in {".env": "secret", "link": "link", "huge": "100 MB"}.items():
            assert why in listed[name]["unavailable"]
            assert refusal(await site.acme.get(f"{at}/files/{name}")) == (409, None)
        for name in (
            "gone.txt",
            "untouched.txt",
            "deep",
            "deep/../old.txt",
            "../../journal.db",
            "",
        ):
            assert refusal(await site.acme.get(f"{at}/files/{quote(name, safe='')}")) == (404, None)

        patch = (await site.acme.get(f"{at}/diff")).content
        assert b"hunter2" not in patch and b"acme" not in patch
        elsewhere = os.environ | {"GIT_CEILING_DIRECTORIES": str(tmp_path)}
        subprocess.run(["git", "apply"], input=patch, cwd=copy, env=elsewhere, check=True)
        assert {name: (copy / name).read_bytes() for name in MADE} == MADE
        assert "Binary files" in (await site.acme.get(f"{at}/diff?binary=false")).text
        with monkeypatch.context() as patched:
            patched.setattr(export, "_LARGE", 0)
            assert (await site.acme.get(f"{at}/diff")).content == patch

        await site.acme.post(f"/runs/{second}/cancel")
        await reaches(site.acme, second, "cancelled")
        assert await review.undo(site.supervisor.journal, second) == ["old.txt"]
        assert (await site.acme.get(f"/runs/{second}/files/old.txt")).text == "later\n"

        outside = await site.supervisor.start("Second.", tenant="acme", dir=copy)
        outside.cancel()
        await outside.result()
        for part in ("diff", "files", "files/old.txt"):
            assert refusal(await site.globex.get(f"{at}/{part}")) == (404, None)
            assert refusal(await site.acme.get(f"/runs/{outside.id}/{part}")) == (409, None)
        await site.supervisor.journal.prune(0)
        assert refusal(await site.acme.get(f"{at}/files/old.txt")) == (404, None)


async def test_a_run_of_format_1_has_its_files_in_its_events(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "fixtures/journal-1.db", tmp_path / "journal.db")
    moved = "UPDATE events SET body = json_set(CAST(body AS TEXT), '$.settings.dir', ?)"
    with closing(sqlite3.connect(tmp_path / "journal.db")) as database, database:
        where = " WHERE json_extract(CAST(body AS TEXT), '$.settings') IS NOT NULL"
        database.execute(moved + where, (str(tmp_path / "work/acme"),))
    async with serving(ScriptedModel(), tmp_path, name=None) as site:
        [run] = (await site.acme.get("/runs")).json()
        at = f"/runs/{run['run_id']}"
        assert (await site.acme.get(f"{at}/files/notes.txt")).content == b"\xffnew"
        assert b"-old\r\n+\xffnew" in (await site.acme.get(f"{at}/diff")).content
