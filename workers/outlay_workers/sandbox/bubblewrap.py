"""The bubblewrap command line that confines a program, and what to do if it won't work."""

import contextlib
import functools
import re
import subprocess
from pathlib import Path

from outlay_protocol.errors import OutlayError
from outlay_protocol.messages import Access, Shields
from outlay_protocol.text import one_line
from outlay_workers.contract import ToolError
from outlay_workers.sandbox.mounts import Mounts
from outlay_workers.sandbox.programs import find_outside

_MOST_MOUNTS = 2_000
"""bubblewrap takes 9,000 arguments."""
_APART = ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL")
_NOT_PERMITTED = re.compile(r"namespace|permi|uid map", re.IGNORECASE)
_APPARMOR = Path("/proc/sys/kernel/apparmor_restrict_unprivileged_userns")


class SandboxError(ToolError, OutlayError):
    """The command was not started."""

    error_type = "sandbox"
    hint = "Nothing ran. Report this, and do what you can without commands."


def find_bubblewrap(workspace: Path) -> str | None:
    return find_outside("bwrap", workspace)


def confinement(
    bwrap: str, workspace: Path, run: str, access: Access, shields: Shields
) -> list[str]:
    """What to put before a command."""
    mounts = Mounts(workspace, run, access, shields)
    if len(mounts) > _MOST_MOUNTS:
        raise SandboxError(
            f"The workspace has over {_MOST_MOUNTS:,} separate paths to hide or protect:"
            " deny whole folders, or work in a smaller one."
        )
    line = [bwrap, *_APART, *["--share-net"] * ("network" in access.expose), *mounts.arguments()]
    if mounts.is_read_only(workspace / ".venv"):  # Or `uv run` would try to bring it up to date.
        line += ["--setenv", "UV_NO_SYNC", "1"]
    return [*line, "--chdir", str(workspace), "--"]


@functools.cache
def try_out(bwrap: str) -> None:
    """Raises `SandboxError` if it can't make a sandbox here. Once it has, it isn't tried again."""
    line = [bwrap, *_APART, "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    try:
        tried = subprocess.run(
            [*line, "/bin/sh", "-c", ":"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise failure_to_start(str(error)) from error
    if tried.returncode:
        raise failure_to_start(tried.stderr.decode(errors="replace"))


def failure_to_start(said: str) -> SandboxError:
    cause = one_line(said, 300) or "it gave no reason"
    if not _NOT_PERMITTED.search(cause):
        return SandboxError(f"The command could not be started: {cause}")
    fix = "allow it to create user namespaces (on Ubuntu 24.04, by an AppArmor profile)"
    with contextlib.suppress(OSError):
        if _APPARMOR.read_text().strip() == "1":
            fix = (
                "AppArmor blocks it, so put `abi <abi/4.0>, profile bwrap /usr/bin/bwrap"
                " flags=(unconfined) { userns, }` in /etc/apparmor.d/bwrap and run"
                " `sudo systemctl reload apparmor`"
            )
    return SandboxError(
        f"bubblewrap is installed but can't make a sandbox here ({cause}): {fix}."
        " Or uninstall it, to have commands asked about and run unconfined."
    )
