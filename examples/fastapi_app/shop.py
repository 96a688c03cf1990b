"""A shop whose agent reads, and with approval refunds, the orders that the application holds."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from fastapi import FastAPI

from outlay import Budget, NotFound, Supervisor, ToolContext, tool
from outlay.service import create_app


@dataclass
class Order:
    tenant: str
    item: str
    refunded: bool = False


def create_shop() -> FastAPI:
    orders = {1: Order("default", "kettle"), 2: Order("acme", "anvil")}

    def find(context: ToolContext, number: int) -> Order:
        # A workspace is named after its tenant. Unlike an argument, the model can't choose it.
        if (order := orders.get(number)) and order.tenant == context.workspace.name:
            return order
        raise NotFound(f"There is no order {number}.")

    @tool(effect="read", host=True)
    async def look_up_order(context: ToolContext, number: int) -> Order:
        """What was ordered, and whether it has been refunded."""
        return find(context, number)

    @tool(effect="irreversible", host=True)
    async def refund_order(context: ToolContext, number: int) -> str:
        """Give the customer their money back."""
        find(context, number).refunded = True
        return "Refunded."

    # With a name, it takes up its unfinished runs when the application starts again.
    supervisor = Supervisor(tools=[look_up_order, refund_order], name="shop", plan=False)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with supervisor:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.get("/stats")
    async def stats() -> dict[str, int]:
        return {"orders": len(orders), "refunded": sum(o.refunded for o in orders.values())}

    workspaces = Path(os.environ.get("SHOP_WORKSPACES", "workspaces"))
    app.mount("/agent", create_app(supervisor, workspaces=workspaces, max_budget=Budget(usd=0.5)))
    return app
