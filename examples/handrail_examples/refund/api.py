"""Calls the shop at `SHOP_URL`. Every HTTP request carries the call's idempotency key."""

import os
from urllib.parse import quote

import aiohttp
from pydantic import AwareDatetime, BaseModel

from handrail import Context, ToolError, TryAgain


class Order(BaseModel):
    user_id: str
    refundable: int
    shipped: bool


class Parcel(BaseModel):
    delivered: bool
    abnormal: bool
    updated_at: AwareDatetime


class Credit(BaseModel):
    score: float


class Receipt(BaseModel):
    entry: int


class NotFound(ToolError):
    pass


async def order(ctx: Context, order_id: str) -> Order | None:
    try:
        return Order.model_validate(await _send(ctx, "GET", "orders", order_id))
    except NotFound:
        return None


async def parcel(ctx: Context, order_id: str) -> Parcel:
    return Parcel.model_validate(await _send(ctx, "GET", "parcels", order_id))


async def credit(ctx: Context, user_id: str) -> float:
    return Credit.model_validate(await _send(ctx, "GET", "customers", user_id, "credit")).score


async def hold_funds(ctx: Context, order_id: str, cents: int) -> Receipt:
    """Set the money aside."""
    return await _post(ctx, "hold", order_id, cents)


async def release_funds(ctx: Context, order_id: str, cents: int) -> Receipt:
    return await _post(ctx, "release", order_id, cents)


async def pay_refund(ctx: Context, order_id: str, cents: int) -> Receipt:
    """Pay the customer."""
    return await _post(ctx, "pay", order_id, cents)


async def find_refund(ctx: Context) -> Receipt | None:
    """The payment that was sent under this key, if it arrived."""
    try:
        return Receipt.model_validate(await _send(ctx, "GET", "ledger", ctx.idempotency_key))
    except NotFound:
        return None


async def mark_refunded(ctx: Context, order_id: str, cents: int) -> Receipt:
    """Show the order as refunded."""
    return await _post(ctx, "mark", order_id, cents)


async def send_refund_sms(ctx: Context, order_id: str, cents: int) -> Receipt:
    """Tell the customer."""
    return await _post(ctx, "sms", order_id, cents)


async def _post(ctx: Context, effect: str, order_id: str, cents: int) -> Receipt:
    reply = await _send(ctx, "POST", "orders", order_id, effect, body={"cents": cents})
    return Receipt.model_validate(reply)


async def _send(ctx: Context, method: str, *path: str, body: object = None) -> object:
    """Sends an HTTP request to the shop, and returns the JSON reply.

    Raises `ToolError` or `TryAgain` only if the request certainly had no effect. After any other
    exception, Handrail treats a write's outcome as unknown.
    """
    url = "/".join([os.environ["SHOP_URL"].rstrip("/"), *(quote(part, safe="") for part in path)])
    headers = {"Idempotency-Key": ctx.idempotency_key}
    try:
        async with aiohttp.request(method, url, json=body, headers=headers) as reply:
            if reply.status in (408, 429):
                raise TryAgain("the shop is busy")
            if 400 <= reply.status < 500:
                raise (NotFound if reply.status == 404 else ToolError)(await reply.text())
            reply.raise_for_status()
            return await reply.json()
    except aiohttp.ClientConnectorError as error:
        raise TryAgain(f"cannot reach the shop: {error}") from None
