"""A bar for a batch, if stderr is a terminal."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from outlay.runtime.batch import Batch


@contextlib.contextmanager
def progress_bar(batch: Batch, *, shown: bool) -> Iterator[None]:
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield
        return
    from rich import progress
    from rich.console import Console

    class Following(progress.Progress):
        def get_renderables(self) -> Iterable[Any]:
            for task in self.task_ids:
                self.update(task, completed=batch.finished, description=f"${batch.usd:.2f}")
            return super().get_renderables()

    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    with Following(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        bar.add_task("", total=batch.size)
        yield
