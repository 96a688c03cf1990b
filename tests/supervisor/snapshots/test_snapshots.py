"""What `diff` and `undo` cover, through real commands in the real sandbox."""

import os
import random
import shutil
import signal
from pathlib import Path

import pytest

from outlay import BUILTIN_TOOLS, Budget, Journal, OutlayError, ToolContext, UsageError, tool
from outlay.errors import InTheWay
from outlay.snapshots import care, scanner, undo
from outlay.testing import Reply, ScriptedModel, call
from support.command import KEY, wait_until
from support.project import Project, sh, stored
from support.rig import by_part, of_type, part, supervising, until
from support.sweeps import sweep

FILES = {
    "a.py": "x=1\n",
    "pkg/b.py": "b\r\n",
    "pkg/deep/c": "c",
    "logo.png": b"\x89PNG\0\1",
    "run.sh": "true\n",
    "moves.txt": "far\n",
    "was file": "",
    "crlf.txt": "one\r\n",
    ".gitattributes": "*.txt text\n",
}
EVERY_KIND = r"""sed -i s/=/\ =\ / a.py; rm -r pkg/deep; printf '\0\2' >> logo.png; chmod +x run.sh
mv moves.txt é.txt; ln -s a.py link; rm 'was file'
mkdir -p 'was file/in' empty; touch 'was file/in/f'
rm pkg/b.py; ln -s ../a.py pkg/b.py; echo odd > $'caf\xe9'; echo two >> crlf.txt; chmod 700 pkg"""


@tool
def scribble(context: ToolContext, name: str, text: str) -> str:
    """Write a file."""
    (context.workspace / name).write_text(text)
    return "Written."


def as_git_sees(tree):
    return {
        name: (mode & 0o170100, content)
        for name, (mode, content) in tree.items()
        if content is not None
    }


@pytest.mark.parametrize("in_git", [True, False])
async def test_every_kind_of_change_is_shown_and_undone(project, in_git):
    project.write(FILES, commit=in_git)
    (project.root / "pkg/deep/c").chmod(0o600)
    before = project.tree()
    tools, check = [*BUILTIN_TOOLS, scribble], "date +%N > checked"
    result = await project.run(
        sh(EVERY_KIND), call("scribble", name="own", text="x"), tools=tools, checks=[check]
    )
    after, patch = project.tree(), await project.diff()
    assert {*result.changed_files} == {
        *FILES,
        "é.txt",
        "link",
        "was file/in/f",
        "caf\\xe9",
        "own",
        "checked",
    } - {".gitattributes"}
    assert b"rename from moves.txt" in patch
    await project.undo()
    assert (project.tree(), await project.undo()) == (before, [])
    if not in_git:  # In a repository, git would mend the line ends as it went.
        project.git("apply", "--unsafe-paths", input=patch)
        assert as_git_sees(project.tree()).keys() == as_git_sees(after).keys()
        assert as_git_sees(project.tree())["logo.png"] == as_git_sees(after)["logo.png"]
        assert project.text("a.py") == "x = 1\n"


async def test_undo_needs_nothing_of_git_and_takes_a_new_repository_away(project):
    project.write({"a": "1"}, commit=True)
    await project.run(sh("echo 2 > a; git init -q inner; touch inner/f"))
    shutil.rmtree(project.root / ".git")
    assert await project.undo() == ["a", "inner/.git", "inner/f"]
    assert ([*project.tree()], project.text("a")) == (["a"], "1")


async def test_a_new_repository_that_a_person_has_used_is_in_the_way(project):
    await project.run(sh("git init -q; echo 1 > a"))
    project.write({}, commit=True)
    with pytest.raises(InTheWay) as refusal:
        await project.undo()
    assert [*refusal.value.obstacles] == [".git"]
    assert await project.undo(keep=[".git"]) == ["a"]
    assert b"start" in project.git("log")


async def test_a_mistyped_path_to_keep_undoes_nothing(project):
    await project.run(sh("echo 1 > notes"))
    with pytest.raises(UsageError, match="changed no note to keep"):
        await project.undo(keep=["note"])
    assert project.text("notes") == "1\n"


async def test_permissions_on_folders_do_not_defeat_undo(project):
    project.write({"a": "1", "locked/b": "1"})
    (project.root / "locked").chmod(0o555)
    before, mode = project.tree(), project.root.stat().st_mode
    await project.run(sh("echo 2 > a; echo 2 > locked/b; chmod a-w a ."), sh("chmod 600 ."))
    assert await project.undo() == ["a", "locked/b"]
    assert (project.tree(), project.root.stat().st_mode) == (before, mode)


async def test_a_file_that_a_tool_put_in_a_cache_is_followed(project):
    project.write({".gitignore": "dist", "package.json": "{}", "dist/old": "1"})
    before = project.tree()
    await project.run(call("write_file", path="dist/x", content="1"), sh("echo 2 > dist/x"))
    assert b"+2" in await project.diff()
    await project.undo()
    assert project.tree() == before


async def test_an_environment_that_the_run_made_is_named_and_undone_whole(project):
    make = "mkdir -p env/lib old node_modules/m; touch {env,old}/pyvenv.cfg env/lib/x"
    result = await project.run(sh(make), sh("touch env/lib/y; rm -r old"))
    assert (result.changed_files, await project.diff()) == (["env", "node_modules"], b"")
    await project.undo()
    assert project.tree() == {}


async def test_a_patch_applies_in_one_part_of_a_repository(project):
    project.write({"part/a": "1\n", "part/b": "2\n"}, commit=True)
    part = Project(project.root / "part")
    await part.run(sh("echo 3 > a; mv b .env"))
    after = part.tree()
    await part.undo()
    part.git("apply", input=await part.diff())
    assert part.tree() == after


async def test_no_secret_is_stored_whoever_made_it(project, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    key = "-----BEGIN PRIVATE KEY-----\nhunter2"
    project.write(
        {".env": "hunter2", "deploy": key, "real": "hunter2", "run.sh": KEY, "plain": "p"}
    )
    (project.root / "prod.env").symlink_to("real")
    (project.root / "twin").hardlink_to(project.root / ".env")
    moves = sh("mv .env moved; echo hunter''2 > new.env", unsandboxed=True)
    await project.run(moves, sh("cat moved deploy real run.sh twin"), autonomy="full")
    assert "hunter2" not in project.outputs[1] and KEY not in project.sent
    assert {*stored()} == {b"p", b"real"}
    assert await project.diff() == b"# new.env is left out: it is secret, or too large to store.\n"
    assert (await project.undo(), project.text("moved")) == (["new.env"], "hunter2")


async def test_what_a_person_does_meanwhile_is_theirs(project):
    def script(request):
        if request.turn == 1:
            project.write({"notes": "mine", "made/theirs": "mine", "both": "run\nmine\n"})
            (project.root / "a").chmod(0o600)
        return [
            sh("echo 1 > a; echo run > both; mkdir made; touch made/x"),
            sh("echo 2 >> a; echo 2 >> both"),
            "Done.",
        ][request.turn]

    project.write({"a": "0", "notes": ""})
    result = await project.run(model=ScriptedModel(script))
    assert (result.changed_files, b"+mine" in await project.diff()) == (
        ["a", "both", "made/x"],
        False,
    )
    as_left = project.tree()
    with pytest.raises(InTheWay) as refusal:
        await project.undo()
    assert ([*refusal.value.obstacles], project.tree()) == (["both"], as_left)
    await project.undo(keep=["both"])
    assert {*project.tree()} == {"a", "notes", "both", "made", "made/theirs"}
    assert project.tree()["a"] == (0o100600, b"0")


async def test_two_runs_in_one_workspace_each_undo_their_own(project):
    scripts = {
        "slow": [sh("touch began; sleep 0.4; touch slow"), "Done."],
        "quick": [sh("touch quick"), "Done."],
    }
    async with supervising(
        ScriptedModel(scripts), BUILTIN_TOOLS, dir=project.root, journal=None
    ) as supervisor:
        slow = await supervisor.start("Be slow.")
        await until((project.root / "began").exists)
        quick = await supervisor.run("Be quick.")
        assert ((await slow.result()).changed_files, quick.changed_files) == (
            ["began", "slow"],
            ["quick"],
        )
    await project.undo(slow.id)
    assert [*project.tree()] == ["quick"]


async def test_four_workers_edit_one_file_at_once_with_no_turn_lost(project):
    def edits(name):
        return [
            call("read_file", path="f"),
            call("edit_file", path="f", old=name, new=name.upper()),
            "Done.",
        ]

    project.write({"f": "a\nb\nc\nd\n"})
    model = ScriptedModel(
        by_part(**{name: edits(name) for name in "abcd"}), plan=[*map(part, "abcd")]
    )
    await project.run(model=model, plan=True)
    assert (project.text("f"), model.calls) == ("A\nB\nC\nD\n", 1 + 12 + 1)
    await project.undo()
    assert project.text("f") == "a\nb\nc\nd\n"


async def test_a_cancelled_command_is_covered(project):
    model = ScriptedModel([sh("touch began; sleep 60")])
    async with supervising(
        model, BUILTIN_TOOLS, dir=project.root, isolation="process"
    ) as supervisor:
        run = await supervisor.start("Do it.")
        await until((project.root / "began").exists)
        run.cancel()
        assert (await run.result()).changed_files == ["began"]


@pytest.mark.parametrize("then", ["undo", "resume"])
def test_so_is_one_that_a_crash_cut_short(project, outlay, then):
    project = Project(outlay.workspace)
    project.write({"a": "1", "gone": "1", ".gitignore": "data", "data/x": "1"})
    before = project.tree()
    outlay.serve(ScriptedModel([sh("echo 2 > a"), sh("rm gone; touch began; sleep 60"), "Done."]))
    process = outlay.start("run", "Do it.", "--no-plan", "--no-verify")
    wait_until((project.root / "began").exists)
    process.send_signal(signal.SIGKILL)
    process.wait()
    [beat] = Path(os.environ["OUTLAY_HOME"]).glob("*/*/*.busy")
    wait_until(
        lambda: (
            project.write({"later": "mine"})
            or (project.root / "later").stat().st_ctime > beat.stat().st_mtime + 0.5
        )
    )
    assert "b/began" in outlay("diff").out
    if then == "resume":
        assert outlay("resume", "--json").json["changed_files"] == ["a", "began", "gone"]
    assert outlay("undo").code == 0
    assert project.tree() == before | {"later": project.tree()["later"]}


async def test_an_undo_that_fails_halfway_changes_nothing(project, monkeypatch):
    project.write(FILES)
    await project.run(sh(EVERY_KIND))
    as_left, move, moves = project.tree(), undo._Undo._move, iter(range(14))

    def failing(self, *paths):
        if next(moves, None) is None:
            raise OSError(5, "Input/output error")
        move(self, *paths)

    monkeypatch.setattr(undo._Undo, "_move", failing)
    with pytest.raises(OutlayError, match="Nothing was undone"):
        await project.undo()
    assert project.tree() == as_left


@pytest.mark.parametrize("how", ["undo", "by hand"])
async def test_a_resume_knows_what_was_undone(project, how):
    def writes(request):
        return "Done." if request.last_results else call("write_file", path="a", content="1")

    model = ScriptedModel(
        by_part(
            a=writes, b=[call("write_file", path="b", content="1"), Reply(stop_reason="refusal")]
        ),
        plan=[part("a"), part("b")],
    )
    result = await project.run(model=model, plan=True)
    await project.undo() if how == "undo" else [(project.root / name).unlink() for name in "ab"]
    async with supervising(model, BUILTIN_TOOLS, journal=None) as supervisor:
        resumed = await supervisor.resume(result.run_id, Budget(usd=5))
    assert (resumed.changed_files, [*project.tree()]) == (["a"], ["a"])
    assert "has undone the run's changes to these, so look again: a, b" in project.sent


async def test_versions_of_a_file_share_their_room_and_prune_frees_it(project):
    def size():
        return sum(
            file.stat().st_size
            for file in Path(os.environ["OUTLAY_HOME"]).glob("*-snapshots/*/objects/*/*")
        )

    project.write(
        {"lock": "".join(f"p{n} {os.urandom(40).hex()}\n" for n in range(3_000)), "idle": "i"}
    )
    edits = [call("edit_file", path="lock", old=f"p{n} ", new=f"q{n} ") for n in range(12)]
    first = await project.run(call("read_file", path="lock"), *edits)
    assert size() < 200_000
    assert not [event for event in of_type(project.history, "tool_started") if event.change]
    before = project.tree()
    await project.run(sh("echo more >> lock"))
    async with Journal() as journal:
        query = "UPDATE runs SET updated = 0 WHERE id = ?"
        await journal._database.write(lambda c: c.execute(query, (first.run_id,)).close())
        await journal.prune(1_000)
        await project.undo()
        assert (project.tree(), len(stored())) == (before, 2)
        await journal.prune(0)
    assert size() == 0


async def test_what_is_too_large_to_store_cannot_be_changed(project, monkeypatch):
    project.write({"big": "x" * 100, "a": "1", "b": "2", ".env": "hunter2"})
    before = project.tree()
    monkeypatch.setattr(care, "LARGEST_FILE", 50)
    await project.run(sh("rm big; echo > big"))
    monkeypatch.setattr(scanner, "MOST_ENTRIES", 1)
    result = await project.run(sh("rm a; touch c; cat .env b"))
    assert (project.tree(), "could only read" in result.warnings[0]) == (before, True)
    assert project.outputs[0].endswith("this file.\n2")


async def test_an_applications_own_folder_is_not_snapshotted(project, monkeypatch):
    project.write({"a": "1"})
    monkeypatch.chdir(project.root)
    async with supervising(
        ScriptedModel([call("scribble", name="b", text=""), "Done."]), [scribble], journal=None
    ) as supervisor:
        assert ((await supervisor.run("Do it.")).changed_files, stored()) == ([], [])


NAMES = ["a", "b", "d", "d/a", "d/e", "d/e/f", "n", "n/x"]
COMMANDS = [
    *(
        "echo {n} > {p}",
        "echo {n} >> {p}",
        "rm -rf {p}",
        "mv {p} {q}",
        "mkdir -p {p}",
        "cp -r {p} {q}",
    ),
    *("chmod 7{n}5 {p}", "ln -s {q} {p}", "printf '\\0{n}' > {p}", "rm -rf {p}; echo {n} > {p}"),
]


def random_command(dice):
    def one():
        return dice.choice(COMMANDS).format(
            n=dice.randrange(8), p=dice.choice(NAMES), q=dice.choice(NAMES)
        )

    return "; ".join(one() for _ in range(3)) + "; true"


@pytest.mark.parametrize("seed", sweep(range(60), 3))
async def test_undo_restores_exactly_the_runs_part_or_changes_nothing(project, seed):
    dice, theirs = random.Random(seed), {}
    project.write(
        {"a": "a\n", "b": "b\n", "d/a": "da\n", "d/e/f": "f\n", "p": "p\n"}, commit=seed % 2
    )
    start = project.tree()

    def a_person_edits():
        before, name = project.tree(), dice.choice(["p", "q", "d/p", *NAMES] if seed % 3 else "pq")
        place = project.root / name
        if place.parent.is_dir() and not place.is_dir() and os.path.realpath(place) == str(place):
            place.unlink(missing_ok=True) if dice.random() < 0.2 else place.write_text(
                f"mine {dice.random()}"
            )
        after = project.tree()
        theirs.update({n: after.get(n) for n in {*before, *after} if before.get(n) != after.get(n)})

    def script(request):
        if dice.random() < 0.4:
            a_person_edits()
        name, text = dice.choice(NAMES), str(dice.random())
        moves = [
            sh(random_command(dice)),
            sh(random_command(dice)),
            Reply(
                calls=[
                    ("read_file", {"path": name}),
                    ("write_file", {"path": name, "content": text}),
                ]
            ),
            call("scribble", name=dice.choice(["own", "own2"]), text=text),
        ]
        return dice.choice(moves) if request.turn < 6 else "Done."

    options = {"tools": [*BUILTIN_TOOLS, scribble], "checks": [random_command(dice)]}
    await project.run(model=ScriptedModel(script), **options)
    a_person_edits()
    as_left = project.tree()
    try:
        await project.undo()
    except InTheWay:
        assert (project.tree(), bool(theirs.keys() - {"p", "q"})) == (as_left, True)
        return
    now, expected = project.tree(), {n: v for n, v in (start | theirs).items() if v}
    for name in {*now, *expected}:
        if any(other.startswith(f"{name}/") for other in theirs) and name not in start:
            continue  # A folder that the run made stays for what a person put in it.
        found, wanted = now.get(name), expected.get(name)
        if name in theirs:  # Their edit may have been of a file whose mode the run had changed.
            found, wanted = (each and each[1] for each in (found, wanted))
            wanted = found if wanted is None and found == start.get(name, [0, None])[1] else wanted
        assert found == wanted, name
