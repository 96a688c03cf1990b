"""Credentials and TLS."""

import base64
import json
import os
import traceback

import nkeys
import pytest

from outlay import FILE_TOOLS, Nats, Supervisor, UsageError
from outlay.cli.nats import nats_in
from outlay.cluster.connection import Connection
from outlay.testing import ScriptedModel, call
from outlay_workers.sandbox.environment import environment
from support.cluster_rig import Server, hosting, supervising
from support.programs import certify

pytestmark = pytest.mark.slow

SECRET = "s3cr@t/,word"
ENCODED = "s3cr%40t%2F%2Cword"


async def refusal(settings):
    with pytest.raises(UsageError) as raised:
        async with Connection(settings):
            pass
    return "".join(traceback.format_exception(raised.value))


async def works(settings, folder):
    model = ScriptedModel([call("echo", text="hello"), "Done."])
    async with hosting(settings, folder), supervising(model, settings, folder) as supervisor:
        await supervisor.run("Go.")
    return model.requests[1].last_results[0]["data"] == "hello"


@pytest.mark.parametrize(
    ("config", "login"),
    [(f'user: ann, password: "{SECRET}"', f"ann:{ENCODED}"), (f'token: "{SECRET}"', ENCODED)],
)
async def test_credentials_in_a_url_work_and_go_nowhere(
    config, login, tmp_path, monkeypatch, caplog
):
    caplog.set_level("DEBUG")
    model = ScriptedModel([call("environment"), "Done."])
    with Server(tmp_path, f"authorization {{ {config} }}") as server:
        url = server.url.replace("//", f"//{login}@")
        for name, value in [("OUTLAY_NATS", url), ("APP_BUS", url), ("APP_WORD", SECRET)]:
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("APP_COLOUR", "blue")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "scripted")
        async with (
            hosting(url, tmp_path),
            supervising(model, url, tmp_path, journal=tmp_path / "journal.db") as supervisor,
        ):
            result = await supervisor.run("Go.")
            saved = (await supervisor.journal.state(result.run_id)).settings.nats
        wrong = await refusal(Nats(url.replace("word", "wordy")))
        resumed_bare = await refusal(nats_in({}, saved))
    gone = await refusal(Nats(url))

    seen = model.requests[1].last_results[0]["data"]
    assert seen["APP_COLOUR"] == "blue"
    assert "ANTHROPIC_API_KEY" not in seen
    assert "OUTLAY_NATS" not in environment([], sandboxed=False)
    assert "give --nats with the right credentials" in wrong
    assert "give --nats with the right credentials" in resumed_bare
    assert f"Can't reach NATS at {server.url}" in gone
    journal = b"".join(path.read_bytes() for path in tmp_path.glob("journal.db*") if path.is_file())
    assert server.url.encode() in journal
    assert "s3cr" not in f"{seen}{journal}{wrong}{gone}{caplog.text}{Nats(url)!r}"


@pytest.mark.parametrize(
    "url",
    ["http://a:s3cr@b", "nats://a:s3cr/t@b", "nats://a:s3cr,t@b", "s3cr,t@b", "a:1,s3cr@b", ""],
)
def test_a_bad_url_is_refused_and_not_repeated(url):
    with pytest.raises(UsageError) as raised:
        Supervisor(nats=url)
    assert "s3cr" not in "".join(traceback.format_exception(raised.value))


def test_a_url_as_people_type_it():
    settings = Nats(" ann:pw@one, tls://[::1]:5/ ")
    assert settings.address == "nats://one:4222,tls://[::1]:5"
    assert settings.login == ("ann", "pw", None)


async def test_tls_with_a_client_certificate(tmp_path):
    (ca, _), (cert, key) = certify("server", tmp_path), certify("client", tmp_path)
    config = (
        "tls { cert_file: server.pem, key_file: server.key, ca_file: client.pem, verify: true }"
    )
    with Server(tmp_path, config) as server:
        assert await works(Nats(server.url, ca=ca, cert=cert, key=key), tmp_path)
        assert "certificate verify failed" in await refusal(Nats(server.url, cert=cert, key=key))
        assert "--nats-cert" in await refusal(Nats(server.url, ca=ca))
        assert "can't be loaded" in await refusal(Nats(server.url, ca=key))
        assert "There is no file" in await refusal(Nats(server.url, ca=tmp_path / "none.pem"))


async def test_tls_that_was_asked_for_is_never_dropped(tmp_path):
    with Server(tmp_path) as server:
        assert "secure connection" in await refusal(Nats(server.url.replace("nats:", "tls:")))


def key_pair(prefix):
    seed = nkeys.encode_seed(os.urandom(32), prefix)
    pair = nkeys.from_seed(seed)
    return pair, pair.public_key.decode(), seed.decode()


def jwt(issuer, subject, **claims):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer[1], "sub": subject[1], "nats": {"version": 2, **claims}}
    parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, body)
    signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
    return (signed + b"." + encode(issuer[0].sign(signed))).decode()


async def test_a_creds_file_works_and_tools_cannot_read_it(tmp_path):
    operator, user = key_pair(nkeys.PREFIX_BYTE_OPERATOR), key_pair(nkeys.PREFIX_BYTE_USER)
    account, system = key_pair(nkeys.PREFIX_BYTE_ACCOUNT), key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
    unlimited = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = unlimited | dict.fromkeys(["conn", "disk_storage", "streams", "consumer"], -1)
    config = f"""
        operator: {jwt(operator, operator, type="operator")}
        system_account: {system[1]}
        resolver: MEMORY
        resolver_preload {{
            {account[1]}: {jwt(operator, account, type="account", limits=limits)}
            {system[1]}: {jwt(operator, system, type="account")}
        }}"""
    (creds := tmp_path / "login.txt").write_text(
        f"-----BEGIN NATS USER JWT-----\n{jwt(account, user, type='user', **unlimited)}\n"
        "------END NATS USER JWT------\n\n"
        f"-----BEGIN USER NKEY SEED-----\n{user[2]}\n------END USER NKEY SEED------\n",
        encoding="utf-8-sig",
        newline="\r\n",
    )
    model = ScriptedModel([call("read_file", path="login.txt"), "Done."])
    with Server(tmp_path, config) as server:
        settings = Nats(server.url, creds=creds)
        async with (
            hosting(settings, tmp_path, FILE_TOOLS),
            supervising(model, settings, tmp_path, FILE_TOOLS) as supervisor,
        ):
            await supervisor.run("Go.")
        assert "--nats-creds" in await refusal(Nats(server.url))
        assert "can't be read as" in await refusal(Nats(server.url, creds=tmp_path / "nats.conf"))
    assert "may hold secrets" in model.requests[1].last_results[0]["error_message"]


async def test_an_nkey_seed_works(tmp_path):
    _, public, seed = key_pair(nkeys.PREFIX_BYTE_USER)
    (tmp_path / "user.nk").write_text(f"{seed}\n")
    with Server(tmp_path, f"authorization {{ users: [{{ nkey: {public} }}] }}") as server:
        assert await works(Nats(server.url, creds=tmp_path / "user.nk"), tmp_path)


async def test_a_server_without_jetstream_is_named(tmp_path):
    with Server(tmp_path, "accounts { A { users: [{ user: a, password: b }] } }") as server:
        assert "with -js" in await refusal(Nats(server.url.replace("//", "//a:b@")))
