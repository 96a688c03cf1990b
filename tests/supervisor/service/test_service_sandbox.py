import os
import sys
import venv

import pytest

from outlay import OutlayError
from outlay.service.workspaces import Workspaces
from outlay.testing import call
from outlay_workers.sandbox import mounts, programs, tenants
from support.project import Project, sh

FILES = (
    *(".env", "serve.log", "notes.txt", "tools/bin/deploy", "tools/lib/app.py"),
    *("node/etc/npmrc", "node/.condarc", "node/pip.conf", "node/lib/tool/.env"),
)


@pytest.mark.parametrize(("folder", "environment"), [("usr/lib/app", ".venv"), ("opt/venv", ".")])
async def test_a_tenant_sees_nothing_of_the_servers(
    project, monkeypatch, tmp_path, folder, environment
):
    (tmp_path / "usr/lib").mkdir(parents=True)
    (tmp_path / "lib").symlink_to("usr/lib")
    for module in (mounts, tenants):
        monkeypatch.setattr(
            module, "SYSTEM", [*programs.SYSTEM, tmp_path / "usr", tmp_path / "lib"]
        )
    server = Project(tmp_path / folder)
    venv.create(server.root / environment, symlinks=True)
    package = f"lib/python3.{sys.version_info.minor}/site-packages/app"
    within = ("bin/activate", "bin/.env", f"{package}/prod.key")
    files = [*FILES, *(f"{environment}/{name}" for name in within)]
    server.write(dict.fromkeys(files, "LEAKED\n") | {".gitignore": "*.md\n"}, commit=True)
    on_path = [server.root / name for name in (f"{environment}/bin", "tools/bin", ".", "node/bin")]
    server.write({"node/include/node/node.h": "", "node/bin/node": ""})
    monkeypatch.setenv("PATH", os.pathsep.join([*map(str, on_path), os.defpath]))
    monkeypatch.setenv("PYTHON_DATABASE", "LEAKED")
    monkeypatch.chdir(server.root)
    Workspaces(server.root / "work").prepare(None)
    monkeypatch.chdir("/")  # As after a restart from elsewhere.
    own = Project(Workspaces(server.root / "work").of("acme", None))
    own.write({"mine.md": "mine"})
    (own.root / "link").symlink_to(server.root / "notes.txt")
    everywhere = " ".join(
        f"{top}/{n}" for top in (server.root, tmp_path / "lib/app") for n in files
    )
    look = f"cat link {everywhere} /proc/*/environ /proc/*/cwd/.env 2>&-; git log -p 2>&-"
    await own.run(
        sh(f"{look}; python -c 'import sys; print(sys.prefix)'"),
        sh(look, unsandboxed=True),
        call("read_file", path="link"),
        call("read_file", path="../../notes.txt"),
        call("list_files"),
        checks=[look],
        autonomy="full",
    )
    assert "LEAKED" not in own.sent + str(own.history)
    assert own.results[0]["data"]["output"].endswith(f"{server.root / environment}\n")
    assert {result["status"] for result in own.results[1:4]} == {"error"}
    assert "mine.md" in str(own.results[4])


def test_no_tenant_gets_a_folder_that_holds_the_servers_files(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "venv"))
    for tenant in ("venv", "data"):
        with pytest.raises(OutlayError, match="the server's own files"):
            Workspaces(tmp_path).of(tenant, tmp_path / "data/journal.db")
