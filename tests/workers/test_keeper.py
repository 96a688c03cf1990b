import signal
import subprocess
import sys

import pytest

from outlay_workers.keeper import kept
from support.tool_calls import sleepers, unique_seconds, wait_until

pytestmark = pytest.mark.slow


def family(seconds, then="wait"):
    """Starts a child that ignores SIGTERM, and an orphan in a session of its own."""
    orphan = f"import subprocess; subprocess.Popen(['sleep', '{seconds}'], start_new_session=True)"
    script = f'(trap "" TERM; exec sleep {seconds}) & "$0" -c "$1"; {then}'
    return ["sh", "-c", script, sys.executable, orphan]


@pytest.mark.parametrize(("script", "status"), [("true", 0), ("exit 7", 7), ("kill -9 $$", 137)])
def test_the_status_is_the_commands(script, status):
    assert subprocess.run(kept("sh", "-c", script)).returncode == status


def test_the_streams_and_arguments_are_the_commands():
    command = kept("sh", "-c", 'cat; echo "$0" >&2', "a b; $c")
    done = subprocess.run(command, input=b"in", capture_output=True)
    assert (done.stdout, done.stderr) == (b"in", b"a b; $c\n")


def test_a_missing_program_is_one_line():
    done = subprocess.run(kept("no-such-program"), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (127, "no-such-program: No such file or directory\n")


@pytest.mark.parametrize("name", ["PIPE", "XFSZ"])
def test_the_signals_that_python_ignores_reach_the_command(name, tmp_path):
    done = subprocess.run(kept("sh", "-c", f"ulimit -c 0; kill -{name} $$"), cwd=tmp_path)
    assert done.returncode == 128 + signal.Signals[f"SIG{name}"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_kills_every_descendant(number):
    seconds = unique_seconds()
    with subprocess.Popen(kept(*family(seconds))) as keeper:
        wait_until(lambda: len(sleepers(seconds)) == 2)
        keeper.send_signal(number)
    assert keeper.returncode == 137
    assert not sleepers(seconds)


def test_nothing_outlives_the_command():
    seconds = unique_seconds()
    with subprocess.Popen(kept(*family(seconds, then="read go")), stdin=subprocess.PIPE):
        wait_until(lambda: len(sleepers(seconds)) == 2)
    assert not sleepers(seconds)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, orphans must be searched for")
@pytest.mark.parametrize(("script", "searches"), [("true", False), ("sleep 60 &", True)])
def test_it_searches_only_if_something_is_left(script, searches):
    python, *rest = kept("sh", "-c", script)
    done = subprocess.run([python, "-X", "importtime", *rest], capture_output=True, timeout=30)
    assert (b"psutil" in done.stderr) == searches


def test_nothing_outlives_a_parent_that_was_killed():
    seconds = unique_seconds()
    script = (
        "import subprocess, sys; from outlay_workers.keeper import kept;"
        "subprocess.run(kept(*sys.argv[1:]), start_new_session=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script, *family(seconds)]) as parent:
        wait_until(lambda: len(sleepers(seconds)) == 2)
        parent.kill()
    wait_until(lambda: not sleepers(seconds))


def test_a_command_that_keeps_forking_is_still_cleared():
    seconds = unique_seconds()
    script = f"for n in $(seq 200); do (sleep {seconds} &); done; sleep {seconds}"
    with subprocess.Popen(kept("sh", "-c", script)) as keeper:
        wait_until(lambda: sleepers(seconds))
        keeper.terminate()
    assert not sleepers(seconds)
