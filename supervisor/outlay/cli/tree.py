"""The live view: a tree of workers, each with a bar of what it has spent, holds and has left."""

from collections.abc import Iterator

from rich.console import Group
from rich.table import Table
from rich.text import Text

from outlay.cli.output import STATUS_STYLES, counted, dollars, duration, plain
from outlay.money.ledger import Account
from outlay.state.run import RunState
from outlay.state.worker import WorkerState
from outlay_protocol.text import one_line

_BAR_WIDTH = 16
_DRAFT_LINES, _LONGEST_DRAFT = 8, 800


def render(state: RunState, elapsed: float, hint: str = "", draft: str = "") -> Group:
    """With the last lines of the answer that is being written."""
    lines = draft[-_LONGEST_DRAFT:].splitlines()[-_DRAFT_LINES:]
    return Group(_grid(state, elapsed, hint), *map(plain, lines))


def _grid(state: RunState, elapsed: float, hint: str) -> Table:
    grid = Table.grid(padding=(0, 2), expand=True)
    for justify in ("left", "left", "right", "right"):
        grid.add_column(justify=justify, no_wrap=True)
    grid.add_column(no_wrap=True, ratio=1)  # In a narrow terminal, only this one is cut.
    clock = f"{duration(int(elapsed))} of {duration(state.limits.seconds)}"
    grid.add_row(Text("run", "bold"), *_figures(state.ledger.run), Text(clock))
    for branch, worker in _walk(state, None, ""):
        name = one_line(worker.id.rpartition("/")[2], 24)
        label = Text(branch, "dim") + plain(name)
        grid.add_row(label, *_figures(state.ledger[worker.id]), _activity(state, worker))
    grid.caption, grid.caption_justify = hint or None, "left"
    return grid


def _walk(state: RunState, parent: str | None, indent: str) -> Iterator[tuple[str, WorkerState]]:
    children = state.children(parent)
    for child in children:
        last = child is children[-1]
        yield indent + ("└─ " if last else "├─ "), child
        yield from _walk(state, child.id, indent + ("   " if last else "│  "))


def _figures(account: Account) -> tuple[Text, Text, Text]:
    limit, spent = account.limit, account.spent
    # Against the most it was given, so that a finished worker's bar shows what it gave back.
    whole = max(limit.nano_usd, account.allocated.nano_usd, 1)
    ends = (spent.nano_usd, (spent + account.held).nano_usd, limit.nano_usd)
    used, held, owned = (min(-(-_BAR_WIDTH * end // whole), _BAR_WIDTH) for end in ends)
    bar = Text.assemble(
        ("█" * used, "cyan"),
        ("▒" * (held - used), "yellow"),
        ("░" * (owned - held), "dim"),
        ("·" * (_BAR_WIDTH - owned), "dim"),
    )
    money = Text.assemble(dollars(spent.usd), (f" / {dollars(whole / 1e9)}", "dim"))
    return bar, money, Text(counted(spent.steps, "step"), "dim")


def _activity(state: RunState, worker: WorkerState) -> Text:
    if worker.outcome:
        return Text(worker.activity, STATUS_STYLES.get(worker.outcome.status, "yellow"))
    if awaited := [name for name in worker.job.after if not state.workers[name].outcome]:
        return plain(f"after {', '.join(awaited)}", "dim")
    return plain(worker.activity)
