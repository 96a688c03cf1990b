"""Runs the server and the contenders, each in a process of its own."""

import contextlib
import os
import select
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import msgspec

from benchmarks.trial import Outcome, Tally, Trial

NAMES = {
    "outlay": "Outlay",
    "pydantic": "Pydantic AI",
    "langchain": "LangChain",
    "strands": "Strands",
    "bare": "Bare SDK loop",
}
FRAMEWORKS = ("pydantic", "langchain", "strands")

_LONGEST_TRIAL = 600
_LONGEST_EXIT = 10
_SETTINGS_OF_OTHERS = ("ANTHROPIC_", "OTEL_", "OUTLAY_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_")
_NOTHING_LEAVES = {
    "ANTHROPIC_API_KEY": "scripted",
    "ANTHROPIC_OPEN_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}

Reply = TypeVar("Reply")


class Failed(Exception):
    """A trial didn't run as meant, so its figures would mislead."""


@dataclass(frozen=True)
class Measured:
    outcome: Outcome
    tally: Tally


Measure = Callable[[Trial], Measured]


def _environment(folder: Path, settings: dict[str, str]) -> dict[str, str]:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(_SETTINGS_OF_OTHERS)}
    places = {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "OUTLAY_HOME": str(folder / "outlay-home"),
        "no_proxy": f"127.0.0.1,{os.environ.get('no_proxy', os.environ.get('NO_PROXY', ''))}",
    }
    return inherited | _NOTHING_LEAVES | places | settings


class Child:
    """A process that answers each line of JSON with another."""

    def __init__(self, command: Sequence[str], folder: Path, **settings: str) -> None:
        environment = _environment(folder, settings)
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=folder, env=environment
        )

    def ask(self, message: object, kind: type[Reply]) -> Reply:
        questions, answers = self._process.stdin, self._process.stdout
        assert questions and answers
        with contextlib.suppress(BrokenPipeError):
            os.write(questions.fileno(), msgspec.json.encode(message) + b"\n")
        if not select.select([answers], [], [], _LONGEST_TRIAL)[0]:
            raise Failed(f"it took over {_LONGEST_TRIAL} s")
        if not (line := answers.readline()):
            raise Failed(f"its process exited with {self._process.wait()}")
        return msgspec.json.decode(line, type=kind)

    def close(self) -> None:
        try:
            self._process.communicate(timeout=_LONGEST_EXIT)
        except subprocess.TimeoutExpired:
            self._process.terminate()  # not kill, which `uv run` couldn't pass on
            self._process.wait()


class Bench:
    def __init__(self, contenders: Sequence[str], folder: Path, *, quick: bool) -> None:
        self.contenders = contenders
        self.quick = quick
        self.failures: list[str] = []
        self.folder = folder
        self._server = Child([sys.executable, "-m", "benchmarks.server"], folder)

    def close(self) -> None:
        self._server.close()

    def environment(self, **settings: str) -> dict[str, str]:
        return _environment(self.folder, settings)

    @contextlib.contextmanager
    def serving(self, trial: Trial) -> Iterator[str]:
        """The server's address, for a contender that is no probe."""
        try:
            yield self._server.ask(trial, str)
        finally:
            self._server.ask(None, Tally)

    def each(self, section: Callable[[Measure], Reply]) -> dict[str, Reply]:
        """What the section finds for each contender that gets through it."""
        found = {}
        for name in self.contenders:
            with self.noting_failure(NAMES[name]), self.process_of(name) as measure:
                found[name] = section(measure)
        return found

    @contextlib.contextmanager
    def everyone(self) -> Iterator[dict[str, Measure]]:
        """All the contenders' processes at once, so that they can take turns."""
        with contextlib.ExitStack() as stack:
            yield {name: stack.enter_context(self.process_of(name)) for name in self.contenders}

    @contextlib.contextmanager
    def noting_failure(self, what: str) -> Iterator[None]:
        print(f"  {what}", file=sys.stderr)
        try:
            yield
        except Failed as failure:
            self.failures.append(f"{what}: {failure}")
            print(f"  {what} failed: {failure}", file=sys.stderr)

    @contextlib.contextmanager
    def process_of(self, name: str) -> Iterator[Measure]:
        def measure(trial: Trial) -> Measured:
            url = self._server.ask(trial, str)
            try:
                outcome = probe.ask(msgspec.structs.replace(trial, url=url), Outcome)
            finally:
                tally = self._server.ask(None, Tally)
            return _checked(trial, Measured(outcome, tally))

        command = [*_python_for(name), "-m", "benchmarks.probe", name]
        untraced = {} if name == "outlay" else {"OTEL_SDK_DISABLED": "true"}
        with contextlib.closing(Child(command, self.folder, **untraced)) as probe:
            yield measure


def _python_for(name: str) -> list[str]:
    if name != "strands":
        return [sys.executable]
    # It needs older OpenTelemetry and MCP packages than Outlay, so it can't share an environment.
    shared = [f"{package}=={version(package)}" for package in ("anthropic", "msgspec", "psutil")]
    return [*apart_with("strands-agents[anthropic]==1.70.0", *shared), "python"]


def apart_with(*packages: str) -> list[str]:
    """The start of a command that runs in an environment of its own."""
    alone = ["--quiet", "--isolated", "--no-project", "--compile-bytecode"]
    wanted = (f"--with={package}" for package in packages)
    return [os.environ.get("UV", "uv"), "run", *alone, f"--python={sys.executable}", *wanted]


def _checked(trial: Trial, measured: Measured) -> Measured:
    errors, tally = measured.outcome.errors, measured.tally
    if tally.refused:
        raise Failed(f"the server refused a request: {tally.refused[0]}")
    if not tally.calls:
        raise Failed(f"no call reached the server: {errors}")
    if not trial.cap_usd:
        jobs = trial.rounds * trial.runs * len(trial.job.parts.split("+")) + trial.warm_up
        if errors or tally.finished != jobs:
            raise Failed(f"{tally.finished} of {jobs} jobs finished: {errors[:1]}")
    return measured
