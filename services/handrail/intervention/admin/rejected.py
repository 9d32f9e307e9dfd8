"""Lists, resends and discards a tenant's dead letters, which are in the queue `rejected`.

A message is acked only after it has been resent or discarded, so a crash cannot lose it.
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

MAX_SCANNED = 20_000  # At most this many messages are read, counting those of all tenants.
MAX_LISTED = 1000  # This limit and the next apply to the messages of one tenant.
MAX_HELD_BYTES = 64 << 20
MAX_SHOWN_BODY = 4000
TIMEOUT_SECONDS = 25.0  # This covers a whole command, including the wait for other readers.
IDLE_SECONDS = 5.0  # A read gives up when the broker has sent nothing for this long.


@dataclass(frozen=True)
class DeadLetter:
    """A message from the queue `rejected`, whose signature shows that Handrail put it there."""

    id: str
    entrance: str  # The queue that first received it: `tasks` or `interventions`.
    received: Instant
    amqp_message: IncomingMessage


async def list_messages(app: AppContext, tenant: str) -> RejectedMessages:
    """Returns the tenant's dead letters, masked, and leaves them in the queue."""
    async with _hold_messages(app, tenant) as (letters, complete):
        return RejectedMessages(
            messages=[_describe(app, tenant, letter) for letter in letters], complete=complete
        )


async def resend_or_discard(
    app: AppContext, caller: Caller, command: RejectedOrder, resend: bool
) -> Outcomes:
    """Resends or discards the named messages, oldest first. One that is refused again is kept."""
    detail = "this tenant has no such rejected message"
    outcomes = {
        name: Outcome(id=name, applied=False, reason="unknown_message", detail=detail)
        for name in command.ids
    }
    await record(app, caller, "resend" if resend else "discard", command.comment, ids=command.ids)
    async with _hold_messages(app, caller.tenant) as (letters, _):
        for letter in (letter for letter in letters if letter.id in outcomes):
            try:
                if resend:
                    await _resend(app, letter)
            except Refusal as refusal:
                outcomes[letter.id] = Outcome(id=letter.id, **dict(refusal.verdict()))
            else:
                await letter.amqp_message.ack()
                outcomes[letter.id] = Outcome(id=letter.id, applied=True)
    return Outcomes(confirmed=True, outcomes=list(outcomes.values()))


async def _resend(app: AppContext, letter: DeadLetter) -> None:
    """Handles a message again, with its original sender and time of arrival. Raises Refusal."""
    amqp_message = letter.amqp_message
    # A message that was rejected for a header cannot be resent. The dead letter lacks the sender's
    # headers, so a task that was meant as a dry run would run for real.
    if (detail := str(amqp_message.headers.get("x-handrail-detail"))).startswith(BAD_HEADER):
        raise Refusal("invalid", detail)
    if letter.entrance == "tasks":
        # A message without an id is given one. Otherwise, a resend that crashed before its ack and
        # was repeated would create a second task.
        amqp_message.message_id = amqp_message.message_id or letter.id
        await TaskConsumer(app).handle(amqp_message)
        return
    consumer = InterventionConsumer(app)
    await consumer.send_reply(amqp_message, await consumer.handle(amqp_message, letter.received))


@asynccontextmanager
async def _hold_messages(
    app: AppContext, tenant: str
) -> AsyncIterator[tuple[list[DeadLetter], bool]]:
    """Yields the tenant's dead letters, and whether the list is complete.

    Messages that are not acked return to the queue on exit. Raises Refusal if the broker fails.
    """
    admin_store, holder = app.store.admin, secrets.token_hex(8)
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            # A message that one reader holds is invisible to others, so readers take a lock.
            while not await admin_store.hold_lock("rejected", holder, int(TIMEOUT_SECONDS * 1000)):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            async with await app.broker.connect("rejected") as connection:
                channel = await connection.channel()
                await channel.set_qos(MAX_SCANNED)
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
    # While the queue still has a consumer, the broker may not have taken back the previous reader's
    # messages. So wait, for up to `IDLE_SECONDS`, until it has none.
    for _ in range(20):
        if queue.declaration_result.consumer_count:
            await asyncio.sleep(IDLE_SECONDS / 20)
            await queue.declare()
    declared = queue.declaration_result
    arrivals: asyncio.Queue[AmqpMessage] = asyncio.Queue()
    reading = True

    async def arrive(amqp_message: AmqpMessage) -> None:
        if reading:
            arrivals.put_nowait(amqp_message)

    await queue.consume(arrive)
    waiting = declared.message_count or 0
    letters, complete = await _select_for_tenant(app, tenant, arrivals, min(waiting, MAX_SCANNED))
    reading = False
    return letters, complete and waiting <= MAX_SCANNED and not declared.consumer_count


async def _select_for_tenant(
    app: AppContext, tenant: str, arrivals: asyncio.Queue[AmqpMessage], count: int
) -> tuple[list[DeadLetter], bool]:
    """Reads `count` messages. Returns the tenant's, and whether all `count` were examined."""
    letters: list[DeadLetter] = []
    size = 0
    for _ in range(count):
        try:
            amqp_message = await asyncio.wait_for(arrivals.get(), IDLE_SECONDS)
        except TimeoutError:  # Another consumer has taken some of the messages.
            return letters, False
        assert isinstance(amqp_message, IncomingMessage)
        name = digest(amqp_message.message_id)[:12]
        verified = await dead_letter_signing.verify(app, amqp_message)
        if verified and _tenant_of(app, amqp_message) == tenant:
            amqp_message.redelivered = False
            letters.append(DeadLetter(name, *verified, amqp_message))
            size += len(amqp_message.body)
            if len(letters) == MAX_LISTED or size > MAX_HELD_BYTES:
                return letters, False
    return letters, True


def _tenant_of(app: AppContext, amqp_message: AmqpMessage) -> str | None:
    """Returns the tenant of a message's sender, or None if that cannot be told.

    The tenant that the body names counts only if it accepts messages from the sender's RabbitMQ
    user. Otherwise a sender could place a message among another tenant's dead letters.
    """
    admitting = []
    for name in app.project.tenants:
        with suppress(Refusal):
            admitting.append(app.access.by_broker(name, amqp_message.user_id).tenant)
    if len(admitting) == 1:
        return admitting[0]
    claimed = tenant_in(_parse_or_none(amqp_message.body))
    return claimed if claimed in admitting else None


def _describe(app: AppContext, tenant: str, letter: DeadLetter) -> RejectedMessage:
    """Describes a dead letter for operators, with its body masked and shortened."""
    amqp_message, headers = letter.amqp_message, letter.amqp_message.headers
    tools = app.project.of(tenant).tool_data.values()
    mask = Mask({name for tool in tools for name in tool.sensitive})
    if (body := _parse_or_none(amqp_message.body)) is None:
        # A body that is not JSON has no field names, so its sensitive parts cannot be found.
        text = amqp_message.body[: MAX_SHOWN_BODY + 1].decode(errors="backslashreplace")
        body = f"({len(amqp_message.body)} bytes that cannot be masked)" if mask else text
    mask.learn(body)
    body = mask.hide(body, payload=True)
    return RejectedMessage(
        id=letter.id,
        entrance=letter.entrance,
        rejected_at=to_datetime(letter.received),
        user=amqp_message.user_id,
        reason=str(headers.get("x-handrail-reason")),
        detail=mask.hide(str(headers.get("x-handrail-detail"))),
        body=body
        if len(text := as_text(body)) <= MAX_SHOWN_BODY
        else shorten(text, MAX_SHOWN_BODY),
    )


def _parse_or_none(body: bytes) -> Json:
    with suppress(ValueError):
        return parse(body) if len(body) <= MAX_PAYLOAD_BYTES else None
    return None
