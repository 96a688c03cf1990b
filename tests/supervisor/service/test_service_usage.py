import pytest

from outlay.testing import ScriptedModel
from support.service_rig import refusal, serving

pytestmark = pytest.mark.slow


async def test_a_tenant_gets_its_own_bill_and_is_told_which_field_is_wrong(tmp_path):
    async with serving(model := ScriptedModel(), tmp_path) as site:
        await site.supervisor.run("Do it.", tenant="acme")
        labels = {"tenant": "acme", "kind": "model", "model": "claude-sonnet-5-6"}
        amounts = {"confirmed_usd": model.usd, "unconfirmed_usd": 0, "usd": model.usd}
        for query in ("by=tenant,model", "by=tenant&by=model&by=tenant&since=2020-01-01"):
            assert (await site.acme.get(f"/usage?{query}")).json() == [labels | amounts]
        assert (await site.acme.get("/usage?since=2999-01-01")).json() == []
        assert (await site.globex.get("/usage")).json() == []

        for query, accept in [("&format=csv", "*/*"), ("", "text/csv, */*;q=0.1")]:
            table = await site.acme.get(f"/usage?by=tenant{query}", headers={"Accept": accept})
            assert table.headers["content-type"] == "text/csv; charset=utf-8"
            assert table.text.splitlines() == [
                "tenant,confirmed_usd,unconfirmed_usd,usd",
                f"acme,{model.usd:.9f},0.000000000,{model.usd:.9f}",
            ]

        wrong = {"by": "day,week", "since": "monday", "format": "xml", "tenant": "acme"}
        for field, value in wrong.items():
            response = await site.globex.get("/usage", params={field: value})
            assert (refusal(response), "--" in response.text) == ((422, field), False)

        described = (await site.nobody.get("/openapi.json")).json()["paths"]["/usage"]["get"]
        assert set(described["responses"]["200"]["content"]) == {"application/json", "text/csv"}
