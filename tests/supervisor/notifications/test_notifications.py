"""What an operator's webhook is sent, and what becomes of it when the receiver fails."""

import base64
import hmac
import json
import logging
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import anthropic
import anyio
import pytest

from outlay import Budget, Supervisor, UsageError
from outlay.concurrency import task_group
from outlay.money.caps import SHARED_ACCOUNT
from outlay.notifications.notices import Notice
from outlay.notifications.outbox import Outbox
from outlay.notifications.webhook import Failure
from outlay.runtime import account
from outlay.runtime.intake import NewAccount
from outlay.spec.settings import DEFAULT_MODEL
from outlay.testing import ScriptedModel, call
from support.rig import nap, recorded, supervising, until

TOKEN = "T0KEN-0F-THE-H00K"
SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


class Receiver(ThreadingHTTPServer):
    """It answers with `statuses` in turn, and then with 200. None is no answer."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/{TOKEN}"
        self.statuses, self.posts, self.closing = [], [], threading.Event()

    def verified(self, secret=SECRET):
        key = base64.b64decode(secret.removeprefix("whsec_"))
        for path, headers, body in self.posts:
            signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
            signature = base64.b64encode(hmac.digest(key, signed, "sha256")).decode()
            assert (path, headers["webhook-signature"]) == (f"/{TOKEN}", f"v1,{signature}")
        return [json.loads(body) for _, _, body in self.posts]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, statuses = self.rfile.read(int(self.headers["content-length"])), self.server.statuses
        self.server.posts.append((self.path, self.headers, body))
        if (status := statuses.pop(0) if statuses else 200) is None:
            self.server.closing.wait()
            return
        self.send_response_only(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setenv("OUTLAY_WEBHOOK_SECRET", SECRET)
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_an_approval_and_an_ending_come_signed_and_as_plain_text(
    receiver, anyio_backend, caplog
):
    caplog.set_level(logging.DEBUG)
    receiver.statuses = [503]
    words = "<!channel> @here *loud* [a](https://x.example)\nRun 1 ended"
    model, (send, _) = ScriptedModel([call("send", text=words)]), recorded("send", "irreversible")
    async with supervising(model, [send], notify=receiver.url) as supervisor:
        waiting = await supervisor.run(words)
        await until(lambda: len(receiver.posts) == 2)
        (request,) = await supervisor.approvals()
        await supervisor.cancel(waiting.run_id)
    first, again, ending = receiver.verified()
    assert (first, len({headers["webhook-id"] for _, headers, _ in receiver.posts})) == (again, 2)
    assert (first["type"], first["data"]["approval"]) == ("approval.requested", request.id)
    assert (ending["type"], ending["data"]["status"]) == ("run.ended", "cancelled")
    for post in (first, ending):
        assert (post["data"]["task"], post["mrkdwn"]) == (words, False)
        assert (post["blocks"][0]["text"]["type"], "*loud*" in post["text"]) == ("plain_text", True)
        assert not [bit for bit in ("<", "@here", "://", "](", "\nRun 1") if bit in post["text"]]
    assert ("HTTP 503" in caplog.text, TOKEN in caplog.text) == (True, False)


async def test_a_map_a_cap_a_shared_account_and_a_shutdown_make_no_flood(receiver):
    model = ScriptedModel({"Nap.": [call("nap", seconds=100)], "Row": ["Done."]})
    async with supervising(model, [nap], notify=receiver.url, drain=0) as supervisor:
        await supervisor.map([f"Row {n}." for n in range(5)], progress=False)
        await supervisor.tenants.set("acme", usd=0)
        shared = NewAccount("Calls", Budget(usd=1e-6), "default", {}, SHARED_ACCOUNT)
        async with account.opened(supervisor.dispatcher, shared) as opened:
            with pytest.raises(anthropic.APIStatusError):
                asked = [{"role": "user", "content": "Row."}]
                await opened.client.messages.create(
                    model=DEFAULT_MODEL, max_tokens=9, messages=asked
                )
        for _ in range(2):
            await supervisor.run("Row.", tenant="acme")
        await supervisor.start("Nap.")
    posts = sorted(receiver.verified(), key=lambda post: post["type"])
    kinds = ["cap.reached", "cap.reached", "cap.warning", "map.ended", "run.ended", "run.ended"]
    assert [post["type"] for post in posts] == kinds
    assert posts[3]["data"]["statuses"] == {"completed": 5}
    assert [post["data"]["stop_reason"] for post in posts[4:]] == ["tenant", "tenant"]


async def test_no_redirect_is_followed_and_silence_holds_nothing_up(receiver, monkeypatch, caplog):
    monkeypatch.setattr("outlay.notifications.notifier._CLOSING_SECONDS", 0.05)
    receiver.statuses = [307, None]
    async with supervising(ScriptedModel(["Done."]), notify=receiver.url) as supervisor:
        began = time.monotonic()
        for _ in range(3):
            assert (await supervisor.run("Do it.")).status == "completed"
        await until(lambda: len(receiver.posts) == 2)
    assert (len(receiver.verified()), time.monotonic() - began < 5) == (2, True)
    assert "given up: HTTP 307" in caplog.text
    assert "left undelivered: 2" in caplog.text


@pytest.mark.virtual_time
async def test_a_long_outage_is_waited_out_and_costs_endings_first(monkeypatch):
    async def post(name, body):
        now = anyio.current_time() - began
        attempts.append((name, now))
        if now < 3_600:
            return Failure("HTTP 429", retry_after=30 * (len(attempts) == 1))
        return Failure("HTTP 500") if name == "ended 9" else delivered.append(name)

    monkeypatch.setattr("outlay.notifications.outbox.MOST_NOTICES", 4)
    outbox, attempts, delivered, began = Outbox(post), [], [], anyio.current_time()
    for number in range(10):
        outbox.add(Notice(f"ended {number}", "run.ended", b""))
        if number in (1, 5):
            outbox.add(Notice(f"asks {number}", "approval.requested", b""))
    async with task_group() as group:
        group.start_soon(outbox.keep_sending)
        await anyio.sleep(3 * 86_400)
        group.cancel_scope.cancel()
    assert sorted(delivered) == ["asks 1", "asks 5", "ended 8"]
    assert attempts[:2] == [("asks 1", 0), ("asks 1", pytest.approx(30))]
    assert (len(attempts) < 250, 86_400 <= attempts[-1][1] <= 87_000) == (True, True)


async def test_a_bad_url_or_secret_is_refused_without_being_repeated(receiver, monkeypatch):
    starts = [
        "",
        "ftp://a/",
        "http:///",
        "http://a:99999/",
        "http://a b/",
        "http://[/",
        "http://./",
    ]
    for url in [*(start + TOKEN for start in starts), "", 7]:
        with pytest.raises(UsageError, match="URL to notify") as refusal:
            Supervisor(notify=url)
        assert TOKEN not in str(refusal.value)
    monkeypatch.setenv("OUTLAY_WEBHOOK_SECRET", TOKEN)
    with pytest.raises(UsageError, match="OUTLAY_WEBHOOK_SECRET must be"):
        async with supervising(ScriptedModel(), notify=receiver.url):
            pass


def test_the_commands_sign_by_default_and_keep_the_url_to_themselves(outlay, receiver, monkeypatch):
    monkeypatch.delenv("OUTLAY_WEBHOOK_SECRET")
    monkeypatch.setenv("OUTLAY_PRIVATE_FILES", "")  # So that it is put back.
    monkeypatch.setattr("outlay.cli.execution.quiet_logs", lambda: None)
    (outlay.workspace / "own.toml").write_text(f'notify = "{receiver.url}"')
    steps = [call("read_file", path="own.toml"), call("write_file", path="a", content=""), "Done."]
    model = outlay.serve(ScriptedModel(steps))
    flags = "--config", "own.toml", "--no-plan", "--no-verify", "--autonomy", "ask"
    assert outlay("run", "Do it.", *flags).code == 4
    secret = outlay("notify-secret").out.strip()
    monkeypatch.setenv("OUTLAY_WEBHOOK_URL", receiver.url)
    monkeypatch.setenv("OUTLAY_WEBHOOK_SECRET", secret)
    outlay("approve", receiver.verified(secret)[0]["data"]["approval"], "--reason", "Just once.")
    assert (outlay("resume").code, "Just once." in str(model.requests[-1].messages)) == (0, True)
    variables = outlay("exec", "--", "env").out
    kinds = [post["type"] for post in receiver.verified(secret)]
    assert kinds == ["approval.requested", "run.ended", "run.ended"]
    assert ("PATH=" in variables, "OUTLAY_WEBHOOK" in variables) == (True, False)
    assert "notify =" not in str(model.requests[-1].messages)
    home = Path(os.environ["OUTLAY_HOME"])
    assert (home / "webhook.key").stat().st_mode & 0o777 == 0o600
    assert not [f for f in home.rglob("*") if f.is_file() and TOKEN.encode() in f.read_bytes()]
