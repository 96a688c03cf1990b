"""What a program's calls need to know of the worker who pays for them."""

from typing import Protocol

from outlay import events
from outlay.money.policy import Purse
from outlay.money.prices import Tariffs
from outlay.state.worker import WorkerState


class Terms(Protocol):
    worker: WorkerState
    tariffs: Tariffs
    deadline: float
    wrap_up_by: float

    def purse(self, purpose: events.Purpose = "work") -> Purse: ...
