"""Consumes the queue of tasks or of interventions."""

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
    """Passes each message of one queue to `handle`, and acks the message when `handle` returns.

    `store_fingerprint` returns a number that identifies the Redis which this replica uses.
    """

    def __init__(
        self,
        broker: Broker,
        queue_name: str,
        handle: Callable[[AmqpMessage], Awaitable[None]],
        store_fingerprint: Callable[[], Awaitable[int]],
    ) -> None:
        super().__init__(broker, queue_name)
        self._queue = broker.name(queue_name)
        self._handle = handle
        self._store_fingerprint = store_fingerprint
        self._handlers: set[asyncio.Task[None]] = set()
        self._draining = False

    async def on_connect(self, connection: AbstractConnection) -> None:
        """Raises BrokerUnavailable if a fleet with another Redis is using this namespace.

        If two such fleets shared a queue, each could run a task that was delivered twice. So each
        replica declares the queue `store` with its Redis's fingerprint as `x-max-length`. The
        broker refuses a declaration whose arguments differ from those of the existing queue. It
        deletes `store` when the queue's last consumer goes, which frees the namespace.
        """
        arguments: FieldTable = {
            "x-queue-type": "classic",
            "x-expires": 10_000,
            "x-max-length": await self._store_fingerprint(),
        }
        channel = await connection.channel()
        try:
            queue = await channel.declare_queue(
                self.broker.name("store"), durable=True, auto_delete=True, arguments=arguments
            )
        except ChannelNotFoundEntity:
            return  # The cluster node that holds `store` is down, so the check is skipped.
        except ChannelPreconditionFailed:
            raise BrokerUnavailable(
                f"services with another Redis use the namespace {self.broker.namespace!r} on it; "
                "give each Redis a HANDRAIL_NAMESPACE of its own"
            ) from None
        await queue.consume(_ignore, no_ack=True)

    async def on_channel_open(self, channel: AbstractChannel) -> None:
        channel.close_callbacks.add(self._cancel_handlers)
        await channel.set_qos(PREFETCH)
        queue = await channel.get_queue(self._queue, ensure=False)
        await queue.consume(self._on_delivery)

    async def drain(self) -> None:
        """Takes no new messages, and waits up to 5 s for the running handlers.

        The broker later gives the unacked messages to another replica.
        """
        self._draining = True
        if self._handlers:
            await asyncio.wait(self._handlers, timeout=5)

    def _cancel_handlers(self, *_: object) -> None:
        """Cancels the running handlers when the channel closes.

        The broker delivers their messages again. If the old handlers ran on, a message with no id
        would be accepted twice.
        """
        for handler in self._handlers:
            handler.cancel()

    async def _on_delivery(self, amqp_message: AmqpMessage) -> None:
        if not self._draining:
            # The handler runs in a separate task, so that `drain` can wait for it.
            handler = asyncio.create_task(self._handle_and_ack(amqp_message))
            self._handlers.add(handler)
            handler.add_done_callback(self._handlers.discard)

    async def _handle_and_ack(self, amqp_message: AmqpMessage) -> None:
        await self._handle(amqp_message)
        # If the channel has closed, the broker delivers the message again. Handlers expect that.
        with suppress(AMQPError, ChannelInvalidStateError, OSError):
            await amqp_message.ack()


async def _ignore(_: AmqpMessage) -> None:
    pass
