"""A real server with a scripted model, and Chromium to look at its page."""

import re
import shutil
import socket
import threading
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import pytest
import uvicorn
from anyio.from_thread import start_blocking_portal
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

from outlay import Supervisor, tool
from outlay.service import create_app
from outlay.service.limits import DEFAULT_MAXIMUM
from outlay.testing import ScriptedModel
from outlay.web.report import report
from support.programs import require

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "</script><script>window.ran = 1</script><!--<img src=x onerror='window.ran = 1'>"
DISGUISED = "pay \u202eevil\x1b[2J"
SPELLED_OUT = r"pay \u202eevil\u001b[2J"
PHONE = {"width": 360, "height": 740}

_VIOLATIONS = """async () => {
    const { violations } = await axe.run({ resultTypes: ["violations"], preload: false });
    return violations.flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html}`));
}"""

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    # The headless build opens a page in a fraction of the time.
    chromium = shutil.which("chromium-headless-shell") or require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def page(browser):
    """Every test also shows that no script failed, and that the policy had nothing to block."""
    # Where a comma marks the cents, as a browser's own number field would not allow.
    context = browser.new_context(locale="de-DE", permissions=["clipboard-read", "clipboard-write"])
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("console", lambda line: line.type == "error" and faults.append(line.text))
    page.requested = []
    page.on("request", lambda request: page.requested.append(request.url))
    yield page
    context.close()
    # The browser also logs each refusal by the service, which some tests ask for.
    assert [fault for fault in faults if not fault.startswith("Failed to load resource")] == []


@dataclass
class Site:
    """The service, mounted under a prefix as an application would mount it."""

    url: str
    token: str
    supervisor: Supervisor
    portal: object
    model: ScriptedModel
    workspace: Path

    def do(self, function, *arguments, **options):
        return self.portal.call(lambda: function(*arguments, **options))

    def run(self, task, budget=None, **options):
        return self.do(self.supervisor.run, task, budget, **options)

    def begin(self, task, budget=None, **options):
        """In the tenant's workspace, as the service starts one."""
        options = {"dir": self.workspace, "plan": False} | options
        return self.do(self.supervisor.start, task, budget, **options)

    def finish(self, task, budget=None, **options):
        return self.do(self.begin(task, budget, **options).result)

    def open(self, page, run_id=None):
        page.goto(f"{self.url}#token={self.token}" + (f"&run={run_id}" if run_id else ""))


@asynccontextmanager
async def listening(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with anyio.create_task_group() as group:
            group.start_soon(server.serve, [listener])
            yield listener.getsockname()[1]
            server.should_exit = True


@contextmanager
def serving(model, workspaces, max_budget=DEFAULT_MAXIMUM, **options):
    options = {"isolation": "task", "drain": 0, "verify": False} | options
    supervisor = Supervisor(name="page", client=model.client(), **options)
    service = create_app(supervisor, workspaces=workspaces, max_budget=max_budget)
    app = Starlette(routes=[Mount("/agents", service)])
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(supervisor),
        portal.wrap_async_context_manager(listening(app)) as port,
    ):
        token = portal.call(supervisor.journal.tokens.create, "default")
        url, workspace = f"http://127.0.0.1:{port}/agents/", workspaces / "default"
        workspace.mkdir(exist_ok=True)
        yield Site(url, token, supervisor, portal, model, workspace)
        portal.call(service.state.close_streams)


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as stack:
        yield lambda model, **options: stack.enter_context(serving(model, tmp_path, **options))


@dataclass
class Gate:
    """A model that gives each reply only when the test lets it."""

    replies: list
    passes: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))

    async def __call__(self, request):
        while request.may_call and not self.passes.acquire(blocking=False):
            await anyio.sleep(0.01)
        return self.replies[request.turn] if request.may_call else None


@tool(effect="read")
def fetch(number: int) -> str:
    """Fetch a page."""
    return f"page {number}: {MARKUP} {DISGUISED}"


def start(page, task, usd="1"):
    page.get_by_label("Task").fill(task)
    page.get_by_label("Budget").fill(usd)
    page.get_by_label("Plan it first").uncheck()
    press(page, "Start run")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def look_again(page):
    """As on coming back to the tab, which saves waiting for the next poll."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def expect_status(page, text):
    expect(page.locator(".about .pill")).to_have_text(text)


def open_everything(page):
    for _ in ("workers", "turns"):
        page.locator("details").evaluate_all("all => all.forEach(each => each.open = true)")
        expect(page.locator("details[open]:not(:has(.inside))")).to_have_count(0)


def assert_stayed_text(page):
    open_everything(page)
    expect(
        page.locator(".result", has_text=f"page 1: {MARKUP} {SPELLED_OUT}").first
    ).to_be_visible()
    expect(region(page, "Answer")).to_contain_text(f"{MARKUP} {SPELLED_OUT}")
    assert page.evaluate("window.ran") is None
    assert page.locator("body script, body img").count() == 0
    assert not re.search("[\u202e\x1b]", page.locator("body").inner_html() + page.title())


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def open_report(page, site, run_id, folder):
    file = folder / "report.html"
    file.write_text(site.do(report, site.supervisor.journal, run_id), encoding="utf-8")
    page.goto(file.as_uri())
    return file


def assert_accessible(page):
    """The script goes in through the debugger, so the page keeps its policy."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    assert page.evaluate(_VIOLATIONS) == []
