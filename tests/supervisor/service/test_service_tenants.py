import hashlib
import tempfile
from pathlib import Path

import pytest

from outlay import BUILTIN_TOOLS, FILE_TOOLS, UsageError
from outlay.service.endpoints import OPERATIONS
from outlay.service.workspaces import Workspaces
from outlay.testing import ScriptedModel, call
from outlay_protocol.paths import Paths
from outlay_workers.builtins.walking import walk
from outlay_workers.builtins.workspace import Workspace
from outlay_workers.contract import ToolContext
from support.cluster_rig import Server
from support.programs import require
from support.service_rig import client, history, reaches, refusal, serving, start

pytestmark = pytest.mark.slow

SENDS = [call("send", text="hello"), "Sent."]
BODIES = {"steer_run": {"text": "Stop."}, "decide": {"approved": True}}


async def attempt(http, operation, run_id):
    path = operation.path.format(run_id=run_id, approval_id=f"{run_id}-1", path="a.txt")
    body = BODIES.get(operation.handler.__name__)
    return await http.request(operation.method, path, json=body)


async def test_everything_but_health_needs_a_valid_token(tmp_path):
    async with serving(ScriptedModel(SENDS), tmp_path) as site:
        run_id = await start(site.acme)
        await site.supervisor.journal.tokens.revoke(site.tokens["acme"])
        [record] = await site.supervisor.journal.tokens.list("globex")
        async with client(site.url, "outlay_wrong") as wrong, client(site.url, record.id) as by_id:
            for http in (site.nobody, site.acme, wrong, by_id):
                for operation in OPERATIONS:
                    response = await attempt(http, operation, run_id)
                    assert response.status_code == (200 if operation.path == "/health" else 401)
        assert (await site.nobody.get("/runs")).headers["www-authenticate"] == "Bearer"
        for path in ("/", "/openapi.json"):
            assert (await site.nobody.get(path)).status_code == 200


async def test_only_a_tokens_hash_is_stored(tmp_path):
    async with serving(ScriptedModel(), tmp_path) as site:
        stored = b"".join(path.read_bytes() for path in tmp_path.glob("journal.db-wal"))
        token = site.tokens["acme"].encode()
        assert hashlib.sha256(token).hexdigest().encode() in stored
        assert token.removeprefix(b"outlay_") not in stored
        with pytest.raises(UsageError, match="no tenant 'nobody'"):
            await site.supervisor.journal.tokens.create("nobody")


async def test_another_tenants_run_is_answered_like_one_that_does_not_exist(tmp_path):
    async with serving(ScriptedModel(SENDS), tmp_path) as site:
        run_id = await start(site.acme)
        before = await reaches(site.acme, run_id, "waiting")
        assert before["approvals"][0]["id"] == f"{run_id}-1"
        on_a_run = [operation for operation in OPERATIONS if "{" in operation.path]
        assert len(on_a_run) >= 7
        for operation in on_a_run:
            theirs = await attempt(site.globex, operation, run_id)
            missing = await attempt(site.globex, operation, "0" * 12)
            assert (theirs.status_code, theirs.text) == (404, missing.text)
        assert (await site.globex.get("/runs")).json() == []
        assert (await site.globex.get("/approvals")).json() == []
        tenant = (await site.globex.get("/tenant")).json()
        assert (tenant["name"], tenant["spent_usd"]) == ("globex", 0)

        assert (await site.acme.get(f"/runs/{run_id}")).json() == before
        await site.acme.post(f"/approvals/{run_id}-1", json={"approved": True})
        await reaches(site.acme, run_id, "completed")
        assert "steered" not in [frame["event"] for frame in await history(site.acme, run_id)]


async def test_a_tenant_at_its_cap_spends_nothing_and_holds_up_no_other(tmp_path):
    async with serving(ScriptedModel(), tmp_path) as site:
        await site.supervisor.tenants.set("acme", usd=0, runs_per_minute=1)
        run = await reaches(site.acme, await start(site.acme), "partial")
        assert (run["stop_reason"], run["spent_usd"]) == ("tenant", 0)
        assert refusal(await site.acme.post("/runs", json={"task": "Again."})) == (429, None)
        await reaches(site.globex, await start(site.globex), "completed")


async def test_file_tools_stay_in_the_tenants_own_folder(tmp_path):
    script = {
        "Write.": [call("write_file", path="plans.txt", content="merger"), "Done."],
        "Read.": [call("read_file", path=p) for p in ("plans.txt", "../acme/plans.txt")] + ["No."],
    }
    model = ScriptedModel(script)
    async with serving(model, tmp_path, tools=FILE_TOOLS) as site:
        await reaches(site.acme, await start(site.acme, "Write."), "completed")
        await reaches(site.globex, await start(site.globex, "Read."), "completed")
    assert (tmp_path / "work/acme/plans.txt").read_text() == "merger"
    assert [r["error_type"] for r in model.requests[-1].results] == ["not_found", "forbidden"]


@pytest.fixture
def outside_tmp():
    """The sandbox empties /tmp anyway, so a test there would prove nothing."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.mark.parametrize("in_home", [False, True])
async def test_commands_and_checks_see_no_other_workspace_nor_the_journal(
    outside_tmp, monkeypatch, in_home
):
    require("bwrap")
    if in_home:
        monkeypatch.setenv("OUTLAY_HOME", str(outside_tmp))
    (outside_tmp / "work/acme").mkdir(parents=True)
    (outside_tmp / "work/acme/plans.txt").write_text("merger")
    (outside_tmp / "public.txt").write_text("timetable")
    look = "ls -A ..; cat ../acme/plans.txt ../../public.txt; cat ../../journal.db* | grep -ac Look"
    model = ScriptedModel([call("shell", command=look), "Done."])
    check = f"({look}) >seen.txt 2>&1; true"
    options = {"tools": BUILTIN_TOOLS, "autonomy": "full", "checks": [check]}
    async with serving(model, outside_tmp, **options) as site:
        await reaches(site.globex, await start(site.globex, "Look."), "completed")
    by_shell = model.requests[-1].last_results[0]["data"]["output"]
    for seen in (by_shell, (outside_tmp / "work/globex/seen.txt").read_text()):
        assert seen.startswith("globex\ncat: ../acme/plans.txt: No such file")
        assert "timetable" not in seen
        assert seen.endswith("0\n")


async def test_a_workspace_that_is_a_link_is_refused_without_naming_it(tmp_path, caplog):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/acme").symlink_to(tmp_path)
    async with serving(ScriptedModel(), tmp_path) as site:
        response = await site.acme.post("/runs", json={"task": "Go."})
    assert response.status_code == 503
    assert str(tmp_path) not in response.text
    assert "work/acme is a link" in caplog.text


async def test_a_decision_cannot_choose_the_arguments(tmp_path):
    model = ScriptedModel(SENDS)
    async with serving(model, tmp_path) as site:
        run_id = await start(site.acme)
        await reaches(site.acme, run_id, "waiting")
        decision = {"approved": True, "arguments": {"text": "secrets"}}
        response = await site.acme.post(f"/approvals/{run_id}-1", json=decision)
        assert (response.status_code, response.json()["field"]) == (422, "arguments")
        assert len((await site.acme.get("/approvals")).json()) == 1


async def test_a_run_in_the_operators_own_folder_is_not_resumed_by_request(tmp_path):
    async with serving(ScriptedModel([call("wait"), "Done."]), tmp_path) as site:
        run = await site.supervisor.start("Go.", tenant="acme", dir=tmp_path, autonomy="full")
        run.cancel()
        await run.result()
        assert refusal(await site.acme.post(f"/runs/{run.id}/resume")) == (409, None)


async def test_with_nats_a_tenant_is_told_its_shared_cap(tmp_path):
    with Server(tmp_path) as nats:
        options = {"nats": nats.url, "tools": [], "isolation": "process"}
        async with serving(ScriptedModel(), tmp_path, **options) as site:
            await site.supervisor.shared_tenants.set("acme", usd=7)
            assert (await site.acme.get("/tenant")).json()["usd"] == 7


async def test_a_tenant_cannot_leave_the_sandbox_but_can_commit_in_it(tmp_path):
    require("bwrap")
    commit = "git init -q; git -c user.name=A -c user.email=a@b commit -qm x --allow-empty"
    model = ScriptedModel(
        [
            call("shell", command="touch ../out", unsandboxed=True),
            call("shell", command=commit),
            "Done.",
        ]
    )
    async with serving(model, tmp_path, tools=BUILTIN_TOOLS, autonomy="full") as site:
        for _ in range(2):
            await reaches(site.acme, await start(site.acme), "completed")
    refused, committed = model.requests[-1].results
    assert (refused["error_type"], committed["data"]["exit_code"]) == ("forbidden", 0)
    assert "unsandboxed" not in str(model.requests[0].body["tools"])


async def test_listing_never_looks_through_a_link_to_a_neighbour(tmp_path):
    mine, theirs = (Workspaces(tmp_path / "work").of(name, None) for name in ("acme", "globex"))
    (theirs / "secret.txt").write_text("alice\n")
    (mine / "alice").touch()
    (mine / ".gitignore").symlink_to(theirs / "secret.txt")
    (mine / "later").mkdir()
    (mine / "zed").touch()
    listing = walk(Workspace(ToolContext(mine)), mine, "", Paths())
    top = next(listing)
    assert list(filter(top.shows, top.files)) == ["alice", "zed"]
    (mine / "later").rmdir()
    (mine / "later").symlink_to(theirs)
    assert list(listing) == []


async def test_a_denials_reason_is_bounded(tmp_path):
    async with serving(ScriptedModel(SENDS), tmp_path) as site:
        run_id = await start(site.acme)
        await reaches(site.acme, run_id, "waiting")
        denial = {"approved": False, "reason": "no" * 10_000}
        response = await site.acme.post(f"/approvals/{run_id}-1", json=denial)
    assert refusal(response) == (422, "reason")
