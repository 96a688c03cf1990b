"""The fold refuses what can't happen, and is then as it was."""

import pickle
import random

import msgspec
import pytest

from outlay import events
from outlay.state.phases import TRANSITIONS, IllegalEvent, Move, Phase
from outlay.state.run import RunState
from outlay.testing import ScriptedModel, call
from outlay_protocol.budget import Amount
from support.rig import by_part, part, run_with_events

pytestmark = pytest.mark.virtual_time


async def history_of(script, **options):
    return (await run_with_events(ScriptedModel(script, **options), plan="plan" in options))[1]


def next_in(state, event):
    return msgspec.structs.replace(event, seq=state.seq + 1)


async def test_a_worker_passes_through_its_phases_in_order():
    first, *rest = await history_of([call("lookup", query="a"), "Done."])
    state, phases = RunState(first), []
    for event in rest:
        state.apply(event)
        if phases[-1:] != [phase := state.workers["main"].phase.name]:
            phases.append(phase)
    assert " ".join(phases) == "HIRED READY THINKING ACTING READY THINKING CLAIMING ENDED"


async def test_a_worker_that_has_ended_can_call_no_model():
    history = await history_of(["Done."])
    state = RunState.replay(history)
    again = events.ModelCalled("main", 2, "work", "any", 1, Amount(1, 1, 1))
    with pytest.raises(IllegalEvent, match="main is ENDED, which allows no THINK"):
        state.apply(next_in(state, again))
    assert not state.ledger.holds


async def test_an_event_out_of_its_place_is_refused_with_nothing_changed():
    scripts = by_part(
        a=[call("lookup", query="a"), call("delegate", goal="Help."), "a"], b=[call("nope"), "b"]
    )
    history = await history_of(scripts, plan=[part("a"), part("b", "a")])
    dice, refused = random.Random(1), set()
    for length in range(1, len(history)):
        saved = pickle.dumps(RunState.replay(history[:length]))
        for stray in dice.sample(history, 12):
            state = pickle.loads(saved)
            before = pickle.dumps(state)
            try:
                state.apply(next_in(state, stray))
            except IllegalEvent:
                refused.add(stray.type)
                assert pickle.dumps(state) == before, stray
    kinds = "run_started planned hired allocated model_called model_replied tool_started tool_ended"
    assert refused >= {*kinds.split(), "worker_ended", "briefed"}


def test_every_phase_can_be_reached_and_left_and_every_move_is_used():
    reached = {phase for row in TRANSITIONS.values() for phase in row.values()}
    assert reached == set(TRANSITIONS) == set(Phase)
    assert all(set(row.values()) - {phase} for phase, row in TRANSITIONS.items())
    assert {move for row in TRANSITIONS.values() for move in row} == set(Move) - {Move.BOOK}
