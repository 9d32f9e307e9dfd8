"""Consumes an entrance queue, and acks each message once its handler has dealt with it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeAlias

from aio_pika.abc import AbstractChannel, AbstractConnection, AbstractIncomingMessage
from aio_pika.exceptions import (
    AMQPError,
    ChannelInvalidStateError,
    ChannelNotFoundEntity,
    ChannelPreconditionFailed,
)
from pamqp.common import FieldTable

from handrail.bus.connection import Broker, BrokerUnavailable, ReconnectingConnection

AmqpMessage: TypeAlias = AbstractIncomingMessage

PREFETCH = 256


class Inbox(ReconnectingConnection):
    def __init__(
        self,
        broker: Broker,
        entrance: str,
        handle: Callable[[AmqpMessage], Awaitable[None]],
        mark_of_store: Callable[[], Awaitable[int]],
    ) -> None:
        super().__init__(broker, entrance)
        self._queue, self._handle = broker.name(entrance), handle
        self._mark_of_store = mark_of_store
        self._handlers: set[asyncio.Task[None]] = set()
        self._draining = False

    async def greet(self, connection: AbstractConnection) -> None:
        """Two fleets on one queue, each with its own Redis, would both run a task that came twice.

        The broker refuses to declare a queue again with other arguments, and removes this one
        when its last consumer goes.
        """
        marked: FieldTable = {
            "x-queue-type": "classic",
            "x-expires": 10_000,
            "x-max-length": await self._mark_of_store(),
        }
        channel = await connection.channel()
        try:
            queue = await channel.declare_queue(
                self.broker.name("store"), durable=True, auto_delete=True, arguments=marked
            )
        except ChannelNotFoundEntity:
            return  # Its node of a cluster is down, which must not shut the entrance.
        except ChannelPreconditionFailed:
            raise BrokerUnavailable(
                f"services with another Redis use the namespace {self.broker.namespace!r} on it; "
                "give each Redis a HANDRAIL_NAMESPACE of its own"
            ) from None
        await queue.consume(_ignore, no_ack=True)

    async def prepare(self, channel: AbstractChannel) -> None:
        channel.close_callbacks.add(self._abandon)
        await channel.set_qos(PREFETCH)
        queue = await channel.get_queue(self._queue, ensure=False)
        await queue.consume(self._on_delivery)

    async def drain(self) -> None:
        """Finish what has begun. The broker gives the rest to another replica."""
        self._draining = True
        if self._handlers:
            await asyncio.wait(self._handlers, timeout=5)

    def _abandon(self, *_: object) -> None:
        """The messages in hand come again. One without an id would be taken once for each copy."""
        for handler in self._handlers:
            handler.cancel()

    async def _on_delivery(self, amqp_message: AmqpMessage) -> None:
        if not self._draining:
            # In a task of our own, which `drain` can wait for.
            handler = asyncio.create_task(self._handle_and_ack(amqp_message))
            self._handlers.add(handler)
            handler.add_done_callback(self._handlers.discard)

    async def _handle_and_ack(self, amqp_message: AmqpMessage) -> None:
        await self._handle(amqp_message)
        # If the channel has gone, the message comes again, and handlers expect that.
        with suppress(AMQPError, ChannelInvalidStateError, OSError):
            await amqp_message.ack()


async def _ignore(_: AmqpMessage) -> None:
    pass
