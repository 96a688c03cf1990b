import asyncio
import base64
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import psutil
import pytest

import support
from outlay import InvalidArguments
from outlay.mcp import connect, read_config
from outlay.testing import ScriptedModel, call
from outlay_protocol.errors import UsageError
from support.media import pdf, plain_picture
from support.programs import require
from support.rig import by_part, part, requests_of, supervising, until
from support.tool_calls import Caller, sleepers, unique_seconds, wait_until

pytestmark = pytest.mark.slow

SDK_SERVER = Path(support.__file__).with_name("mcp_sdk_server.py")
PLAIN_SERVER = Path(support.__file__).with_name("mcp_plain_server.py")
READS = {"annotations": {"readOnlyHint": True}}

CLEAN = """{
  "mcpServers": {
    "git": {"command": "uvx", "args": ["a//b", "/*,]*/", "répo"], "env": {"PORT": 80}},
    "web": {"type": "http", "url": "https://example.test/mcp"}
  }
}
"""


def plain(*tools, **entry):
    listed = json.dumps(tools or [{"name": "t"}])
    return {"command": sys.executable, "args": [PLAIN_SERVER, listed], **entry}


def parameters_for(schema):
    from outlay.mcp.adapter import JsonSchema  # Only this file's process need load MCP's SDK.

    return JsonSchema(schema)


@contextlib.asynccontextmanager
async def calling(**servers):
    async with connect(servers) as tools:
        yield Caller(tools)


@pytest.fixture
def config(tmp_path):
    def read(content):
        path = tmp_path / "mcp.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_config(path)

    return read


@pytest.fixture
def web(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, SDK_SERVER, str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=tmp_path)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
    yield {"url": url, "headers": {"Authorization": "Bearer open"}}, process
    process.kill()
    process.wait()


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("mcpServers", "servers"),
        json.dumps(json.loads(CLEAN)["mcpServers"]),
        '// my "servers\n' + CLEAN.replace('mcp"}', 'mcp",}, /* more\n later */'),
        CLEAN.replace('"web"', '"off": {"disabled": true, "url": "${UNSET}"}, "web"'),
        CLEAN.replace('"command"', '"autoApprove": [], "cwd": null, "command"'),
    ],
    ids=["bom", "utf16", "crlf", "vscode", "bare", "comments", "disabled", "extras"],
)
def test_a_config_reads_the_same_however_it_was_saved(config, saved):
    assert config(saved) == json.loads(CLEAN)["mcpServers"]


def test_variables_are_filled_in_once(config, monkeypatch):
    monkeypatch.setenv("A", '"${B}')
    servers = config('{"s": {"command": "x", "args": ["${A}", "${env:A}/", "${UNSET:-d}", "$A"]}}')
    assert servers["s"]["args"] == ['"${B}', '"${B}/', "d", "$A"]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("", "line 1"),
        ('/* a\n */ {"s" {}}', "line 2"),
        ("[]", "must look like"),
        ('{"command": "x"}', "must look like"),
        ('{"s": {"args": []}}', "`s` needs either"),
        ('{"s": {"command": "x", "args": "a b"}}', r"`s` is malformed.*args"),
        ('{"s": {"url": "example.test"}}', "must start with http"),
        ('{"s": {"type": "sse", "url": "http://example.test"}}', "type `sse`"),
        ('{"s": {"command": "x"}, "s": {"command": "y"}}', "`s` is given twice"),
        ('{"s": {"command": "${UNSET}"}}', "UNSET is not set"),
        ('{"s": {"command": "x", "env": {"K": "${ANTHROPIC_API_KEY}"}}}', "not given ANTHROPIC"),
        pytest.param("[" * 100_000, "recursion", id="deep"),
        pytest.param(" " * 2**21, "larger than", id="large"),
    ],
)
def test_a_bad_config_gets_one_line_that_names_the_cause(config, saved, cause):
    with pytest.raises(
        UsageError, match=rf"^Can't use the MCP servers in .*mcp.json: .*{cause}.*\Z"
    ):
        config(saved)


def test_a_missing_config_is_named(tmp_path):
    with pytest.raises(UsageError, match="No such file"):
        read_config(tmp_path / "none.json")


def test_the_sdk_is_needed_only_to_connect():
    script = (
        "import asyncio, sys; sys.modules['mcp'] = None; from outlay.mcp import connect;"
        "asyncio.run(connect({}).__aenter__())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert re.search(r"UsageError: .*`mcp` extra", done.stderr)


async def test_hints_become_effects():
    hints = [
        ({"readOnlyHint": True}, "read"),
        (None, "irreversible"),
        ({"destructiveHint": False}, "irreversible"),
        ({"openWorldHint": False}, "irreversible"),
        ({"destructiveHint": False, "openWorldHint": False}, "write"),
    ]
    listed = [{"name": f"t{n}", "annotations": given} for n, (given, _) in enumerate(hints)]
    async with connect({"s": plain(*listed)}) as tools:
        assert [tool.spec.effect for tool in tools] == [effect for _, effect in hints]
        assert all(tool.spec.host for tool in tools)


async def test_names_are_valid_and_unique_and_reach_their_own_tool():
    names = ["read_file", "a.b", "a_b", "a/b", "поиск", "x" * 100, "y" + "x" * 100]
    server = plain(*({"name": name} for name in names))
    async with connect({"mcpServers": {"s": server, "my server": server}}) as tools:
        assert tools[0].name == "s__read_file"
        assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool.name) for tool in tools)
        call = Caller(tools)
        assert len({tool.name for tool in tools}) == 2 * len(names)
        assert [(await call(tool.name))["data"]["name"] for tool in tools] == 2 * names


INTEGER = {"type": "integer"}


async def test_the_server_gets_arguments_that_came_as_json_in_a_string_decoded():
    schema = {"type": "object", "properties": {"n": INTEGER, "text": {"type": "string"}}}
    async with calling(s=plain({"name": "t", "inputSchema": schema})) as call:
        assert (await call("s__t", n="5", text="5"))["data"]["arguments"] == {"n": 5, "text": "5"}
        errors = (await call("s__t", n="plenty"))["errors"]
        assert errors == {"n": "'plenty' is not of type 'integer'"}


@pytest.mark.parametrize(
    ("field", "sent", "meant"),
    [
        ({"type": ["boolean", "null"]}, "true", True),
        ({"type": ["string", "array"]}, "[1]", "[1]"),
        ({}, "1", "1"),
        ({"const": 1}, "1", 1),
        ({"oneOf": [INTEGER, {"type": "array", "items": INTEGER}]}, '["1"]', [1]),
        ({"anyOf": [INTEGER, {"type": "string"}]}, "1", "1"),
        ({"allOf": [{"$ref": "#/properties/n"}]}, "1", 1),
        ({"prefixItems": [{"type": "string"}], "items": INTEGER}, ["1", "2"], ["1", 2]),
        ({"additionalProperties": INTEGER}, {"a": "1"}, {"a": 1}),
        ({"$ref": "#"}, '{"it": {"n": "1"}, "other": "2"}', {"it": {"n": 1}, "other": "2"}),
    ],
)
def test_the_schema_says_which_strings_are_decoded(field, sent, meant):
    parameters = parameters_for({"type": "object", "properties": {"n": INTEGER, "it": field}})
    assert parameters.parse({"n": "1", "it": sent}) == {"n": 1, "it": meant}


def test_references_that_loop_and_multiply_do_not_hold_up_decoding():
    # The validator stops at the first branch, but decoding has to weigh them all.
    twice = {n: [{"$ref": f"#/$defs/{(n + 1) % 40}"}] * 2 for n in range(40)}
    definitions = {str(n): {"anyOf": [{}, *twice[n]]} for n in twice}
    fields = {"n": INTEGER, "it": {"$ref": "#/$defs/0"}}
    parameters = parameters_for({"properties": fields, "$defs": definitions})
    assert parameters.parse({"n": "1", "it": "1"}) == {"n": 1, "it": "1"}
    with pytest.raises(InvalidArguments, match="integer"):
        parameters.parse({"n": "[" * 50_000})


async def test_arguments_are_validated_by_field():
    place = {"type": "object", "required": ["city"]}
    fields = {"n": {"type": "integer", "minimum": 1}, "place": {"$ref": "#/$defs/place"}}
    schema = {"type": "object", "properties": fields, "required": ["a", "self"]}
    schema |= {"$defs": {"place": place}, "anyOf": [{"required": ["n"]}]}
    async with connect({"s": plain({"name": "t", "inputSchema": schema})}) as tools:
        call = Caller(tools)
        assert (await call("s__t", n=0, place={}))["errors"] == {
            "n": "0 is less than the minimum of 1",
            "place.city": "required",
            "a": "required",
            "self": "required",
        }
        assert "anyOf" not in tools[0].spec.input_schema
        assert list((await call("s__t", a=1, self=1))["errors"]) == ["arguments"]
        assert (await call("s__t", a=1, self=1, n=1))["status"] == "success"


async def test_a_faulty_schema_is_left_to_the_server_and_nothing_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        remote = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema"}
        listed = [
            {"name": name, "inputSchema": {"type": "object", "properties": {"a": field}}}
            for name, field in {"remote": remote, "odd": {"type": "text"}}.items()
        ]
        async with calling(s=plain(*listed)) as call:
            assert (await call("s__remote", a=1))["status"] == "success"
            assert (await call("s__odd", a=1))["status"] == "success"
        with pytest.raises(BlockingIOError):
            listener.accept()


async def test_results_become_text_or_json():
    def text(words):
        return {"type": "text", "text": words}

    image = {"type": "image", "data": "QUJD", "mimeType": "image/png"}
    blob = {
        "type": "resource",
        "resource": {"uri": "a:b", "blob": "QUJD", "mimeType": "application/pdf"},
    }
    note = {"type": "resource", "resource": {"uri": "a:b", "text": "a note"}}
    async with calling(s=plain()) as call:

        async def giving(*content, **more):
            return await call("s__t", do="return", result={"content": content, **more})

        mixed = await giving(text("hi"), image, blob, note, structuredContent={"image": "QUJD"})
        assert mixed["data"].splitlines() == [
            "hi",
            "[image/png content left out: it can't be shown]",
            "[application/pdf content left out: it can't be shown]",
            "a note",
        ]
        assert (await giving(text('{"a": 1}'), structuredContent={"a": 1}))["data"] == {"a": 1}
        both = await giving(text("one"), structuredContent={"a": 1})
        assert both["data"] == {"text": "one", "structured": {"a": 1}}
        failed = await giving(text("no luck"), isError=True)
        assert (failed["status"], failed["error_message"]) == ("error", "no luck")
        assert not (await giving(text("x" * 50_000)))["is_complete"]


async def test_pictures_and_pdfs_are_attached_or_leave_a_note():
    def binary(content, kind="image", media_type="image/png"):
        return {"type": kind, "data": base64.b64encode(content).decode(), "mimeType": media_type}

    png = plain_picture()
    report = {"uri": "file:///a/report.pdf", "blob": base64.b64encode(pdf("Hi")).decode()}
    content = [
        binary(png, media_type="image/jpeg"),
        {"type": "resource", "resource": report},
        binary(png[:50]),
        binary(png) | {"data": "A"},
        binary(b"RIFF", "audio", "audio/wav"),
        *[binary(png)] * 99,
    ]
    async with calling(s=plain()) as call:
        intent = call.prepare("s__t", do="return", result={"content": content})
        finished = await call.toolbox.run(intent.call_id)
    result = json.loads(finished.result)
    assert result["status"] == "success"
    assert result["data"].splitlines()[:5] == [
        "[attached: attachment 1]",
        "[attached: report.pdf]",
        "[left out: attachment 3 is a damaged or incomplete picture: save it again.]",
        "[left out: content that is not valid base64]",
        "[audio/wav content left out: it can't be shown]",
    ]
    assert "past 100 pictures" in result["data"].splitlines()[-1]
    picture, document, *others = finished.attachments
    assert (picture.parts[0].data, picture.parts[0].media_type) == (png, "image/png")
    assert (document.parts[0], len(others)) == ("Page 1 of 1\nHi", 98)


async def test_a_server_gets_its_own_variables_and_no_key(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "hunter2")
    async with calling(s=plain(env={"PORT": 80, "DEBUG": True})) as call:
        env = (await call("s__t"))["data"]["env"]
    assert (env["PORT"], env["DEBUG"]) == ("80", "true")
    assert "hunter2" not in str(env)


@pytest.mark.parametrize(("backend", "ending"), [("trio", "pass"), ("asyncio", "os._exit(0)")])
def test_a_server_is_silent_and_leaves_nothing_behind(backend, ending):
    seconds = unique_seconds()
    script = f"""
import anyio, json, os, sys
from outlay.mcp import connect

async def main():
    async with connect(json.loads(sys.argv[1])) as [tool]:
        await tool(do="spawn", seconds="{seconds}")
        {ending}

anyio.run(main, backend="{backend}")
"""
    servers = json.dumps({"s": plain()}, default=str)
    done = subprocess.run([sys.executable, "-c", script, servers], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    wait_until(lambda: not sleepers(seconds))


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"command": "no-such-server"}, "no-such-server: No such file"),
        (
            {"command": sys.executable, "args": ["-c", "import nothing"]},
            "No module named 'nothing'",
        ),
        ({"command": "true"}, "closed"),
        ({"command": "true", "cwd": "/no/such/folder"}, "/no/such/folder"),
    ],
)
async def test_a_server_that_fails_to_start_gets_one_line(entry, cause):
    before = psutil.Process().children()
    with pytest.raises(UsageError, match=rf"^The MCP server `bad` did not start .*{cause}.*\Z"):
        async with calling(good=plain(), bad=entry):
            pass
    assert set(psutil.Process().children()) <= set(before)


async def test_a_server_that_hangs_at_the_start_is_killed():
    seconds = unique_seconds()
    with pytest.raises(UsageError, match="no answer in time"):
        async with connect({"s": {"command": "sleep", "args": [seconds]}}, start_timeout=0.5):
            pass
    assert not sleepers(seconds)


@pytest.mark.parametrize("error", [KeyError("mine"), SystemExit(3)])
async def test_an_error_in_the_block_passes_through_as_it_is(error):
    with pytest.raises(type(error)) as raised:
        async with calling(s=plain()):
            raise error
    assert raised.value is error


async def test_cancelling_the_block_stops_the_server():
    seconds, spawned = unique_seconds(), asyncio.Event()

    async def use():
        async with calling(s=plain()) as call:
            await call("s__t", do="spawn", seconds=seconds)
            spawned.set()
            await anyio.sleep_forever()

    task = asyncio.create_task(use())
    await spawned.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not sleepers(seconds)


@pytest.mark.parametrize(("hints", "kind"), [(READS, "unavailable"), ({}, "outcome_unknown")])
async def test_a_server_that_dies_gives_typed_errors_and_spares_the_others(hints, kind):
    async with calling(s=plain({"name": "t", **hints}), other=plain()) as call:
        during, after = await call("s__t", do="die"), await call("s__t")
        assert (during["error_type"], during["retryable"]) == (kind, False)
        assert (after["error_type"], after["retryable"]) == ("unavailable", False)
        assert (await call("other__t"))["status"] == "success"


@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_cancelling_one_caller_harms_no_other(transport, tmp_path, request):
    stdio = {"command": sys.executable, "args": [SDK_SERVER]}
    entry = stdio if transport == "stdio" else request.getfixturevalue("web")[0]
    leave = tmp_path / "leave"
    async with connect({"s": entry}) as tools:

        async def start(name):
            waiting = Caller(tools)("s__wait_for", arrived=str(tmp_path / name), leave=str(leave))
            task = asyncio.create_task(waiting)
            await anyio.to_thread.run_sync(wait_until, (tmp_path / name).exists)
            return task

        first, second = await start("first"), await start("second")
        first.cancel()
        await asyncio.wait([first])
        leave.touch()
        assert (await second)["data"] == "left"
        assert first.cancelled()
        pid = (await Caller(tools)("s__pid"))["data"]
    assert psutil.pid_exists(pid) == (transport == "http")


async def test_http_failures_are_typed(web, tmp_path):
    entry, process = web
    with pytest.raises(UsageError, match="HTTP 401"):
        async with calling(s={"url": entry["url"]}):
            pass
    async with calling(s=entry) as call:
        assert (await call("s__squares", count=3))["data"] == [0, 1, 4]
        for status, kind in {401: "auth", 503: "outcome_unknown", 429: "rate_limit"}.items():
            (tmp_path / "refuse").write_text(str(status))
            result = await call("s__pid")
            assert result["error_type"] == kind
        assert result["retry_after_ms"] == 3000
        process.kill()
        process.wait()
        result = await call("s__squares", count=3)
        assert (result["error_type"], result["retryable"]) == ("unavailable", True)
    with pytest.raises(UsageError, match=r"(?i)did not start .*connect"):
        async with calling(s=entry):
            pass


async def test_the_real_git_server(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{Path(sys.executable).parent}")
    server = {"command": require("mcp-server-git"), "args": ["--repository", "${REPO}"]}
    subprocess.run([require("git"), "init", "-q", tmp_path], check=True)
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"git": server}}))
    monkeypatch.setenv("REPO", repo := str(tmp_path))
    async with connect(tmp_path / "mcp.json") as tools:
        call, effects = Caller(tools), {tool.name: tool.spec.effect for tool in tools}
        assert (effects["git__git_status"], effects["git__git_reset"]) == ("read", "irreversible")
        assert (await call("git__git_status"))["errors"] == {"repo_path": "required"}
        await call("git__git_add", repo_path=repo, files=["mcp.json"])
        assert "new file:   mcp.json" in (await call("git__git_status", repo_path=repo))["data"]
        assert (await call("git__git_show", repo_path=repo, revision="none"))["status"] == "error"


async def test_two_workers_share_a_server_and_one_is_cancelled_in_mid_call(tmp_path):
    def waits(name):
        files = {"arrived": str(tmp_path / name), "leave": str(tmp_path / "leave")}
        return [call("s__pid"), call("s__wait_for", **files), f"{name} finished"]

    model = ScriptedModel(by_part(a=waits("a"), b=waits("b")), plan=[part("a"), part("b")])
    servers = {"s": {"command": sys.executable, "args": [str(SDK_SERVER)]}}
    async with supervising(model, mcp=servers, plan=True, autonomy="full") as supervisor:
        run = await supervisor.start("Do it.")
        await until(lambda: (tmp_path / "a").exists() and (tmp_path / "b").exists())
        run.cancel("a")
        await until(lambda: run.state.workers["a"].outcome)
        (tmp_path / "leave").touch()
        result = await run.result()
    assert [subtask.status for subtask in result.subtasks] == ["cancelled", "completed"]
    assert not psutil.pid_exists(int(requests_of(model, "b")[1].results[0]["data"]))


def test_the_command_offers_a_files_servers_and_finds_them_again_to_resume(outlay):
    model = outlay.serve(ScriptedModel([call("s__squares", count=3), call("s__pid"), "done"]))
    servers = {"mcpServers": {"s": {"command": sys.executable, "args": [str(SDK_SERVER)]}}}
    (outlay.workspace / "mcp.json").write_text(json.dumps(servers))
    first = outlay("run", "Do it.", "--no-plan", "--no-verify", "--mcp", "mcp.json", "--json").json
    assert first["status"] == "waiting", "a tool with no hints is asked about"
    outlay("approve", f"{first['run_id']}-1")
    assert outlay("resume", first["run_id"]).out == "done\n"
    assert [result["status"] for result in model.requests[-1].results] == ["success"] * 2


STRING = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "properties", "required"),
    [
        ({}, {}, None),
        (
            {"properties": {"a": True, "b": STRING | {"required": True}}},
            {"a": {}, "b": STRING},
            None,
        ),
        ({"type": ["object", "null"], "properties": None, "required": None}, {}, None),
        (
            {"properties": {"a": {"type": "any"}, "b": {"items": [STRING]}}},
            {"a": {}, "b": {}},
            None,
        ),
        (
            {"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"a": STRING}, "required": ["a"]}}},
            {"a": STRING},
            ["a"],
        ),
        (
            {
                "oneOf": [
                    {"properties": {"by": {"const": k}, k: STRING}, "required": ["by", k]}
                    for k in "ab"
                ]
            },
            {"by": {"anyOf": [{"const": "a"}, {"const": "b"}]}, "a": STRING, "b": STRING},
            ["by"],
        ),
    ],
)
def test_a_schema_is_made_into_one_that_the_api_takes(schema, properties, required):
    shown = parameters_for(schema).schema
    assert (shown["type"], shown["properties"], shown.get("required")) == (
        "object",
        properties,
        required,
    )
    assert not shown.keys() & {"oneOf", "$ref"}


def test_odd_parameter_names_are_mapped_there_and_back():
    names = ["$filter", "filter", "ids[]", "größe", "名前", "x" * 70, ""]
    parameters = parameters_for({"properties": dict.fromkeys(names, STRING), "required": names})
    shown = parameters.schema["required"]
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in shown)
    assert parameters.parse(dict(zip(shown, names, strict=True))) == {name: name for name in names}
    with pytest.raises(InvalidArguments, match="filter_2: required"):
        parameters.parse({})


async def test_a_hopeless_tool_is_left_out_with_a_warning(caplog):
    odd = [
        {"name": "list", "inputSchema": {"type": "array"}},
        {"name": 5},
        {"name": "bare", "inputSchema": None, "outputSchema": 1},
    ]
    async with connect({"s": plain(*odd, {"name": "good"})}) as tools:
        assert [tool.name for tool in tools] == ["s__bare", "s__good"]
    assert "`list` of the MCP server `s` is left out: it takes array" in caplog.text


async def test_a_server_starts_in_the_workspace(tmp_path):
    server = plain()
    note = [
        "-c",
        'pwd > "$0"; exec "$@"',
        "${workspaceFolder}/where",
        server["command"],
        *server["args"],
    ]
    async with connect({"s": {"command": "sh", "args": note}}, dir=tmp_path):
        assert (tmp_path / "where").read_text() == f"{tmp_path}\n"


def test_other_clients_words_are_read(tmp_path):
    servers = {"a": {"httpUrl": "http://a/mcp"}, "b": {"command": "${workspaceFolder}/b"}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    assert read_config(tmp_path / "mcp.json", "/w") == {
        "a": {"url": "http://a/mcp"},
        "b": {"command": "/w/b"},
    }
