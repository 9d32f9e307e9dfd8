"""Finds a ticket's order, tracks its parcel, advises staff, and offers the customer a message."""

import os
from typing import Annotated, Any, Literal

import aiohttp
from pydantic import BaseModel, Field

from handrail import (
    Agent,
    Approval,
    Ask,
    Context,
    End,
    Example,
    Limits,
    Next,
    State,
    ToolError,
    Workflow,
    tool,
)

OrderId = Annotated[str, Field(pattern=r"^A-[0-9]{4}$")]
Priority = Literal["normal", "high"]


class Parcel(BaseModel):
    status: Literal["not_shipped", "on_its_way", "delivered"]
    place: str
    quiet_hours: int


class Draft(BaseModel):
    advice: Annotated[str, Field(max_length=200)]
    priority: Priority
    template_id: Literal["not_shipped", "on_its_way", "delivered", "investigating"]


class Ticket(State):
    ticket_id: Annotated[str, Field(pattern=r"^[\w-]+$")]
    text: str
    order_id: OrderId | None = None
    parcel: Parcel | None = None
    draft: Draft | None = None
    advice: str = ""
    priority: Priority = "normal"
    template_id: str = ""
    variables: dict[str, str] = Field(default_factory=dict)


async def _get(path: str) -> Any:
    async with aiohttp.request("GET", os.environ["HELPDESK_URL"].rstrip("/") + path) as reply:
        if reply.status == 404:
            raise ToolError(await reply.text())
        reply.raise_for_status()
        return await reply.json()


@tool(level="read", timeout="3s")
async def own_order(ctx: Context, order_id: OrderId) -> Next:
    # The customer's identity comes from the task. The ticket's text could claim any identity.
    if (await _get(f"/orders/{order_id}"))["customer"] != ctx.requester:
        raise ToolError("the order is not the requester's")
    return Next()


@tool(level="read", timeout="1.5s", retries=1)
async def track(order_id: OrderId) -> Next:
    return Next().set(parcel=Parcel.model_validate(await _get(f"/orders/{order_id}/parcel")))


def check(s: Ticket) -> Next:
    if s.order_id and s.order_id in s.text.upper():  # A model may make an id up.
        return Next("look")
    return Next("ask", why="the ticket names no order")


def compose(s: Ticket) -> Next:
    """Corrects the model's choice of template by the tracking data, and fills in its variables."""
    assert s.draft
    variables = {"order_id": s.order_id}
    parcel = s.parcel
    chosen = s.draft.model_dump()
    if parcel is None or (parcel.status != "delivered" and parcel.quiet_hours > 24):
        chosen |= {"template_id": "investigating", "priority": "high"}
        return Next(why="the parcel is stuck or untraceable").set(**chosen, variables=variables)
    if s.draft.template_id != "investigating":
        chosen["template_id"] = parcel.status
    return Next().set(**chosen, variables=variables | {"place": parcel.place})


extractor = Agent(
    "extractor",
    instructions="Give the order id that the ticket names, or null if it names none.",
    input="Ticket: {text}",
    limits=Limits(steps=2),
    retries=1,
    examples=[
        Example("Ticket: I paid for A-7350 on 12 May. Any news?", answer="A-7350"),
        Example("Ticket: Nothing has come and it has been 10 days.", answer=None),
    ],
)

drafter = Agent(
    "drafter",
    instructions="Advise help desk staff in one line, and choose the message for the customer.",
    input="Ticket: {text}\nParcel: {parcel}",
    limits=Limits(steps=3),
    retries=1,
    examples=[
        Example(
            'Ticket: Any news?\nParcel: {"status":"on_its_way","place":"York","quiet_hours":2}',
            answer=Draft(advice="It is moving.", priority="normal", template_id="on_its_way"),
        ),
        Example(
            'Ticket: It never came.\nParcel: {"status":"delivered","place":"Ely","quiet_hours":9}',
            answer=Draft(advice="Ask for proof.", priority="high", template_id="investigating"),
        ),
    ],
)

consent = Approval(
    approvers=["requester"],
    card="Shall we send you a message about order {order_id}?",
    expires_in="24h",
    on_expiry="reject",
    on_reject="noted",
)
handoff = End("handoff")
question = Ask("What is your order number? It looks like A-1234.", expires_in="24h")

parcel = Workflow("parcel", Ticket, version=1, one_at_a_time="{ticket_id}")
parcel.step("read", extractor.otherwise(Next("ask")), into="order_id")
parcel.step("check", check, to=["look", "ask"])
parcel.step("ask", question.otherwise(handoff), into="order_id")
parcel.step("look", [own_order.otherwise(handoff), track.otherwise(Next())])
parcel.step("draft", drafter.otherwise(handoff), into="draft", if_empty="handoff")
parcel.step("compose", compose)
parcel.step("fill", "update_ticket")
parcel.step("notify", "send_template", approval=consent)
parcel.step("done", End("answered", output=["order_id", "template_id"]))
parcel.step("noted", End("noted", output=["order_id"]))
parcel.step("handoff", handoff)
