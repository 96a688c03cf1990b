"""Tenants named as applications name their customers."""

import unicodedata

import pytest

from outlay import Journal, Nats, UsageError
from outlay.cluster.accounts import BUCKET
from outlay.cluster.joining import join
from outlay.service.workspaces import Workspaces
from outlay.testing import ScriptedModel
from support.rig import supervising

PLAIN = ["acme", "a.b", "a.", "a_b-c"]
NAMES = [
    *PLAIN,
    *["Acme", "ACME", "a=b", "a b", "a.*.>", "_YQ==", "é", "e\u0301", "x" * 254, "𝒳" * 254],
    *["Ann.Lee+x@example.com", "ann.lee+x@example.com", "cus_NffrFeUfNV2Hib", "auth0|5f7c", "o:12"],
]


async def test_such_a_tenant_is_charged_and_has_tokens_of_its_own():
    async with supervising(ScriptedModel()) as supervisor:
        for name in NAMES:
            await supervisor.tenants.set(name, usd=5)
        await supervisor.run("Do it.", tenant=(ann := "Ann.Lee+x@example.com"))
        assert [t.name for t in await supervisor.tenants.list() if t.spent_usd] == [ann]
        tokens = supervisor.journal.tokens
        assert await tokens.tenant_of(await tokens.create(ann)) == ann


@pytest.mark.parametrize(
    "name", ["", "  ", "a\n", "a\0", "\x1b[2J", "a\u202e", "\ud800", "x" * 255, "..", "a/b", "a\\b"]
)
async def test_a_name_that_cannot_be_shown_or_is_a_path_is_refused(name):
    async with Journal(":memory:") as journal:
        with pytest.raises(UsageError, match="A tenant's name"):
            await journal.tenants.set(name)


def test_each_has_a_folder_of_its_own_on_any_disk(tmp_path):
    workspaces = Workspaces(tmp_path)
    # Among them, names that are taken from another tenant's folder.
    names = [*NAMES, "../up", workspaces.of("Acme", None).name]
    folders = [workspaces.of(name, None) for name in names]
    assert {folder.resolve().parent for folder in folders} == {workspaces.root}
    assert len({unicodedata.normalize("NFD", f.name).casefold() for f in folders}) == len(names)
    assert [folder.name for folder in folders[: len(PLAIN)]] == PLAIN


@pytest.mark.slow
async def test_each_has_a_key_of_its_own_in_nats(server):
    import nats

    async with (
        Journal(":memory:") as journal,
        join(Nats(server.url), (), 1, journal) as (_, tenants),
    ):
        caps = {name: usd for usd, name in enumerate(NAMES, 1)}
        for name, usd in caps.items():
            await tenants.set(name, usd=usd)
        assert {t.name: t.usd for t in await tenants.list()}.items() >= caps.items()
    async with await nats.connect(server.url) as client:
        keys = await (await client.jetstream().key_value(BUCKET)).keys()
    assert {"acme", "a=b", "a=", "a_b-c"} <= set(keys)
