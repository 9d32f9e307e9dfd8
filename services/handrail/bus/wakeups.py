"""A worker's ear on the work queue, whose messages each say how many tasks became runnable."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from aio_pika.abc import AbstractChannel, AbstractIncomingMessage, AbstractQueue
from pamqp.common import FieldTable

from handrail.bus.connection import TIMEOUT, Broker, ReconnectingConnection

# Turns are hints. They need no replicas, and the oldest may be dropped. Only workers declare their
# queue, because in a cluster that fails while the queue's node is down.
_HINTS: FieldTable = {"x-queue-type": "classic", "x-max-length": 1000}


class WakeupListener(ReconnectingConnection):
    """Turns need no acks, so no broker timeout or delivery limit can touch a long task."""

    def __init__(self, broker: Broker, on_wakeup: Callable[[int], None]) -> None:
        super().__init__(broker, "work")
        self._on_wakeup = on_wakeup
        self._queue: AbstractQueue | None = None
        self._consumer: str | None = None
        self._wanted = True
        self._changed = asyncio.Event()

    async def prepare(self, channel: AbstractChannel) -> None:
        self._queue = await channel.declare_queue(
            self.broker.name("work"), durable=True, arguments=_HINTS
        )
        self._consumer = None
        await self._match_wish()
        self._changed.set()

    def listen(self, wanted: bool) -> None:
        """A full worker stops listening, so that turns go to those with room."""
        if wanted != self._wanted:
            self._wanted = wanted
            self._changed.set()

    async def sync_subscription(self) -> NoReturn:
        while True:
            await self._changed.wait()
            await self.up.wait()
            self._changed.clear()
            matching = asyncio.wait_for(self._match_wish(), TIMEOUT)
            if any(await asyncio.gather(matching, return_exceptions=True)):
                self.restart()

    async def _match_wish(self) -> None:
        assert self._queue
        if self._wanted and not self._consumer:
            self._consumer = await self._queue.consume(self._on_message, no_ack=True)
        elif self._consumer and not self._wanted:
            await self._queue.cancel(self._consumer)
            self._consumer = None

    async def _on_message(self, message: AbstractIncomingMessage) -> None:
        self._on_wakeup(int(message.body) if message.body.isdigit() else 1)
