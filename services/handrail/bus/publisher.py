"""Publishes events, replies, dead letters and wakeups to the broker."""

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
    TIMEOUT_SECONDS,
    Broker,
    BrokerUnavailable,
    ReconnectingConnection,
)
from handrail.bus.inbox import AmqpMessage
from handrail.util.json import encode
from handrail.util.text import shorten

log = logging.getLogger(__name__)

# How long a publish waits for the connection. A new worker can finish a task before it connects.
CONNECT_WAIT_SECONDS = 1.0


class QueueRefused(BrokerUnavailable):
    """The broker is up, but a queue did not take a message, most likely because it is full.

    Any other queue that the message was routed to did receive it.
    """


class RejectedCopy(Struct, frozen=True):
    """Holds a dead letter for the queue `rejected`, in a form that the outbox can store."""

    body: bytes
    headers: dict[str, str]
    correlation_id: str | None
    reply_to: str | None
    timestamp: datetime | None

    @classmethod
    def of(cls, amqp_message: AmqpMessage, reason: str, detail: str, signature: str) -> Self:
        headers = {
            "x-handrail-reason": reason,
            "x-handrail-detail": shorten(detail, 1000),
            "x-handrail-exchange": amqp_message.exchange or "",
            "x-handrail-message-id": amqp_message.message_id or "",
            "x-handrail-user": amqp_message.user_id or "",
            "x-handrail-seal": signature,  # See service/dead_letter_signing.py.
        }
        return cls(
            body=amqp_message.body,
            headers=headers,
            correlation_id=amqp_message.correlation_id,
            reply_to=amqp_message.reply_to,
            timestamp=amqp_message.timestamp,
        )


class Publisher(ReconnectingConnection):
    """Publishes messages and waits for the broker to confirm each one.

    The methods raise BrokerUnavailable if a message is not confirmed, except for wakeups.
    """

    def __init__(self, broker: Broker) -> None:
        super().__init__(broker, "publisher")
        self._channel: aiormq.Channel
        self._unannounced = 0  # How many runnable tasks the next wakeup will announce.
        self._has_unannounced = asyncio.Event()

    async def on_channel_open(self, channel: AbstractChannel) -> None:
        self._channel = cast(aiormq.Channel, await channel.get_underlay_channel())

    async def announce(self, topic: str, body: bytes, message_id: str) -> None:
        """Publishes a message to the `events` exchange."""
        await self._publish(self.broker.name("events"), topic, body, _json_properties(message_id))

    async def reply(
        self, queue: str, body: bytes, message_id: str | None, correlation_id: str | None
    ) -> None:
        """Sends a reply to the queue that a sender named, unless that is one of Handrail's own."""
        # A sender could otherwise use `reply_to` to write to one of Handrail's queues, although its
        # broker user has no permission to.
        if queue in map(self.broker.name, QUEUES):
            log.warning(
                "reply_to names %s, so no reply is sent", queue, extra={"event": "no_reply"}
            )
            return
        await self._publish("", queue, body, _json_properties(message_id, correlation_id))

    async def keep_rejected(self, copy: RejectedCopy) -> None:
        """Publishes a dead letter to the queue `rejected`."""
        # The copy gets a new message id, because aiormq tells returned messages apart by their ids.
        properties = _json_properties(None, copy.correlation_id)
        properties.reply_to = copy.reply_to
        properties.timestamp = copy.timestamp
        properties.headers = dict(copy.headers)
        try:
            await self._publish(
                "", self.broker.name("rejected"), copy.body, properties, mandatory=True
            )
        except QueueRefused:
            raise
        except BrokerUnavailable:
            self.restart()  # Reconnecting declares the queue again, in case it was deleted.
            raise

    def announce_runnable(self, count: int) -> None:
        """Schedules a wakeup that tells workers that `count` tasks became runnable.

        A lost wakeup only delays the tasks, because workers also poll Redis.
        """
        if count:
            self._unannounced += count
            self._has_unannounced.set()

    async def send_wakeups(self) -> NoReturn:
        """Sends the scheduled wakeups. Those scheduled during a publish share the next message."""
        while True:
            await self._has_unannounced.wait()
            await self.flush_wakeups()

    async def flush_wakeups(self) -> None:
        """Sends one wakeup for all the tasks that have not been announced yet."""
        self._has_unannounced.clear()
        count, self._unannounced = self._unannounced, 0
        if count:
            with suppress(BrokerUnavailable):
                await self._publish("", self.broker.name("work"), encode(count), Basic.Properties())

    async def _publish(
        self,
        exchange: str,
        routing_key: str,
        body: bytes,
        properties: Basic.Properties,
        mandatory: bool = False,
    ) -> None:
        try:
            if not self.up.is_set():
                await asyncio.wait_for(self.up.wait(), CONNECT_WAIT_SECONDS)
            async with asyncio.timeout(TIMEOUT_SECONDS):
                # With `wait=False`, aiormq still waits for the broker's confirm. aio-pika's publish
                # is not used, because it also waits for the socket while it holds a lock. A busy
                # event loop would then send only one message every few iterations.
                await self._channel.basic_publish(
                    body,
                    exchange=exchange,
                    routing_key=routing_key,
                    properties=properties,
                    mandatory=mandatory,
                    wait=False,
                )
        except (Exception, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            if isinstance(error, DeliveryError) and isinstance(error.frame, Basic.Nack):
                raise QueueRefused(routing_key) from error
            raise BrokerUnavailable(repr(error)) from error


def _json_properties(message_id: str | None, correlation_id: str | None = None) -> Basic.Properties:
    return Basic.Properties(
        content_type="application/json",
        delivery_mode=DeliveryMode.PERSISTENT.value,
        message_id=message_id,
        correlation_id=correlation_id,
    )
