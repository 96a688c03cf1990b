"""Shares one terminal between the live tree, the Esc key, and questions."""

import contextlib
import os
import sys
import termios
import tty
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager

import anyio
from rich.console import RenderableType
from rich.live import Live

from outlay.cli.output import console, plain
from outlay_protocol.text import printable

_ESCAPE = b"\x1b"
_FRAME_SECONDS = 0.1


class Interrupted(Exception):
    """Ctrl-C or Ctrl-D at a prompt."""


class Terminal:
    def __init__(self) -> None:
        self.out = console(stderr=True)
        self.animated = sys.stderr.isatty() and not self.out.is_dumb_terminal
        self.attended = sys.stderr.isatty() and _in_foreground()
        self._has_colours = self.out.is_terminal
        self._floor = anyio.Lock()
        self._showing = anyio.CancelScope()

    def print_line(self, text: str, style: str) -> None:
        """With no colours to show, it skips rich, which takes longer than a turn's books."""
        if self._has_colours:
            self.out.print(plain(text, style), soft_wrap=True)
        else:
            sys.stderr.write(printable(text) + "\n")  # Whole, so that a reader wakes only once.
            sys.stderr.flush()

    async def show(
        self, frame: Callable[[], RenderableType], on_escape: Callable[[], None]
    ) -> None:
        """Keep drawing, except while a question has the floor. Runs until cancelled."""
        while True:
            async with self._floor:
                with anyio.CancelScope() as self._showing:
                    if not self._floor.statistics().tasks_waiting:
                        await self._draw(frame, on_escape)

    @asynccontextmanager
    async def floor(self) -> AsyncIterator[None]:
        """Have the terminal to oneself, to ask something."""
        self._showing.cancel()
        async with self._floor:
            # Keys pressed before the question was there to be read must not answer it.
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
            yield

    async def ask(self, prompt: str, default: str = "") -> str:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.output import create_output

        output = create_output(sys.stderr)
        output.enable_cpr = False  # type: ignore[attr-defined]
        session: PromptSession[str] = PromptSession(
            output=output, interrupt_exception=Interrupted, eof_exception=Interrupted
        )
        return (await session.prompt_async(prompt, default=default, handle_sigint=False)).strip()

    async def _draw(
        self, frame: Callable[[], RenderableType], on_escape: Callable[[], None]
    ) -> None:
        live = Live(console=self.out, auto_refresh=False, transient=True, redirect_stdout=False)
        with live, _keys_unbuffered() if self.attended else contextlib.nullcontext():
            while True:
                live.update(frame(), refresh=True)
                with anyio.move_on_after(_FRAME_SECONDS):
                    await (anyio.wait_readable(0) if self.attended else anyio.sleep_forever())
                    # An arrow key also starts with Esc, but doesn't come alone.
                    if os.read(0, 64) == _ESCAPE:
                        on_escape()


def _in_foreground() -> bool:
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


@contextlib.contextmanager
def _keys_unbuffered() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setcbreak(0, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # The terminal may have hung up.
            termios.tcsetattr(0, termios.TCSANOW, before)
