"""Runs the outbox's errands. Each channel and each webhook receiver has a queue of its own."""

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
from handrail.intervention.delivery.exclusive import HoldLost, while_held
from handrail.store import NewerFormat, StoreUnavailable
from handrail.store.deliveries import Delivery
from handrail.telemetry import spans
from handrail.util.time import Millis

log = logging.getLogger(__name__)

AT_ONCE = 32  # Of each queue.
LOOK_EVERY = 0.5
GRACE = 2.0
LONGEST_PAUSE: Millis = 60_000
LEFT_FOR: Millis = 2_000  # For a replica of a later release.


class DeliveryWorker:
    def __init__(
        self,
        app: AppContext,
        board: ChannelManager,
        http_client: HttpClient,
        public_url: str | None,
    ) -> None:
        self._app, self._board = app, board
        self._http_client, self._public_url = http_client, public_url
        self._deliveries, self._hold = app.store.deliveries, app.settings.lease
        self._running: dict[asyncio.Task[None], Delivery] = {}
        self._news, self._draining = asyncio.Event(), False

    async def listen(self) -> NoReturn:
        await self._app.store.notifications.listen_for_deliveries(self._news.set)

    async def run(self) -> NoReturn:
        while True:
            self._news.clear()
            for errand in await self._take():
                run = asyncio.create_task(self._run(errand))
                self._running[run] = errand
                run.add_done_callback(self._on_done)
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY):
                    await self._news.wait()

    async def drain(self) -> None:
        """What is cut short goes to another replica when its hold lapses."""
        self._draining = True
        if self._running:
            _, late = await asyncio.wait(self._running, timeout=GRACE)
            for run in late:
                run.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    async def _take(self) -> list[Delivery]:
        busy = Counter(errand.queue for errand in self._running.values())
        room = {queue: AT_ONCE - count for queue, count in busy.items()}
        room |= {CARD_QUEUE_PREFIX + channel: 0 for channel in self._board.left_to_leaders()}
        taken = []
        with suppress(StoreUnavailable):
            if not self._draining:
                taken = await self._deliveries.claim(AT_ONCE, room, self._hold)
        return [] if self._draining else taken  # It may have begun meanwhile.

    def _on_done(self, run: asyncio.Task[None]) -> None:
        del self._running[run]
        self._news.set()

    async def _run(self, errand: Delivery) -> None:
        move, hold = self._deliveries.update, self._hold
        with suppress(HoldLost, StoreUnavailable):
            try:
                pause = await while_held(
                    self._try(errand), lambda: move(errand, "keep", hold), hold
                )
            except NewerFormat:
                await move(errand, "leave", LEFT_FOR)
            else:
                await move(errand, "postpone" if pause else "finish", pause)

    async def _try(self, errand: Delivery) -> Millis:
        """The pause before the next attempt, or 0 if none is needed."""
        try:
            await self._perform(errand)
            return 0
        except NewerFormat:
            raise
        except Refusal:  # The task is gone.
            return 0
        except TryLater as error:
            asked = error.delay
        except StoreUnavailable:
            asked = 0
        except Exception:
            log.exception("an errand broke", extra={"event": "errand_broke", "task": errand.ref})
            asked = LONGEST_PAUSE
        longest = (
            webhooks.LONGEST_PAUSE
            if errand.queue.startswith(WEBHOOK_QUEUE_PREFIX)
            else LONGEST_PAUSE
        )
        return max(asked, min(1000 << min(errand.failures, 20), longest))

    async def _perform(self, errand: Delivery) -> None:
        app = self._app
        # Nobody is told what a failover could still take back.
        journal = await app.store.journal.read(errand.ref, replicated=True)
        task = await TaskHandle.of(app, journal)
        spans.work_for(task.state.accepted)
        if errand.queue.startswith(WEBHOOK_QUEUE_PREFIX):
            await webhooks.post_result(app, self._http_client, task, errand.failures)
        else:
            channel = errand.queue.removeprefix(CARD_QUEUE_PREFIX)
            await Cards(app, self._board, channel, self._public_url).tend(task, journal)
