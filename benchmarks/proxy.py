"""What a call costs through `outlay exec`, beside LiteLLM's proxy and no proxy at all."""

import asyncio
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil

from benchmarks.bench import Bench, Failed, apart_with
from benchmarks.cpu_time import others_seconds
from benchmarks.report import print_table, verdict
from benchmarks.trial import FINISHED, MODEL, Job, Trial

_LITELLM = "litellm[proxy]==1.108.22"
_FETCHED_AT_START = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS")
_STEPS, _ROUNDS, _STREAMS, _OPEN_SECONDS = 30, 7, 200, 20
_PREAMBLE = {
    "model": MODEL,
    "max_tokens": 32_000,
    "stream": True,
    "cache_control": {"type": "ephemeral"},
    "system": "Follow the conventions of the project. " * 1_250,
    "tools": [{"name": "lookup", "input_schema": {"type": "object"}}],
}


class Proxy(NamedTuple):
    url: str
    key: str = "scripted"
    process: psutil.Process | None = None


class Figures(NamedTuple):
    cpu_ms: float
    first_byte_ms: float
    crowded_mb: float


def measure(bench: Bench) -> None:
    ways: dict[str, Callable[[Bench, str], contextlib.AbstractContextManager[Proxy]]] = {
        "No proxy": lambda _, url: contextlib.nullcontext(Proxy(url)),
        "Outlay": _outlay,
        "LiteLLM": _litellm,
    }
    found = {}
    for name, start in ways.items():
        with bench.serving(Trial(job=Job())) as url, start(bench, url) as proxy:
            found[name] = asyncio.run(_figures(proxy))
    direct = found.pop("No proxy").first_byte_ms
    columns = ["", "CPU a call, ms", "Added to the first byte, ms", f"{_STREAMS} streams open, MB"]
    rows = [
        (name, f"{f.cpu_ms:.1f}", f"{f.first_byte_ms - direct:.1f}", f"{f.crowded_mb:.0f}")
        for name, f in found.items()
    ]
    ours, ratio = found["Outlay"], found["Outlay"].cpu_ms / found["LiteLLM"].cpu_ms
    print_table("As a proxy", columns, rows)
    print(f"\nCPU: {ratio:.2f} of LiteLLM's; at most 0.20: {verdict(ratio <= 0.2)}.")
    print(f"Memory: under 200 MB: {verdict(ours.crowded_mb < 200)}.")


async def _figures(proxy: Proxy) -> Figures:
    def cpu() -> float:
        return others_seconds(proxy.process) if proxy.process else 0

    headers = {"x-api-key": proxy.key, "anthropic-version": "2023-06-01"}
    pool = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(proxy.url, headers=headers, connector=pool) as session:
        await _converse(session, Job(steps=3))
        waits, before = [], cpu()
        for _ in range(_ROUNDS):
            waits += await _converse(session, Job(steps=_STEPS))
        spent = cpu() - before
        crowded = await _crowded_mb(session, proxy.process) if proxy.process else 0
    return Figures(1_000 * spent / len(waits), 1_000 * statistics.median(waits), crowded)


async def _converse(session: aiohttp.ClientSession, job: Job) -> list[float]:
    """Returns the seconds to each reply's first byte."""
    messages: list[Any] = [{"role": "user", "content": job.task()}]
    waits = []
    for _ in range(job.steps + 1):
        body, began = json.dumps(_PREAMBLE | {"messages": messages}), time.perf_counter()
        async with _post(session, body) as response:
            stream = await response.content.readany()
            waits.append(time.perf_counter() - began)
            content = _content_of(stream + await response.read())
        results = [
            {"type": "tool_result", "tool_use_id": b["id"], "content": b["id"].ljust(job.size, "x")}
            for b in content
            if b["type"] == "tool_use"
        ]
        messages += {"role": "assistant", "content": content}, {"role": "user", "content": results}
    if content[-1].get("text") != FINISHED:
        raise Failed(f"the job ended with {content[-1]}")
    return waits


async def _crowded_mb(session: aiohttp.ClientSession, process: psutil.Process) -> float:
    async with contextlib.AsyncExitStack() as streams:

        async def begin() -> aiohttp.ClientResponse:
            task = {"role": "user", "content": Job(pings=_OPEN_SECONDS).task()}
            body = json.dumps(_PREAMBLE | {"messages": [task]})
            response = await streams.enter_async_context(_post(session, body))
            await response.content.readany()
            return response

        responses = await asyncio.gather(*(begin() for _ in range(_STREAMS)))
        family = process, *process.children(recursive=True)
        megabytes = sum(each.memory_info().rss for each in family) / 2**20
        if any(response.content.is_eof() for response in responses):
            raise Failed("one stream ended before the last began")
        await asyncio.gather(*(response.read() for response in responses))
    return megabytes


def _post(session: aiohttp.ClientSession, body: str) -> Any:
    kind = {"content-type": "application/json"}
    return session.post("/v1/messages", data=body, headers=kind, raise_for_status=True)


def _content_of(stream: bytes) -> list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = []
    for line in stream.splitlines():
        event = json.loads(line[5:]) if line.startswith(b"data:") else {}
        if event.get("type") == "content_block_start":
            blocks.append(event["content_block"])
        elif event.get("type") == "content_block_delta":
            [(name, piece)] = [item for item in event["delta"].items() if item[0] != "type"]
            blocks[-1][name] = blocks[-1].get(name, "") + piece
    for block in blocks:
        if "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
    return blocks


@contextlib.contextmanager
def _outlay(bench: Bench, upstream: str) -> Iterator[Proxy]:
    tell_and_wait = "echo $ANTHROPIC_BASE_URL $ANTHROPIC_API_KEY; read -r _; true"
    command = [sys.executable, "-m", "outlay", "exec", "--usd", "500", "sh", "-c", tell_and_wait]
    environment = bench.environment(ANTHROPIC_BASE_URL=upstream)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, env=environment, cwd=folder, **pipes) as run,
    ):
        yield Proxy(*run.stdout.readline().split(), psutil.Process(run.pid))


@contextlib.contextmanager
def _litellm(bench: Bench, upstream: str) -> Iterator[Proxy]:
    """With no database, and so with no budget to keep."""
    model = {"model": f"anthropic/{MODEL}", "api_base": upstream, "api_key": "scripted"}
    key = "sk-benchmark-0123456789abcdef0123456789"
    config = Path(bench.folder, "litellm.yaml")
    config.write_text(json.dumps({"model_list": [{"model_name": MODEL, "litellm_params": model}]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--config", str(config), "--host", "127.0.0.1", "--port", str(port)]
    command = [*apart_with(_LITELLM), "litellm", *flags]
    unfetched = {f"LITELLM_LOCAL_{name}": "true" for name in _FETCHED_AT_START}
    environment = bench.environment(LITELLM_MASTER_KEY=key, OTEL_SDK_DISABLED="true", **unfetched)
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as run:
        try:
            while not _listens(port):
                if run.poll() is not None:
                    raise Failed(f"LiteLLM exited with {run.returncode}")
                time.sleep(0.2)
            [server] = psutil.Process(run.pid).children()
            yield Proxy(f"http://127.0.0.1:{port}", key, server)
        finally:
            run.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
