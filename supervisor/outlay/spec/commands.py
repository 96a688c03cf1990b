"""What a person can tell a run, from this process or through the journal from another."""

from collections.abc import Collection

import msgspec

from outlay.spec.approvals import Decision
from outlay_protocol.errors import UsageError
from outlay_protocol.text import well_formed

LONGEST_TEXT = 1_000_000


class Cancel(msgspec.Struct, frozen=True, tag="cancel"):
    worker: str | None = None


class Steer(msgspec.Struct, frozen=True, tag="steer"):
    text: str
    worker: str | None = None
    interrupt: bool = False


class Decide(msgspec.Struct, frozen=True, tag="decide"):
    approval: str
    decision: Decision


Command = Cancel | Steer | Decide


def check_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise UsageError(f"The {what} must be text. Give pictures and PDFs as attachments.")
    if not text.strip():
        raise UsageError(f"The {what} is empty: say what is to be done.")
    if len(text) > LONGEST_TEXT:
        raise UsageError(f"The {what} is over {LONGEST_TEXT:,} characters: put it in a file.")
    return well_formed(text)


def check_command(command: Cancel | Steer, workers: Collection[str]) -> Cancel | Steer:
    if command.worker is not None and command.worker not in [*workers]:
        known = ", ".join(workers) or "none"
        raise UsageError(f"There is no worker {command.worker!r} at work; there are: {known}.")
    if isinstance(command, Steer):
        return Steer(
            check_text("instruction", command.text), command.worker, bool(command.interrupt)
        )
    return command
