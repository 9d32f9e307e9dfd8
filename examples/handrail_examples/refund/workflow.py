"""Looks up the order, weighs the risk, holds the money, and pays it with or without a review."""

import os
from datetime import UTC, datetime, timedelta
from typing import Annotated

from pydantic import Field

from handrail import (
    Agent,
    Approval,
    Cache,
    Context,
    End,
    Example,
    ExampleCall,
    Limits,
    Next,
    State,
    Workflow,
    tool,
)
from handrail_examples.refund import api


class Refund(State):
    order_id: Annotated[str, Field(pattern=r"^[\w-]+$")]
    reason: str
    # Callers cannot set the fields that have a default.
    user_id: str = ""
    cents: Annotated[int, Field(ge=0)] = 0
    parcel_odd: bool = False
    credit: float | None = None
    credit_at: datetime | None = None
    advice: str = ""
    auto_approved: bool = False


@tool(level="read", timeout="3s")
async def get_order(ctx: Context, order_id: str) -> Next:
    order = await api.order(ctx, order_id)
    if order is None:
        return Next("no_order", why="there is no such order")
    if not order.refundable:
        return Next("nothing_due", why="the order has been refunded")
    route = Next("shipped" if order.shipped else "unshipped")
    return route.set(user_id=order.user_id, cents=order.refundable)


@tool(level="read", timeout="1.5s", retries=1)
async def track(ctx: Context, order_id: str) -> Next:
    parcel = await api.parcel(ctx, order_id)
    stuck = not parcel.delivered and ctx.now() - parcel.updated_at > timedelta(hours=24)
    return Next().set(parcel_odd=parcel.abnormal or stuck)


@tool(level="read", timeout="3s", retries=1, cache=Cache(fresh="15m", stale="30m", if_error="30d"))
async def get_credit(ctx: Context, user_id: str) -> Next:
    # The time is cached with the score, so that `decide` can tell whether the score is stale.
    return Next().set(credit=await api.credit(ctx, user_id), credit_at=ctx.now())


def decide(s: Refund) -> Next:
    if s.credit is None or s.credit_at is None:
        return Next("advise", why="there is no credit score")
    if datetime.now(UTC) - s.credit_at > timedelta(minutes=30):
        return Next("advise", why="the credit score is not live")
    if s.parcel_odd:
        return Next("advise", why="the parcel is stuck, damaged or untraceable")
    if s.credit < 95:
        return Next("decline", why="the credit score is too low")
    if s.credit <= 100:
        return Next("advise", why="the credit score is borderline")
    return Next("hold", why="the credit score is good").set(auto_approved=True)


adviser = Agent(
    "adviser",
    instructions="Look up the customer's refund history, then advise the reviewer in one line.",
    input="Customer's reason: {reason}\nUp for review because {why[decide]}.",
    tools=["refund_history"],
    pin=["user_id"],  # A customer's text cannot make the model fetch another customer's history.
    limits=Limits(steps=3),
    retries=1,
    examples=[
        Example(
            "Customer's reason: Wrong size\nUp for review because there is no credit score.",
            calls=[ExampleCall("refund_history", {}, {"earlier_refunds": 0})],
            answer="No earlier refunds and an ordinary reason: I would approve.",
        ),
        Example(
            "Customer's reason: Box was empty\nUp for review because the credit score is not live.",
            calls=[ExampleCall("refund_history", {}, {"earlier_refunds": 5})],
            answer="5 earlier refunds is a lot: I would reject.",
        ),
    ],
)

review = Approval(
    unless="auto_approved",
    approvers=["refunds"],
    escalate_to=["senior_refunds"],
    card="Refund of order {order_id}\nCredit score: {credit}\nWhy: {why[decide]}\nAdvice: {advice}",
    expires_in="4h",
    on_expiry="escalate",
    on_reject="decline",
    via=os.environ.get("REFUND_CHANNEL") or None,  # See the end of handrail.yaml.
)

hold = tool(api.hold_funds, idempotent=True, undo=api.release_funds)
pay = tool(api.pay_refund, level="critical", timeout="3s", reconcile=api.find_refund, final=True)
mark = tool(api.mark_refunded, idempotent=True)
notify = tool(api.send_refund_sms, on_unknown="continue")
credit = get_credit.otherwise(Next().set(credit=None))

refund = Workflow("refund", Refund, version=1, one_at_a_time="{order_id}")
refund.step("order", get_order, to=["shipped", "unshipped", "no_order", "nothing_due"])
refund.step("shipped", [track.otherwise(Next().set(parcel_odd=True)), credit], to="decide")
refund.step("unshipped", credit)
refund.step("decide", decide, to=["advise", "hold", "decline"])
refund.step("advise", adviser.otherwise(Next().set(advice="none")), into="advice")
refund.step("hold", hold)
refund.step("pay", pay, approval=review)
refund.step("mark", mark)
refund.step("notify", notify.otherwise(Next(why="the SMS failed")))
refund.step("done", End("refunded", output=["order_id", "cents"]))
refund.step("decline", End("declined", undo=True))
refund.step("no_order", End("manual_review"))
refund.step("nothing_due", End("already_refunded"))
