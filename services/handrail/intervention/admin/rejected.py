"""Looks at, resends and discards a tenant's messages in the queue `rejected`.

A message is acked only after it has been dealt with, so whatever dies, the broker still has it.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from aio_pika import IncomingMessage
from aio_pika.abc import AbstractQueue
from aio_pika.exceptions import CONNECTION_EXCEPTIONS

from handrail.api.admin import Outcome, Outcomes, RejectedMessage, RejectedMessages, RejectedOrder
from handrail.api.messages import BAD_HEADER, Refusal, tenant_in
from handrail.bus import AmqpMessage, BrokerUnavailable
from handrail.core.masking import Mask
from handrail.engine.auth import Caller
from handrail.engine.context import AppContext
from handrail.intervention.admin.audit_log import record
from handrail.intervention.amqp import InterventionConsumer
from handrail.service import dead_letter_signing
from handrail.service.task_consumer import TaskConsumer
from handrail.util.hashing import digest
from handrail.util.json import MAX_PAYLOAD_BYTES, Json, as_text, parse
from handrail.util.text import shorten
from handrail.util.time import Instant, to_datetime

DEPTH = 20_000  # Of the queue, for all tenants together.
SHOWN = 1000
HELD_BYTES = 64 << 20
LONGEST_BODY = 4000
PATIENCE = 25.0
SILENCE = 5.0


@dataclass(frozen=True)
class DeadLetter:
    id: str
    entrance: str
    received: Instant
    amqp_message: IncomingMessage


async def look(app: AppContext, tenant: str) -> RejectedMessages:
    async with _held(app, tenant) as (kept, complete):
        return RejectedMessages(
            messages=[_shown(app, tenant, one) for one in kept], complete=complete
        )


async def settle(app: AppContext, caller: Caller, order: RejectedOrder, resend: bool) -> Outcomes:
    """Oldest first. One that is refused again stays in the queue."""
    detail = "this tenant has no such rejected message"
    outcomes = {
        name: Outcome(id=name, applied=False, reason="unknown_message", detail=detail)
        for name in order.ids
    }
    await record(app, caller, "resend" if resend else "discard", order.comment, ids=order.ids)
    async with _held(app, caller.tenant) as (kept, _):
        for one in (one for one in kept if one.id in outcomes):
            try:
                if resend:
                    await _resend(app, one)
            except Refusal as refusal:
                outcomes[one.id] = Outcome(id=one.id, **dict(refusal.verdict()))
            else:
                await one.amqp_message.ack()
                outcomes[one.id] = Outcome(id=one.id, applied=True)
    return Outcomes(confirmed=True, outcomes=list(outcomes.values()))


async def _resend(app: AppContext, kept: DeadLetter) -> None:
    """It is judged as its sender's, and as of when it first came. Raises Refusal."""
    amqp_message = kept.amqp_message
    # The kept copy lacks the sender's headers, so a task meant as a dry run would run for real.
    if (detail := str(amqp_message.headers.get("x-handrail-detail"))).startswith(BAD_HEADER):
        raise Refusal("invalid", detail)
    if kept.entrance == "tasks":
        # With an id, a resend that died before its ack cannot make a second task.
        amqp_message.message_id = amqp_message.message_id or kept.id
        await TaskConsumer(app).handle(amqp_message)
        return
    entrance = InterventionConsumer(app)
    await entrance.send_reply(amqp_message, await entrance.handle(amqp_message, kept.received))


@asynccontextmanager
async def _held(app: AppContext, tenant: str) -> AsyncIterator[tuple[list[DeadLetter], bool]]:
    """The tenant's messages, and whether those are all. Raises Refusal."""
    admin_store, holder = app.store.admin, secrets.token_hex(8)
    try:
        async with asyncio.timeout(PATIENCE):
            # A message that one reader holds is invisible to another, so they take turns.
            while not await admin_store.hold_lock("rejected", holder, int(PATIENCE * 1000)):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            async with await app.broker.connect("rejected") as connection:
                channel = await connection.channel()
                await channel.set_qos(DEPTH)
                queue = await channel.get_queue(app.broker.name("rejected"))
                yield await _read(app, tenant, queue)
    except (*CONNECTION_EXCEPTIONS, BrokerUnavailable) as error:
        detail = f"the queue could not be read to the end ({error!r}); nothing is lost, try again"
        raise Refusal("unavailable", detail) from error
    finally:
        await admin_store.hold_lock("rejected", holder, 0)


async def _read(
    app: AppContext, tenant: str, queue: AbstractQueue
) -> tuple[list[DeadLetter], bool]:
    # The reader before may have gone without the broker having taken its messages back yet.
    for _ in range(20):
        if queue.declaration_result.consumer_count:
            await asyncio.sleep(SILENCE / 20)
            await queue.declare()
    found = queue.declaration_result
    arrivals: asyncio.Queue[AmqpMessage] = asyncio.Queue()
    reading = True

    async def arrive(amqp_message: AmqpMessage) -> None:
        if reading:
            arrivals.put_nowait(amqp_message)

    await queue.consume(arrive)
    waiting = found.message_count or 0
    kept, complete = await _sift(app, tenant, arrivals, min(waiting, DEPTH))
    reading = False
    return kept, complete and waiting <= DEPTH and not found.consumer_count


async def _sift(
    app: AppContext, tenant: str, arrivals: asyncio.Queue[AmqpMessage], count: int
) -> tuple[list[DeadLetter], bool]:
    kept: list[DeadLetter] = []
    size = 0
    for _ in range(count):
        try:
            amqp_message = await asyncio.wait_for(arrivals.get(), SILENCE)
        except TimeoutError:  # Someone else consumes this queue too.
            return kept, False
        assert isinstance(amqp_message, IncomingMessage)
        name = digest(amqp_message.message_id)[:12]
        sealed = await dead_letter_signing.verify(app, amqp_message)
        if sealed and _owner(app, amqp_message) == tenant:
            amqp_message.redelivered = False
            kept.append(DeadLetter(name, *sealed, amqp_message))
            size += len(amqp_message.body)
            if len(kept) == SHOWN or size > HELD_BYTES:
                return kept, False
    return kept, True


def _owner(app: AppContext, amqp_message: AmqpMessage) -> str | None:
    """The sender's tenant. A message cannot claim its way into another's view."""
    admitting = []
    for name in app.project.tenants:
        with suppress(Refusal):
            admitting.append(app.access.by_broker(name, amqp_message.user_id).tenant)
    if len(admitting) == 1:
        return admitting[0]
    claimed = tenant_in(_parsed(amqp_message.body))
    return claimed if claimed in admitting else None


def _shown(app: AppContext, tenant: str, kept: DeadLetter) -> RejectedMessage:
    amqp_message, headers = kept.amqp_message, kept.amqp_message.headers
    tools = app.project.of(tenant).tool_data.values()
    mask = Mask({name for tool in tools for name in tool.sensitive})
    if (body := _parsed(amqp_message.body)) is None:
        # Without its fields, nothing tells which part of a body is sensitive.
        text = amqp_message.body[: LONGEST_BODY + 1].decode(errors="backslashreplace")
        body = f"({len(amqp_message.body)} bytes that cannot be masked)" if mask else text
    mask.learn(body)
    body = mask.hide(body, payload=True)
    return RejectedMessage(
        id=kept.id,
        entrance=kept.entrance,
        rejected_at=to_datetime(kept.received),
        user=amqp_message.user_id,
        reason=str(headers.get("x-handrail-reason")),
        detail=mask.hide(str(headers.get("x-handrail-detail"))),
        body=body if len(text := as_text(body)) <= LONGEST_BODY else shorten(text, LONGEST_BODY),
    )


def _parsed(body: bytes) -> Json:
    with suppress(ValueError):
        return parse(body) if len(body) <= MAX_PAYLOAD_BYTES else None
    return None
