"""Everything that a service sends to the broker."""

import asyncio
import logging
from contextlib import suppress
from datetime import datetime
from typing import NoReturn, Self, cast

import aiormq
from aio_pika import DeliveryMode
from aio_pika.abc import AbstractChannel
from aiormq.exceptions import DeliveryError
from msgspec import Struct
from pamqp.commands import Basic

from handrail.bus.connection import (
    QUEUES,
    TIMEOUT,
    Broker,
    BrokerUnavailable,
    ReconnectingConnection,
)
from handrail.bus.inbox import AmqpMessage
from handrail.util.json import encode
from handrail.util.text import shorten

log = logging.getLogger(__name__)

CONNECTING = 1.0  # A worker that has just started can finish a task before it is connected.


class QueueRefused(BrokerUnavailable):
    """The broker is up, but a queue did not take a message, most likely because it is full.

    Any other queue that the message was routed to has it.
    """


class RejectedCopy(Struct, frozen=True):
    """A message for the queue `rejected`, in a form that can be stored."""

    body: bytes
    headers: dict[str, str]
    correlation_id: str | None
    reply_to: str | None
    timestamp: datetime | None

    @classmethod
    def of(cls, amqp_message: AmqpMessage, reason: str, detail: str, seal: str) -> Self:
        headers = {
            "x-handrail-reason": reason,
            "x-handrail-detail": shorten(detail, 1000),
            "x-handrail-exchange": amqp_message.exchange or "",
            "x-handrail-message-id": amqp_message.message_id or "",
            "x-handrail-user": amqp_message.user_id or "",
            "x-handrail-seal": seal,
        }
        return cls(
            amqp_message.body,
            headers,
            amqp_message.correlation_id,
            amqp_message.reply_to,
            amqp_message.timestamp,
        )


class Publisher(ReconnectingConnection):
    def __init__(self, broker: Broker) -> None:
        super().__init__(broker, "publisher")
        self._channel: aiormq.Channel
        self._turns = 0
        self._has_turns = asyncio.Event()

    async def prepare(self, channel: AbstractChannel) -> None:
        self._channel = cast(aiormq.Channel, await channel.get_underlay_channel())

    async def announce(self, topic: str, body: bytes, message_id: str) -> None:
        await self._publish(self.broker.name("events"), topic, body, _json(message_id))

    async def reply(
        self, queue: str, body: bytes, message_id: str | None, correlation_id: str | None
    ) -> None:
        # Or a sender could write, through Handrail, to queues that its own user may not.
        if queue in map(self.broker.name, QUEUES):
            log.warning(
                "reply_to names %s, so no reply is sent", queue, extra={"event": "no_reply"}
            )
            return
        await self._publish("", queue, body, _json(message_id, correlation_id))

    async def keep_rejected(self, copy: RejectedCopy) -> None:
        # Under a new id, because aiormq tells returned messages apart by theirs.
        marks = _json(None, copy.correlation_id)
        marks.reply_to, marks.timestamp = copy.reply_to, copy.timestamp
        marks.headers = dict(copy.headers)
        try:
            await self._publish("", self.broker.name("rejected"), copy.body, marks, mandatory=True)
        except QueueRefused:
            raise
        except BrokerUnavailable:
            self.restart()  # Declares the queue again, in case it was deleted.
            raise

    def announce_runnable(self, count: int) -> None:
        """Tell workers that this many tasks became runnable. If that is lost, they find out."""
        if count:
            self._turns += count
            self._has_turns.set()

    async def send_wakeups(self) -> NoReturn:
        """Turns that come up while one message is under way share the next."""
        while True:
            await self._has_turns.wait()
            await self.flush_turns()

    async def flush_turns(self) -> None:
        self._has_turns.clear()
        turns, self._turns = self._turns, 0
        if turns:
            with suppress(BrokerUnavailable):
                await self._publish("", self.broker.name("work"), encode(turns), Basic.Properties())

    async def _publish(
        self,
        exchange: str,
        key: str,
        body: bytes,
        properties: Basic.Properties,
        mandatory: bool = False,
    ) -> None:
        try:
            if not self.up.is_set():
                await asyncio.wait_for(self.up.wait(), CONNECTING)
            async with asyncio.timeout(TIMEOUT):
                # The confirm is still awaited. aio-pika would also wait for the socket, under
                # a lock, and so send one message in every few turns of a busy loop.
                await self._channel.basic_publish(
                    body,
                    exchange=exchange,
                    routing_key=key,
                    properties=properties,
                    mandatory=mandatory,
                    wait=False,
                )
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if isinstance(error, DeliveryError) and isinstance(error.frame, Basic.Nack):
                raise QueueRefused(key) from error
            raise BrokerUnavailable(repr(error)) from error


def _json(message_id: str | None, correlation_id: str | None = None) -> Basic.Properties:
    return Basic.Properties(
        content_type="application/json",
        delivery_mode=DeliveryMode.PERSISTENT.value,
        message_id=message_id,
        correlation_id=correlation_id,
    )
