import json
import os
import subprocess
import sys
from codecs import BOM_UTF8
from pathlib import Path

import pytest

from outlay_protocol.messages import FileChange
from outlay_workers.builtins import (
    BUILTIN_TOOLS,
    FILE_TOOLS,
    walking,
)
from outlay_workers.builtins.storage import LARGEST_FILE
from outlay_workers.loading import load_source, source_of
from outlay_workers.replies import LARGEST_DATA, to_json
from support.programs import require
from support.project import Project
from support.tool_calls import Caller

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nhunter2\n"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "workspace").mkdir()
    return tmp_path / "workspace"


@pytest.fixture
def call(root):
    return Caller(FILE_TOOLS, root)


def put(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


async def read_pages(call, tool, step, **arguments):
    """Follow the hints to the end, as a model would."""
    pages = [await call(tool, **arguments)]
    while not pages[-1]["is_complete"]:
        place = int(pages[-1]["next_action_hint"].rpartition(f"{step}=")[2].rstrip("."))
        pages.append(await call(tool, **arguments, **{step: place}))
    assert all(len(to_json(page["data"])) < LARGEST_DATA for page in pages)
    return pages


def test_the_tools_are_cheap_to_offer_and_a_worker_can_load_them():
    offered = [(t.name, t.spec.description, t.spec.input_schema) for t in BUILTIN_TOOLS]
    assert len(json.dumps(offered)) < 2000
    assert [t.spec.effect for t in BUILTIN_TOOLS] == ["read"] * 3 + ["write"] * 2 + ["irreversible"]
    assert [load_source(source_of(tool)) for tool in BUILTIN_TOOLS] == BUILTIN_TOOLS


def test_loading_the_tools_leaves_their_libraries_for_later():
    script = "import sys, outlay_workers.builtins; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pathspec", "pygit2", "psutil", "difflib", "platformdirs"} & set(loaded)


@pytest.mark.parametrize("bom", [b"", BOM_UTF8])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
async def test_text_reads_the_same_however_it_was_saved(call, root, bom, end):
    put(root, {"ü.txt": bom + f"привет{end}你好\u2028\f{end}end".encode()})
    assert (await call("read_file", path="ü.txt"))["data"] == "привет\n你好\u2028\f\nend"
    assert (await call("search_files", pattern="^привет$"))["data"] == ["ü.txt:1: привет"]


async def test_pages_add_up_to_the_file(call, root):
    text = "".join(f'{n} "\t\x01 строка\n' for n in range(3000))
    put(root, {"a": text})
    pages = await read_pages(call, "read_file", "start_line", path="a")
    assert len(pages) > 3
    assert "".join(page["data"] for page in pages) == text
    assert (
        "3,000 lines"
        in (await call("read_file", path="a", start_line=3001))["errors"]["start_line"]
    )


async def test_a_line_longer_than_a_page_can_be_read_to_its_end(call, root):
    put(root, {"a": "x" * 20_000 + "\nnext\n"})
    first = await call("read_file", path="a")
    rest = await call("read_file", path="a", continue_from=len(first["data"]))
    assert not first["is_complete"]
    assert first["data"] + rest["data"] == "x" * 20_000 + "\n"
    assert "start_line=2" in rest["next_action_hint"]


async def test_a_huge_file_can_be_read_but_not_changed(call, root):
    put(root, {"log": b"x" * (2 * LARGEST_FILE) + b"\nlast\n"})
    assert (await call("read_file", path="log", start_line=2))["data"] == "last\n"
    assert (await call("search_files", pattern="last"))["data"] == ["log:2: last"]
    assert "4 MB" in (await call("edit_file", path="log", old="last", new="x"))["error_message"]
    too_much = await call("write_file", path="new", content="x" * (LARGEST_FILE + 1))
    assert "4 MB" in too_much["error_message"]


async def test_empty_is_not_failure_but_missing_is(call, root):
    put(root, {"empty": ""})
    for result in (
        await call("read_file", path="empty"),
        await call("search_files", pattern="x"),
        await call("list_files", glob="*.py"),
    ):
        assert (result["status"], len(result["data"])) == ("success", 0)
    for tool in ("read_file", "list_files"):
        assert (await call(tool, path="no/such"))["error_type"] == "not_found"


async def test_what_is_not_a_text_file_is_named_and_never_hangs(call, root):
    put(root, {"image": b"\x89PNG\0x", "folder/a": "x"})
    os.mkfifo(root / "pipe")
    os.mkfifo(root / "pipe.pem")
    os.mkfifo(root / ".gitignore")
    (root / "loop").symlink_to("loop")
    kinds = {
        "image": "binary",
        "pipe": "regular",
        "loop": "regular",
        "folder": "folder",
        ".": "folder",
    }
    for path, kind in kinds.items():
        assert kind in (await call("read_file", path=path))["error_message"]
        assert kind in (await call("write_file", path=path, content=""))["error_message"]
    assert (await call("search_files", pattern="x"))["data"] == ["folder/a:1: x"]
    assert "binary" in (await call("search_files", pattern="x", path="image"))["error_message"]


async def assert_refused(call, path):
    for result in (
        await call("read_file", path=path),
        await call("search_files", pattern=".", path=path),
        await call("write_file", path=path, content="changed"),
        await call("edit_file", path=path, old="hunter2", new="changed"),
    ):
        assert result["error_type"] == "forbidden"
    assert (await call("search_files", pattern="hunter2"))["data"] == []


@pytest.mark.parametrize(
    "path", ["../workspace2/a", "link", "door/a", "door/new", "dangling", "~/a"]
)
async def test_nothing_outside_the_workspace_is_reached(call, root, path):
    outside = root.parent / "workspace2"
    put(outside, {"a": "hunter2"})
    (root / "link").symlink_to(outside / "a")
    (root / "door").symlink_to(outside)
    (root / "dangling").symlink_to(outside / "new")
    await assert_refused(call, path)
    await assert_refused(call, str(outside / "a"))
    assert (await call("list_files"))["data"] == []
    assert [(file.name, file.read_text()) for file in outside.iterdir()] == [("a", "hunter2")]


@pytest.mark.parametrize(
    "name",
    [
        ".env",
        "a/.env.local",
        "prod.env",
        ".ENV",
        "id_rsa",
        "tls.key",
        ".aws/x",
        ".netrc",
        ".git/config",
    ],
)
async def test_secrets_are_refused_also_through_a_link(call, root, name):
    put(root, {name: "hunter2"})
    (root / "notes").symlink_to(name)
    await assert_refused(call, name)
    await assert_refused(call, "notes")


async def test_secrets_are_known_under_other_names(call, root):
    put(
        root,
        {"settings": "hunter2", ".env.local": "hunter2", "deploy": KEY, "a.pem": "cert\n" + KEY},
    )
    (root / ".env").symlink_to("settings")
    (root / "copy").hardlink_to(root / ".env.local")
    for path in (".env", "settings", "copy", "deploy", "a.pem"):
        await assert_refused(call, path)


@pytest.mark.parametrize(
    "name", [".env.example", "id_rsa.pub", "ca.pem", "env.py", ".env/pyvenv.cfg"]
)
async def test_lookalikes_of_secrets_are_read(call, root, name):
    put(root, {name: "public"})
    assert (await call("read_file", path=name))["data"] == "public"
    assert (await call("list_files"))["data"] == [name]


async def test_npm_settings_are_secret_only_with_a_token(call, root):
    put(root, {".npmrc": "save-exact=true", "a/.npmrc": "//host/:_authToken=hunter2"})
    await assert_refused(call, "a/.npmrc")
    assert (await call("read_file", path=".npmrc"))["data"] == "save-exact=true"


async def test_outlays_state_is_refused(call, root, monkeypatch):
    put(root, {"state/journal": "hunter2"})
    monkeypatch.setenv("OUTLAY_HOME", str(root / "state"))
    await assert_refused(call, "state/journal")


async def test_the_default_state_folder_is_refused(call, root, monkeypatch):
    import platformdirs

    monkeypatch.delenv("OUTLAY_HOME")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setenv("HOME", str(root))
    journal = platformdirs.user_data_path("outlay") / "journal"
    put(root, {journal: "hunter2"})
    await assert_refused(call, str(journal))


@pytest.mark.parametrize("path", [".git/hooks/pre-commit", "sub/.git", ".GIT/x", "hooks/x"])
async def test_git_is_not_written(call, root, path):
    put(root, {".git/hooks/sample": ""})
    (root / "hooks").symlink_to(".git/hooks")
    assert (await call("write_file", path=path, content="x"))["error_type"] == "forbidden"


@pytest.mark.parametrize("start", [".", "src"])
async def test_the_listing_is_gits(root, start):
    git = require("git")
    subprocess.run([git, "init", "-q", root], check=True)
    names = "a.py a.log keep.log build/x build/keep.log top src/top src/b.log src/gen/x local"
    put(
        root,
        dict.fromkeys([*names.split(), "src/c.tmp", "d.tmp", "src/only/a.py", "src/only/b"], ""),
    )
    put(
        root,
        {
            ".gitignore": BOM_UTF8
            + b"*.log\r\n!keep.log\r\n# note\r\nbuild/\r\n/top\r\n!\r\nx\\\n",
            "src/.gitignore": "!b.log\ngen\n*.tmp\n",
            "src/only/.gitignore": "*\n!*/\n!*.py\n",
            ".git/info/exclude": "local\n",
        },
    )
    command = [git, "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard"]
    expected = subprocess.check_output(command, cwd=root / start, text=True).split()
    assert sorted((await Caller(FILE_TOOLS, root / start)("list_files"))["data"]) == expected


async def test_an_ignored_folder_is_listed_when_named(call, root):
    put(root, {".gitignore": "build/\n", "build/a": "x"})
    assert (await call("list_files", path="build"))["data"] == ["build/a"]


@pytest.mark.parametrize(
    ("path", "glob", "expected"),
    [
        (".", "*.py", ["z.py", "src/b.py", "src/deep/c.py"]),
        (".", "**/*.{md,c}", ["a.md", "src/e.c"]),
        (".", "./src/*.py", ["src/b.py"]),
        ("src", "deep/*", ["src/deep/c.py"]),
    ],
)
async def test_globs(call, root, path, glob, expected):
    put(root, dict.fromkeys(["z.py", "a.md", "src/b.py", "src/e.c", "src/deep/c.py"], "x"))
    assert (await call("list_files", path=path, glob=glob))["data"] == expected


async def test_matches_are_counted_and_paged(call, root):
    put(root, {"a": ("." * 500 + "needle" + "." * 500 + "\n") * 100})
    pages = await read_pages(call, "search_files", "offset", pattern="(?i)NEEDLE")
    found = [match for page in pages for match in page["data"]]
    assert [match.split(":")[1] for match in found] == [str(n) for n in range(1, 101)]
    assert all("needle" in match and len(match) < 220 for match in found)
    assert len(pages) > 1
    assert {page["total_matches"] for page in pages} == {100}


async def test_a_walk_that_runs_out_of_time_says_so(call, root, monkeypatch):
    put(root, {"a": "x"})
    monkeypatch.setattr(walking, "WALK_SECONDS", -1)
    assert not (await call("search_files", pattern="x"))["is_complete"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
async def test_a_name_that_is_not_utf8_spoils_no_listing(call, root):
    put(root, {os.fsdecode(b"caf\xe9"): "x"})
    assert (await call("list_files"))["data"] == ["caf\ufffd"]


async def test_bad_arguments_are_named(call):
    assert list((await call("search_files", pattern="("))["errors"]) == ["pattern"]
    assert list((await call("read_file", path="a\0"))["errors"]) == ["path"]
    assert list((await call("write_file", path="a/", content=""))["errors"]) == ["path"]


def test_the_subject_is_the_resolved_path(call, root):
    put(root, {"src/a": "x"})
    (root / "link").symlink_to("src")
    for path in ("src/a", "./x/../src//a", "link/a", str(root / "src/a")):
        assert call.prepare("read_file", path=path).subject == "src/a"
    assert call.prepare("search_files", pattern="x", path="link").subject == "src"
    assert call.prepare("list_files").subject == "."


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc", "a\nb", "a\nx\nb", b"a\r\nx\r\nb\r\nc"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\r\nb\r\n", "a\r\n", "x\r\n", b"x\r\nb\r\n"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\nd", "a\nB\nc\nd", b"a\r\nB\nc\r\nd\n"),
        (b"a\r\nb\nc\r\nd\n", "a\nb\nc\n", "b\nc\n", b"b\nc\r\nd\n"),
        (BOM_UTF8 + "да\n".encode(), "да", "нет", BOM_UTF8 + "нет\n".encode()),
        (b"cafe\rx = 1", "1", r"\1.*", b"cafe\rx = \\1.*"),
    ],
)
async def test_an_edit_makes_the_previewed_change_and_keeps_the_rest(
    call, root, before, old, new, after
):
    put(root, {"a": before})
    (root / "a").chmod(0o750)
    await call("read_file", path="a")
    intent = call.prepare("edit_file", path="a", old=old, new=new)
    assert intent.change == FileChange("a", before, after)
    assert (root / "a").read_bytes() == before
    assert (await call.run(intent))["status"] == "success"
    assert (root / "a").read_bytes() == after
    assert (root / "a").stat().st_mode & 0o777 == 0o750
    assert [file.name for file in root.iterdir()] == ["a"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (BOM_UTF8 + b"a\r\nb\r\n", BOM_UTF8 + b"a\r\nb\r\nc\r\n"),
        (b"a\r\nb\n", b"a\r\nb\nc\n"),
        (b"", b"a\nb\nc\n"),
    ],
)
async def test_overwriting_keeps_the_bom_and_line_ends(call, root, before, after):
    put(root, {"a": before})
    await call("read_file", path="a")
    await call("write_file", path="a", content="a\nb\nc\n")
    assert (root / "a").read_bytes() == after


async def test_bytes_that_could_not_be_shown_are_not_written_back_wrong(call, root):
    put(root, {"a": b"caf\xe9"})
    shown = (await call("read_file", path="a"))["data"]
    assert "UTF-8" in (await call("write_file", path="a", content=shown + "!"))["error_message"]


async def test_an_edit_must_be_unambiguous(call, root):
    await call("write_file", path="new/deep/a", content="aaa b b")
    for old, problem in {"b": "more than once", "aa": "more than once", "c": "not in"}.items():
        assert (
            problem
            in (await call("edit_file", path="new/deep/a", old=old, new="x"))["errors"]["old"]
        )
    await call("edit_file", path="new/deep/a", old="b", new="c", replace_all=True)
    assert (root / "new/deep/a").read_text() == "aaa c c"


async def test_an_edit_through_a_link_changes_the_file_and_keeps_the_link(call, root):
    put(root, {"a": "1"})
    (root / "link").symlink_to("a")
    await call("read_file", path="a")
    await call("edit_file", path="link", old="1", new="2")
    assert ((root / "a").read_text(), (root / "link").is_symlink()) == ("2", True)


async def test_a_read_only_file_stays_as_it_is(call, root):
    put(root, {"a": "1"})
    (root / "a").chmod(0o444)
    await call("read_file", path="a")
    assert "read-only" in (await call("write_file", path="a", content="2"))["error_message"]


async def test_a_change_needs_the_current_version_to_have_been_read(call, root):
    put(root, {"a": "1"})
    assert (await call("write_file", path="a", content="2"))["error_type"] == "stale"
    await call("read_file", path="a")
    put(root, {"a": "1 and more"})
    assert (await call("write_file", path="a", content="2"))["error_type"] == "stale"
    await call("read_file", path="a")
    await call("edit_file", path="a", old="1", new="2")
    assert (root / "a").read_text() == "2 and more"


async def test_a_change_that_is_no_longer_the_previewed_one_is_refused(call, root):
    await call("write_file", path="a", content="1 2")
    first = call.prepare("edit_file", path="a", old="1", new="x")
    second = call.prepare("edit_file", path="a", old="2", new="y")
    await call.run(first)
    assert (await call.run(second))["error_type"] == "stale"
    creation = call.prepare("write_file", path="b", content="new")
    (root / "b").symlink_to("c")
    assert (await call.run(creation))["error_type"] == "stale"
    assert ((root / "a").read_text(), (root / "c").exists()) == ("x 2", False)


RACER = """
import anyio, pathlib, sys
from outlay_workers.builtins import FILE_TOOLS
from support.tool_calls import Caller

async def main():
    call = Caller(FILE_TOOLS, pathlib.Path(sys.argv[1]))
    for path in sys.stdin:
        await call("read_file", path=path.strip())
        intent = call.prepare("write_file", path=path.strip(), content=sys.argv[2] * 500_000)
        print("ready", flush=True)
        next(sys.stdin)
        print((await call.run(intent)).get("error_type", "won"), flush=True)

anyio.run(main)
"""


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.slow
def test_of_two_processes_that_race_for_a_file_exactly_one_wins(root, exists):
    def start(letter):
        command = [sys.executable, "-c", RACER, root, letter]
        here = Path(__file__).parents[1]
        return subprocess.Popen(command, stdin=-1, stdout=-1, text=True, cwd=here)

    def tell(racers, line):
        for racer in racers:
            print(line, file=racer.stdin, flush=True)
        return [racer.stdout.readline().strip() for racer in racers]

    with start("a") as a, start("b") as b:
        for name in map(str, range(20)):
            put(root, {name: "old"} if exists else {})
            assert tell((a, b), name) == ["ready", "ready"]
            outcomes = tell((a, b), "go")
            assert sorted(outcomes) == ["stale", "won"]
            assert (root / name).read_text() == "ab"[outcomes.index("won")] * 500_000
    assert len(list(root.iterdir())) == 20


async def test_an_empty_search_suggests_reading(root, call):
    put(root, {"notes/terms.txt": "Payment is due in a month.\n"})
    in_file = await call("search_files", pattern="deadline", path="notes/terms.txt")
    in_folder = await call("search_files", pattern="deadline", path="notes")
    assert "Read notes/terms.txt with read_file" in in_file["next_action_hint"]
    assert "list_files and then read them with read_file" in in_folder["next_action_hint"]
    for result in (in_file, in_folder):
        assert (result["status"], result["data"]) == ("success", [])
        assert "fewer or other words" in result["next_action_hint"]
        assert "Don't retry" not in result["next_action_hint"]
    assert "Don't retry" in (await call("list_files", glob="*.py"))["next_action_hint"]


async def test_an_edit_still_applies_if_the_file_changed_elsewhere(call, root):
    put(root, {"a": "x = 1\ny = 1\n"})
    await call("read_file", path="a")
    put(root, {"a": "x = 2\ny = 1\nz = 1\n"})
    await call("edit_file", path="a", old="y = 1", new="y = 3")
    assert (root / "a").read_text() == "x = 2\ny = 3\nz = 1\n"
    everywhere = await call("edit_file", path="a", old=" = ", new="=", replace_all=True)
    overwrite = await call("write_file", path="a", content="x = 1\ny = 3\n")
    assert (everywhere["error_type"], overwrite["error_type"]) == ("stale", "stale")


@pytest.mark.parametrize(
    ("there", "old", "said"),
    [
        ("if a:\n\treturn 1", "if a:\n    return 1", "a tab where you have a space (×4)"),
        ("price =\u00a05", "price = 5", "U+00A0 NO-BREAK SPACE where you have a space"),
        ("say(na\u200bme)", "say(name)", "U+200B ZERO WIDTH SPACE where you have nothing"),
        ("one, \ntwo", "one,\ntwo", "a space where you have nothing"),
        ("it\u2019s late", "it's late", "U+2019 RIGHT SINGLE QUOTATION MARK"),
        ("total = price * count", "total = price * amount", ""),
    ],
)
async def test_a_miss_shows_the_nearest_text_and_what_cannot_be_seen(call, root, there, old, said):
    put(root, {"a": f"import os\r\n\r\n{there}\nprint()\n"})
    await call("read_file", path="a")
    problem = (await call("edit_file", path="a", old=old, new="x"))["errors"]["old"]
    assert said in problem
    assert problem.endswith(f"at line 3:\n{there}")


@pytest.mark.parametrize("encoding", ["cp1252", "cp932"])
async def test_a_file_that_is_not_utf8_is_named_and_not_edited(call, root, encoding):
    put(root, {"a": (before := "表示 Größe a\\b".encode(encoding, "ignore"))})
    assert "not UTF-8" in (await call("read_file", path="a"))["next_action_hint"]
    assert "not UTF-8" in (await call("edit_file", path="a", old="a", new="c"))["error_message"]
    assert (root / "a").read_bytes() == before


@pytest.mark.parametrize("pattern", ["^b$", r"\Ab\Z", r"b(?!\s)", r"(?<!\s)b", "b[^x]*+$"])
async def test_a_search_judges_each_line_alone(call, root, pattern):
    put(root, {"a": "a\r\nb\r\ncx\r\n"})
    assert (await call("search_files", pattern=pattern))["data"] == ["a:2: b"]


async def test_what_git_tracks_is_found_and_is_no_secret(call, root):
    project = Project(root)
    project.write(
        dict.fromkeys(["build/deep/kept.py", "a.log", ".env.test", "b.env"], "needle"), True
    )
    project.write(dict.fromkeys(["build/other.py", "b.log", ".env", "b.env"], "needle 2"))
    project.write({".gitignore": "build/\n*.log\n!build/other.py\n"})
    found = (await call("search_files", pattern="needle"))["data"]
    assert found == [f"{name}:1: needle" for name in (".env.test", "a.log", "build/deep/kept.py")]
    await call("read_file", path=".env.test")
    for old, new in ("ne", "n"), ("ed", "d"):
        assert (await call("edit_file", path=".env.test", old=old, new=new))["status"] == "success"


def test_git_is_read_on_a_machine_that_trusts_no_certificates():
    script = (
        "import os, outlay_workers.files.git as g; g.libgit(); print(os.getenv('SSL_CERT_DIR'))"
    )
    nothing = os.environ | {"SSL_CERT_FILE": "/none", "SSL_CERT_DIR": "/none"}
    assert subprocess.check_output([sys.executable, "-c", script], env=nothing) == b"/none\n"
