"""Supervisors that share a journal in Postgres, and nothing else but their workspaces."""

import json
import shutil
import sys
from contextlib import asynccontextmanager
from urllib.parse import quote

import anthropic
import anyio
import httpx2
import pytest

from outlay import FILE_TOOLS, Budget, Journal, JournalError, UsageError, tool
from outlay.model.redaction import Redactor
from outlay.pool.toolset import worker_environment
from outlay.store.schema import MIGRATIONS
from outlay.testing import Reply, ScriptedModel, call
from support import cluster_rig
from support.command import UNRULY
from support.postgres import sql
from support.relay import Relay, as_sse
from support.rig import ended, supervising, until
from support.service_rig import frames, history, reaches, send, serving, start, until_event, wait

pytestmark = pytest.mark.slow

LISTENERS = "SELECT count(*) FROM pg_stat_activity WHERE query ~ ('^LISTEN.*' || current_schema())"


@asynccontextmanager
async def two_replicas(model, folder, url, monkeypatch, second_url=None):
    tools = [*FILE_TOOLS, send, wait]
    async with serving(model, folder, journal=url, tools=tools) as one:
        monkeypatch.setenv("OUTLAY_HOME", str(folder / "another home"))
        async with serving(model, folder, journal=second_url or url, tools=tools) as other:
            yield one, other


async def test_any_replica_serves_any_run(url, tmp_path, monkeypatch):
    steps = [call("write_file", path="a.txt", content="new"), call("wait"), call("send", text="hi")]
    model = ScriptedModel(
        {"Again": "Once more.", "Linger": [call("wait")], "Do": [*steps, "Sent."]}
    )
    async with two_replicas(model, tmp_path, url, monkeypatch) as (one, other):
        key = {"Idempotency-Key": "k"}
        run_id = await start(one.acme, headers=key)
        there = other.acme
        there.headers["Authorization"] = f"Bearer {one.tokens['acme']}"
        assert (await there.post("/runs", json={"task": "Do it."}, headers=key)).json()[
            "run_id"
        ] == run_id
        async with there.stream("GET", f"/runs/{run_id}/events") as response:
            stream = frames(response)
            for _ in range(2):
                await until_event(stream, "tool_started")
            assert "+new" in (await there.get(f"/runs/{run_id}/diff")).text
            await there.post(f"/runs/{run_id}/steer", json={"text": "Go on.", "interrupt": True})
            await until_event(stream, "run_ended")
        (request,) = (await there.get("/approvals")).json()
        await there.post(f"/approvals/{request['id']}", json={"approved": True})
        assert (await reaches(one.acme, run_id, "completed"))["result"]["answer"] == "Sent."
        assert await history(there, run_id) == await history(one.acme, run_id)
        assert (await there.get(f"/runs/{run_id}/files/a.txt")).text == "new"
        await reaches(one.acme, await start(there, "Again.", follows=run_id), "completed")
        lingering = await start(one.acme, "Linger.")
        await there.post(f"/runs/{lingering}/cancel")
        await reaches(there, lingering, "cancelled")
        assert sum(row["usd"] for row in (await there.get("/usage")).json()) >= model.usd > 0
        assert (await other.globex.get(f"/runs/{run_id}")).status_code == 404
        assert await other.supervisor.journal.prune(0) == 3
        assert not [*tmp_path.glob("work/.*-snapshots/*/objects")]


@pytest.mark.parametrize("deaf", [False, True])
async def test_an_answer_streams_to_another_replica(deaf, url, line, tmp_path, monkeypatch):
    go_on, line.deaf = anyio.Event(), deaf
    if not deaf:  # Then nothing but a signal could wake it in time.
        monkeypatch.setattr("outlay.store.following._ASKING_SECONDS", 600)

    def halting(stream):
        async def paced():
            yield as_sse(stream[:-3])
            await go_on.wait()
            yield as_sse(stream[-3:])

        return httpx2.Response(200, content=paced())

    answer = " ".join(f"wörd{n}" for n in range(3_000))
    model, told = Relay(ScriptedModel([answer]), halting), ""
    async with two_replicas(model, tmp_path, url, monkeypatch, line.url) as (one, other):
        await until(lambda: sql(url, LISTENERS) == [(2,)])
        run_id = await start(one.acme)
        with anyio.fail_after(30):
            async with other.acme.stream("GET", f"/runs/{run_id}/events?text=true") as response:
                async for frame in frames(response):
                    assert frame["event"] != "text_withdrawn"
                    if frame["event"] == "text":
                        told += frame["data"]["text"]
                        go_on.set()
    assert (told, sql(url, "SELECT * FROM drafts")) == (answer, [])


async def test_a_programs_calls_share_a_cap_and_its_thinking(url, tmp_path, monkeypatch):
    model = ScriptedModel(lambda request: Reply("Go on.", thinking=2_000))
    async with two_replicas(model, tmp_path, url, monkeypatch) as sites:
        # Too little for a call that is held at the whole context window.
        await sites[0].supervisor.tenants.set("acme", usd=0.3)
        messages, token = [], sites[0].tokens["acme"]
        with pytest.raises(anthropic.APIStatusError, match="cap"):
            for site in sites * 50:
                messages.append({"role": "user", "content": "Think."})
                async with anthropic.AsyncAnthropic(base_url=site.url, api_key=token) as client:
                    reply = await client.messages.create(
                        model=site.supervisor.settings.model, max_tokens=3_000, messages=messages
                    )
                messages.append({"role": "assistant", "content": reply.content})
    assert 0.15 < model.usd <= 0.3


async def test_a_replica_that_shuts_down_hands_its_runs_over(url, tmp_path):
    model = ScriptedModel(
        lambda request: "Done." if len(model.requests) > 1 else Reply(fault="stall")
    )
    async with (
        serving(model, tmp_path, journal=url) as staying,
        anyio.create_task_group() as group,
        serving(model, tmp_path, journal=url) as leaving,
    ):
        following = group.start_soon(history, staying.acme, await start(leaving.acme))
        await until(lambda: model.requests)
    assert following.return_value[-1]["data"]["result"]["answer"] == "Done."


async def test_replicas_that_start_together_migrate_once(url):
    async def open_one(_):
        async with Journal(url) as journal:
            return [tenant.name for tenant in await journal.tenants.list()]

    assert await anyio.amap(open_one, range(6)) == [["default"]] * 6
    assert sql(url, "SELECT format FROM journal") == [(len(MIGRATIONS),)]
    assert sql(url, "SELECT * FROM leases") == []


async def test_an_older_replica_refuses_a_newer_schema_even_if_it_is_running(url):
    model = ScriptedModel()
    async with supervising(model, journal=url) as supervisor:
        sql(url, "UPDATE journal SET format = format + 1")
        for refused in (
            supervisor.journal.check(),
            supervisor.run("Do it."),
            Journal(url).__aenter__(),
        ):
            with pytest.raises(JournalError, match="upgrade Outlay"):
                await refused
    assert not model.requests


async def test_its_tables_keep_out_of_an_applications_way(postgres, monkeypatch):
    sql(postgres.url, "CREATE TABLE public.events (mine text)")
    sql(postgres.url, "CREATE PUBLICATION everything FOR ALL TABLES")
    monkeypatch.setenv("PGOPTIONS", "-csearch_path=public -cstatement_timeout=1000")
    async with Journal(postgres.url.replace("postgresql:", " POSTGRES+psycopg:") + "\n"):
        pass
    query = "SELECT schemaname FROM pg_tables WHERE tablename = 'events' AND schemaname ~ '^[op]'"
    assert sorted(sql(postgres.url, query)) == [("outlay",), ("public",)]


@pytest.mark.parametrize(
    "spelling",
    [
        "postgresql://me:sec@ret@127.0.0.1:{port}/db",
        "postgresql://me:sec/ret@127.0.0.1:{port}/db",
        "postgresql://me:1/secret@127.0.0.1:{port}/db",
        "postgresql://me:sec%ret@127.0.0.1:{port}/db",
        "postgresql://me:secret@127.0.0.1:{port}/db?secret",
        "postgresql://me:secret@127.0.0.1:{port}/db?lease=secret",
        "postgresql://me:secret@127.0.0.1:{port}/db",
        "postgresql://me@127.0.0.1:{port}/db?password=secret",
        "postgresql:/me:secret@127.0.0.1:{port}/db",
        "'postgresql://me:secret@127.0.0.1:{port}/db'",
        "mysql://me:secret@127.0.0.1:{port}/db",
        "me:secret@127.0.0.1:{port}/db",
        "host=127.0.0.1 port={port} user=me password=secret",
        "sslmode=prefer host=127.0.0.1 port={port} user=me password=secret",
        '"host=127.0.0.1 port={port} password=secret"',
        "Host=127.0.0.1;Port={port};Password=secret",
        "postgresql://me@127.0.0.1:{port}/db&password=secret",
        "postgresql://me@127.0.0.1:{port}/db?sslmode=require;password=secret",
        "postgresql://me%3Asecret@127.0.0.1:{port}/db",
        "host=127.0.0.1 port={port} user=me password=a secret",
    ],
)
def test_a_wrong_url_is_refused_without_its_password(spelling, postgres, outlay):
    ran = outlay("runs", "--journal", spelling.format(port=postgres.port))
    assert (ran.code in (1, 2), ran.out, ran.err.count("\n")) == (True, "", 1)
    assert not any(part in ran.err for part in ("secret", "sec@", "ret@"))
    assert not [*outlay.workspace.iterdir()]


@pytest.mark.parametrize("password", ["hunter2", "a long one/with@signs"], ids=["short", "long"])
def test_the_password_reaches_no_tool_event_or_output(password, postgres, url, outlay, monkeypatch):
    user = f"user{len(password)}"
    sql(url, f"CREATE ROLE {user} LOGIN PASSWORD '{password}'")
    sql(url, f"GRANT CREATE ON DATABASE postgres TO {user}")
    encoded = quote(password, safe="")
    mine = f"postgresql://{user}:{encoded}@{url.partition('@')[2]}"
    for name, value in {"OUTLAY_JOURNAL": mine, "DATABASE_URL": mine, "DB": password}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SETTINGS", json.dumps({"login": password}))
    model = outlay.serve(ScriptedModel([call("whoami"), f"It is {mine}."]))
    ran = outlay("run", f"Look at {mine}.", "--tools", UNRULY, "--no-plan", "--no-verify")
    shown = outlay("show", "--json")
    assert (ran.code, shown.json["run"]["status"]) == (0, "completed")
    assert "PATH" in (sent := json.dumps([request.messages for request in model.requests]))
    assert not any(secret in f"{ran}{shown}{sent}" for secret in (password, encoded))


@pytest.mark.parametrize("command", [["runs"], ["show"], ["copy-journal", "a.db"]])
def test_a_url_in_the_wrong_place_is_not_quoted_with_its_password(command, outlay):
    ran = outlay(*command, "postgresql://me:secret@127.0.0.1:1/db")
    assert (ran.code, "me:***@" in ran.err, "secret" in ran.err) == (2, True, False)


@pytest.mark.parametrize("name", ["user=alice/j.db", "12:00@eu.db", "postgres:old.sqlite"])
def test_an_odd_files_name_is_still_a_files(name):
    assert Journal(name).path.name == name.rpartition("/")[2]


def test_a_journal_that_is_not_in_use_keeps_its_password_too(monkeypatch):
    monkeypatch.setenv("OUTLAY_JOURNAL", "postgresql://me:bin@db:5432/outlay")
    environment = worker_environment(Redactor())
    assert ("OUTLAY_JOURNAL" in environment, "/bin" in environment["PATH"]) == (False, True)


def test_a_mistake_in_the_file_of_defaults_stops_no_look_at_the_runs(outlay, monkeypatch, tmp_path):
    (tmp_path / "outlay").mkdir()
    (tmp_path / "outlay/outlay.toml").write_text("usd = = 5")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert outlay("runs").code == 0


def test_every_command_finds_the_journal_by_flag_variable_or_file(
    url, outlay, monkeypatch, tmp_path
):
    outlay.serve(ScriptedModel())
    ran = outlay("run", "Do it.", "--journal", url, "--json")
    run_id = ran.json["run_id"]
    assert "need --journal" in ran.err
    assert outlay("runs", "--json").json == []
    assert outlay("resume", run_id, "--journal", url).code == 0
    (tmp_path / "outlay").mkdir()
    (tmp_path / "outlay/outlay.toml").write_text(f'journal = "{url}"')
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("OUTLAY_PRIVATE_FILES", "")
    assert outlay("run", "And again.", "--follows", "last").code == 0
    assert outlay("exec", "--", shutil.which("true")).code == 0
    assert len(outlay("runs", "--json").json) == 3
    monkeypatch.setenv("OUTLAY_JOURNAL", str(tmp_path / "other.db"))
    assert outlay("runs", "--json").json == []


async def test_without_psycopg_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "outlay.store.postgres.backend", None)
    with pytest.raises(UsageError, match="`postgres` extra"):
        Journal("postgresql://localhost/outlay")


async def test_with_no_tool_for_a_host_nats_needs_none(server, tmp_path):
    @tool(effect="read", host=True)
    def look() -> str:
        """Look."""
        return "seen"

    model = ScriptedModel([call("look"), "Done."])
    options = {"plan": True, "verify": True}
    async with cluster_rig.supervising(
        model, server.url, tmp_path, [look], **options
    ) as supervisor:
        await supervisor.shared_tenants.set("default", usd=5)
        result = await supervisor.run("Do it.", Budget(deadline=20))
    assert (result.answer, result.verified, result.spent.tool_calls) == ("Done.", True, 1)


async def test_replicas_use_hosts_and_keep_their_caps_in_postgres(server, url, tmp_path):
    model = ScriptedModel([call("write_file", path="a.txt", content="new"), "Done."])
    async with (
        cluster_rig.hosting(server.url, tmp_path, FILE_TOOLS),
        cluster_rig.supervising(model, server.url, tmp_path, FILE_TOOLS, journal=url) as supervisor,
    ):
        await supervisor.tenants.set("acme", usd=5)
        await supervisor.tenants.set("poor", usd=0)
        assert (await supervisor.run("Do it.", tenant="acme")).changed_files == ["a.txt"]
        assert ended(await supervisor.run("Do it.", tenant="poor")) == ("partial", "tenant")
        assert (await supervisor.shared_tenants.get("acme")).spent_usd == pytest.approx(model.usd)
        with pytest.raises(UsageError, match="no tenant"):
            await supervisor.run("Do it.", tenant="nobody")
