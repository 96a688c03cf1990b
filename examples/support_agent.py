"""A shop's support agent, in FastAPI. It needs fastapi, python-multipart, uvicorn and a Claude key.

    uvicorn --app-dir examples support_agent:app
    curl -N localhost:8000/chat -H "Authorization: Bearer ann-token" \
         -F message="My kettle came broken." -F screenshot=@kettle.png

To carry on the conversation, add -F follows=RUN, with the `run_id` from the last reply.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Form, HTTPException, Request, UploadFile
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, PositiveFloat

from outlay import (
    Budget,
    Busy,
    Conflict,
    Decision,
    Forbidden,
    NotFound,
    Run,
    Supervisor,
    ToolContext,
    UnknownRun,
    UsageError,
    Withdrawn,
    tool,
)


class User(BaseModel):
    email: str


class Order(BaseModel):
    customer: str
    item: str
    usd: float
    refunds: dict[str, float] = {}


# These stand in for your sign-in and your database.
USERS = {"ann-token": User(email="ann@example.com"), "bob-token": User(email="bob@example.com")}
ORDERS = {
    1: Order(customer="ann@example.com", item="kettle", usd=40),
    2: Order(customer="ann@example.com", item="oven", usd=600),
    3: Order(customer="bob@example.com", item="toaster", usd=30),
}


@tool(effect="read")
def look_up_order(context: ToolContext[User], number: int) -> Order:
    """What the customer ordered, and what has been refunded."""
    # The user comes from the application, so the model can't ask as someone else.
    if (order := ORDERS.get(number)) and order.customer == context.data.email:
        return order
    raise NotFound(f"This customer has no order {number}.")


@tool(effect="read", max_usd=0.05)
def track_parcel(context: ToolContext[User], number: int) -> str:
    """Ask the courier where an order is."""
    context.charge(usd=0)  # Otherwise a failure would cost max_usd.
    order = look_up_order(context, number)
    context.charge(usd=0.02)  # The courier's fee counts against the budget and the monthly cap.
    return f"The {order.item} was delivered on Monday."


@tool(effect="irreversible", ask=lambda call: call.usd > 100)
def refund(context: ToolContext[User], number: int, usd: PositiveFloat) -> str:
    """Pay back some or all of an order. Each order can be refunded once."""
    order = look_up_order(context, number)
    # A call that runs again keeps its id, so it can't pay twice.
    if order.refunds.keys() - {context.call_id} or usd > order.usd:
        raise Forbidden("The order has been refunded already, or cost less than that.")
    order.refunds[context.call_id] = usd
    return f"Refunded ${usd:.2f}."


supervisor = Supervisor(
    name="support",  # With a name, it carries a run on by itself once a refund is decided.
    instructions="You are the support agent of a kitchen shop. Be warm and brief.",
    tools=[look_up_order, track_parcel, refund],
    isolation="task",  # The tools run in this process, where the orders are.
    plan=False,
    verify=False,
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with supervisor:
        for user in USERS.values():
            await supervisor.tenants.set(user.email, usd=5, per="month")
        yield


app = FastAPI(lifespan=lifespan)


def signed_in(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> User:
    if user := USERS.get(bearer.credentials):
        return user
    raise HTTPException(401, "Sign in first.")


SignedIn = Annotated[User, Depends(signed_in)]


@app.post("/chat")
async def chat(
    user: SignedIn,
    message: Annotated[str, Form()],
    follows: Annotated[str | None, Form()] = None,
    screenshot: UploadFile | None = None,
) -> StreamingResponse:
    # Always as (name, bytes): a string alone would name a file on this server.
    files = [(screenshot.filename or "screenshot", await screenshot.read())] if screenshot else []
    # A run can follow only one of the same tenant.
    run = await supervisor.start(
        message, Budget(usd=1), tenant=user.email, context=user, follows=follows, attachments=files
    )
    return StreamingResponse(lines_of(run), media_type="application/x-ndjson")


async def lines_of(run: Run) -> AsyncIterator[str]:
    async for piece in run.text():
        yield (
            json.dumps({"clear": True} if isinstance(piece, Withdrawn) else {"text": piece}) + "\n"
        )
    result = await run.result()
    yield json.dumps({"run_id": run.id, "stop_reason": result.stop_reason}) + "\n"


@app.get("/chat/{run_id}")
async def reply(user: SignedIn, run_id: str) -> dict[str, str | None]:
    """How a run stands, as after a decision."""
    record = await supervisor.journal.record(run_id, tenant=user.email)
    result = await supervisor.journal.result(run_id)
    return {"status": record.status, "answer": result.answer if result else None}


@app.get("/approvals")
async def approvals(user: SignedIn) -> dict[str, str]:
    return {each.id: each.description for each in await supervisor.approvals(tenant=user.email)}


@app.post("/approvals/{approval}")
async def decide(
    user: SignedIn, approval: str, approved: Annotated[bool, Body(embed=True)]
) -> dict[str, str]:
    """The customer confirms a large refund. A route for your staff would leave out `tenant`."""
    return {"run_id": await supervisor.decide(approval, Decision(approved), tenant=user.email)}


@app.exception_handler(UsageError)
@app.exception_handler(Busy)
async def refuse(request: Request, error: Exception) -> JSONResponse:
    status = {UnknownRun: 404, Conflict: 409, Busy: 429}.get(type(error), 422)
    return JSONResponse({"detail": str(error)}, status)
