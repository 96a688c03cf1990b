import runpy
from pathlib import Path

import pytest

from outlay import Journal
from outlay.testing import ScriptedModel, call
from support.service_rig import client, listening, reaches, start

pytestmark = pytest.mark.slow

SHOP = Path(__file__).parents[3] / "examples/fastapi_app/shop.py"


async def test_the_shops_agent_refunds_its_own_tenants_order_once_approved(tmp_path, monkeypatch):
    calls = [call("look_up_order", number=n) for n in (2, 1)] + [call("refund_order", number=1)]
    model = ScriptedModel([*calls, "Refunded the kettle."])
    async with Journal() as journal:
        token = await journal.tokens.create("default")
    with model.serve() as model_url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", model_url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "scripted")
        monkeypatch.chdir(tmp_path)
        app = runpy.run_path(str(SHOP))["create_shop"]()
        async with listening(app) as url, client(f"{url}/agent", token) as http:
            run_id = await start(http, "Refund order 1.")
            [asked] = (await reaches(http, run_id, "waiting"))["approvals"]
            assert (await http.get(f"{url}/stats")).json()["refunded"] == 0
            await http.post(f"/approvals/{asked['id']}", json={"approved": True})
            run = await reaches(http, run_id, "completed")
            assert (await http.get(f"{url}/stats")).json()["refunded"] == 1
            assert (await http.get("/")).headers["content-type"].startswith("text/html")

    assert run["result"]["answer"] == "Refunded the kettle."
    others, own = model.requests[2].results
    assert (others["error_type"], own["data"]["item"]) == ("not_found", "kettle")
