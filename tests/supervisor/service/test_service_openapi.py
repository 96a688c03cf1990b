import json
import sys

import anyio
import pytest

from outlay import Budget
from outlay.testing import ScriptedModel, call
from support.service_rig import reaches, serving, start

pytestmark = pytest.mark.slow

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
    "unsupported_method",
    "ignored_auth",
]
# Made-up ids only ever get 404, so the second pass is given real ones.
REAL_IDS = '[parameters]\n"path.run_id" = "{run}"\n"path.approval_id" = "{approval}"\n'


async def schemathesis(site, folder, *flags):
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{site.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {site.tokens['acme']}", "--seed", "1"]
    command += ["--checks", ",".join(CHECKS), "--max-examples", "15", "--warnings", "off"]
    command += ["--suppress-health-check", "all", "--phases", "coverage,fuzzing", *flags]
    done = await anyio.run_process(command, cwd=folder, check=False, env={"NO_PROXY": "*"})
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


@pytest.mark.soak
async def test_schemathesis_finds_no_server_error_and_nothing_undocumented(tmp_path, caplog):
    model = ScriptedModel([call("send", text="hello"), "Sent."])
    async with serving(model, tmp_path, Budget(usd=1_000)) as site:
        run, other = await start(site.acme), await start(site.acme)
        await reaches(site.acme, run, "waiting")
        await reaches(site.acme, other, "waiting")
        await schemathesis(site, tmp_path)
        (tmp_path / "schemathesis.toml").write_text(REAL_IDS.format(run=run, approval=f"{other}-1"))
        await schemathesis(site, tmp_path, "--include-path-regex", "_id")

        assert len((await site.acme.get("/runs")).json()) > 2
        assert "run_resumed" in (await site.acme.get(f"/runs/{run}/events")).text
        assert other not in (await site.acme.get("/approvals")).text
    assert not [r for r in caplog.records if r.levelname == "ERROR" or r.name == "asyncio"]


async def test_the_document_describes_requests_from_their_types(tmp_path):
    async with serving(ScriptedModel(), tmp_path) as site:
        document = (await site.nobody.get("/openapi.json")).json()
    new_run = document["components"]["schemas"]["NewRun"]
    assert (set(new_run["properties"]), new_run["required"]) == (
        {"task", "budget", "plan", "follows", "attachments"},
        ["task"],
    )
    post = document["paths"]["/runs"]["post"]
    assert "Idempotency-Key" in json.dumps(post["parameters"])
    assert set(post["responses"]) == {"200", "201", "401", "404", "409", "413", "422", "429", "503"}
