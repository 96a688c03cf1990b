"""A worker's phases, and the one table of how it may pass from each to the next.

    HIRED ─► READY ─► THINKING ─► ACTING ─► READY ─► THINKING ─► CLAIMING ─► ENDED

Each event that concerns a worker is one move. A move that its phase's row lacks is illegal.
Stored runs are replayed through this table, so an entry that they may have used must stay.
"""

from enum import StrEnum, auto

from outlay_protocol.errors import OutlayError


class IllegalEvent(OutlayError):
    """The event can't happen to the run as it stands, and has changed nothing."""


class Phase(StrEnum):
    HIRED = auto()
    READY = auto()
    """Its next step is a turn with the model."""
    THINKING = auto()
    ACTING = auto()
    """Its last reply has tool calls that lack results."""
    CLAIMING = auto()
    """It offers its work as finished, and awaits the verdict."""
    ENDED = auto()


class Move(StrEnum):
    BOOK = auto()
    """Its budget changes, or a person's word is put on record. Any phase allows this."""
    BRIEF = auto()
    TELL = auto()
    """There is something that it must hear before it may finish."""
    WAIT = auto()
    CALL_ASIDE = auto()
    """A model call outside its conversation: a summary, last words, a probe, a program's."""
    THINK = auto()
    USE_TOOL = auto()
    """A call is asked about, is started, or gets a result that is not the turn's last."""
    LOSE_PROCESS = auto()
    RESTART = auto()
    """Its conversation gives way to a short one."""
    END = auto()
    # A reply, a turn's last result and a reopening each leave it with one of these to do.
    TO_BRIEFING = auto()
    TO_MODEL = auto()
    TO_TOOLS = auto()
    TO_VERDICT = auto()


TRANSITIONS: dict[Phase, dict[Move, Phase]] = {
    Phase.HIRED: {
        Move.BRIEF: Phase.READY,
        Move.TELL: Phase.HIRED,
        Move.END: Phase.ENDED,
    },
    Phase.READY: {
        Move.THINK: Phase.THINKING,
        # An outside program stays READY for as long as it runs.
        Move.TO_MODEL: Phase.READY,
        Move.TO_VERDICT: Phase.CLAIMING,
        Move.TELL: Phase.READY,
        Move.WAIT: Phase.READY,
        Move.CALL_ASIDE: Phase.READY,
        Move.RESTART: Phase.READY,
        Move.LOSE_PROCESS: Phase.READY,
        Move.END: Phase.ENDED,
    },
    Phase.THINKING: {
        Move.TO_MODEL: Phase.READY,
        Move.TO_TOOLS: Phase.ACTING,
        Move.TO_VERDICT: Phase.CLAIMING,
        Move.TELL: Phase.THINKING,
    },
    Phase.ACTING: {
        Move.USE_TOOL: Phase.ACTING,
        Move.LOSE_PROCESS: Phase.ACTING,
        Move.TO_MODEL: Phase.READY,
        Move.TO_VERDICT: Phase.CLAIMING,
        Move.TELL: Phase.ACTING,
        Move.WAIT: Phase.ACTING,
        Move.CALL_ASIDE: Phase.ACTING,
        Move.RESTART: Phase.READY,
        Move.END: Phase.ENDED,
    },
    Phase.CLAIMING: {
        Move.TELL: Phase.READY,
        Move.WAIT: Phase.CLAIMING,
        Move.CALL_ASIDE: Phase.CLAIMING,
        Move.RESTART: Phase.CLAIMING,
        Move.LOSE_PROCESS: Phase.CLAIMING,
        Move.END: Phase.ENDED,
    },
    Phase.ENDED: {
        Move.TO_BRIEFING: Phase.HIRED,
        Move.TO_MODEL: Phase.READY,
        Move.TO_TOOLS: Phase.ACTING,
        Move.TO_VERDICT: Phase.CLAIMING,
        # A resume may reopen it, so these are kept for then.
        Move.TELL: Phase.ENDED,
        Move.RESTART: Phase.ENDED,
    },
}


def after(worker: str, phase: Phase, move: Move) -> Phase:
    if move is Move.BOOK:
        return phase
    if move not in TRANSITIONS[phase]:
        raise IllegalEvent(f"{worker} is {phase.name}, which allows no {move.name}")
    return TRANSITIONS[phase][move]
