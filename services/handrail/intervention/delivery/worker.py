"""Performs deliveries, with retries. Each channel and each webhook receiver has its own queue."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from typing import NoReturn

from handrail.api.messages import Refusal
from handrail.channels import TryLater
from handrail.engine.context import AppContext
from handrail.engine.outgoing import CARD_QUEUE_PREFIX, WEBHOOK_QUEUE_PREFIX
from handrail.engine.task_handle import TaskHandle
from handrail.http_client import HttpClient
from handrail.intervention.delivery import webhooks
from handrail.intervention.delivery.cards import Cards
from handrail.intervention.delivery.channel_manager import ChannelManager
from handrail.intervention.delivery.exclusive import LockLost, while_held
from handrail.store import NewerFormat, StoreUnavailable
from handrail.store.deliveries import Delivery
from handrail.telemetry import spans
from handrail.util.time import Millis

log = logging.getLogger(__name__)

CONCURRENCY_PER_QUEUE = 32
POLL_SECONDS = 0.5
GRACE_SECONDS = 2.0
MAX_RETRY_DELAY: Millis = 60_000
# If a newer release wrote a task's journal, its delivery is put back for this long, so that a
# replica that can read the journal takes it.
NEWER_FORMAT_DELAY: Millis = 2_000


class DeliveryWorker:
    """Claims due deliveries from Redis, and holds a lock on each while it is being sent."""

    def __init__(
        self,
        app: AppContext,
        channels: ChannelManager,
        http_client: HttpClient,
        public_url: str | None,
    ) -> None:
        self._app, self._channels = app, channels
        self._http_client, self._public_url = http_client, public_url
        self._deliveries, self._lock_duration = app.store.deliveries, app.settings.lease
        self._running: dict[asyncio.Task[None], Delivery] = {}
        self._wake, self._draining = asyncio.Event(), False

    async def listen(self) -> NoReturn:
        """Wakes `run` whenever a delivery is queued."""
        await self._app.store.notifications.listen_for_deliveries(self._wake.set)

    async def run(self) -> NoReturn:
        while True:
            self._wake.clear()
            for delivery in await self._claim():
                run = asyncio.create_task(self._run(delivery))
                self._running[run] = delivery
                run.add_done_callback(self._on_done)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._wake.wait()

    async def drain(self) -> None:
        """Claims no more deliveries, and cancels those that outlast the grace period.

        Another replica takes over a cancelled delivery when its lock expires.
        """
        self._draining = True
        if self._running:
            _, late = await asyncio.wait(self._running, timeout=GRACE_SECONDS)
            for run in late:
                run.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    async def _claim(self) -> list[Delivery]:
        busy = Counter(delivery.queue for delivery in self._running.values())
        free_slots = {queue: CONCURRENCY_PER_QUEUE - count for queue, count in busy.items()}
        free_slots |= {CARD_QUEUE_PREFIX + channel: 0 for channel in self._channels.led_elsewhere()}
        claimed = []
        with suppress(StoreUnavailable):
            if not self._draining:
                claimed = await self._deliveries.claim(
                    CONCURRENCY_PER_QUEUE, free_slots, self._lock_duration
                )
        return [] if self._draining else claimed  # Draining may have begun during the await.

    def _on_done(self, run: asyncio.Task[None]) -> None:
        del self._running[run]
        self._wake.set()

    async def _run(self, delivery: Delivery) -> None:
        update, duration = self._deliveries.update, self._lock_duration
        with suppress(LockLost, StoreUnavailable):
            try:
                delay = await while_held(
                    self._attempt(delivery), lambda: update(delivery, "keep", duration), duration
                )
            except NewerFormat:
                await update(delivery, "leave", NEWER_FORMAT_DELAY)
            else:
                await update(delivery, "postpone" if delay else "finish", delay)

    async def _attempt(self, delivery: Delivery) -> Millis:
        """Makes one attempt. Returns the delay before the next, or 0 if none is needed."""
        try:
            await self._perform(delivery)
            return 0
        except NewerFormat:
            raise
        except Refusal:  # The task is gone.
            return 0
        except TryLater as error:
            min_delay = error.delay
        except StoreUnavailable:
            min_delay = 0
        except Exception:
            extra = {"event": "errand_broke", "task": delivery.ref}
            log.exception("a delivery failed unexpectedly", extra=extra)
            min_delay = MAX_RETRY_DELAY
        max_delay = (
            webhooks.MAX_RETRY_DELAY
            if delivery.queue.startswith(WEBHOOK_QUEUE_PREFIX)
            else MAX_RETRY_DELAY
        )
        return max(min_delay, min(1000 << min(delivery.failures, 20), max_delay))

    async def _perform(self, delivery: Delivery) -> None:
        app = self._app
        # Read only the events that the Redis replicas have, so that nobody is told of an event that
        # a failover could lose.
        journal = await app.store.journal.read(delivery.ref, replicated=True)
        task = await TaskHandle.of(app, journal)
        spans.set_current_task(task.state.accepted)
        if delivery.queue.startswith(WEBHOOK_QUEUE_PREFIX):
            await webhooks.post_result(app, self._http_client, task, delivery.failures)
        else:
            channel = delivery.queue.removeprefix(CARD_QUEUE_PREFIX)
            await Cards(app, self._channels, channel, self._public_url).sync(task, journal)
