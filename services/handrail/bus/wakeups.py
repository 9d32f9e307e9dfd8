"""Receives wakeups from the work queue. Each wakeup says how many tasks became runnable."""

import asyncio
from collections.abc import Callable
from typing import NoReturn

from aio_pika.abc import AbstractChannel, AbstractIncomingMessage, AbstractQueue
from pamqp.common import FieldTable

from handrail.bus.connection import TIMEOUT_SECONDS, Broker, ReconnectingConnection

# Wakeups are only hints, so their queue is not replicated and may drop the oldest. Only workers
# declare the queue, because in a cluster the declaration fails while the queue's node is down.
_WORK_QUEUE_ARGUMENTS: FieldTable = {"x-queue-type": "classic", "x-max-length": 1000}


class WakeupListener(ReconnectingConnection):
    """Calls `on_wakeup` with the number of tasks that each wakeup announces.

    Wakeups need no ack, so the broker's timeouts and delivery limits cannot affect a long task.
    """

    def __init__(self, broker: Broker, on_wakeup: Callable[[int], None]) -> None:
        super().__init__(broker, "work")
        self._on_wakeup = on_wakeup
        self._queue: AbstractQueue | None = None
        self._consumer_tag: str | None = None
        self._wanted = True
        self._changed = asyncio.Event()

    async def on_channel_open(self, channel: AbstractChannel) -> None:
        self._queue = await channel.declare_queue(
            self.broker.name("work"), durable=True, arguments=_WORK_QUEUE_ARGUMENTS
        )
        self._consumer_tag = None
        await self._update_consumer()
        self._changed.set()

    def listen(self, wanted: bool) -> None:
        """Turns listening on or off. A worker with no free slot leaves the wakeups to others."""
        if wanted != self._wanted:
            self._wanted = wanted
            self._changed.set()

    async def sync_subscription(self) -> NoReturn:
        """Applies each change that `listen` asks for, and reconnects if that fails."""
        while True:
            await self._changed.wait()
            await self.up.wait()
            self._changed.clear()
            update = asyncio.wait_for(self._update_consumer(), TIMEOUT_SECONDS)
            if any(await asyncio.gather(update, return_exceptions=True)):
                self.restart()

    async def _update_consumer(self) -> None:
        assert self._queue
        if self._wanted and not self._consumer_tag:
            self._consumer_tag = await self._queue.consume(self._on_message, no_ack=True)
        elif self._consumer_tag and not self._wanted:
            await self._queue.cancel(self._consumer_tag)
            self._consumer_tag = None

    async def _on_message(self, message: AbstractIncomingMessage) -> None:
        self._on_wakeup(int(message.body) if message.body.isdigit() else 1)
