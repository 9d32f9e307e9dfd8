"""Results leave at least once: their writer sends them at once, and a sweep sends what is left."""

import asyncio
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from handrail.bus import BrokerUnavailable, Publisher, QueueRefused, RejectedCopy
from handrail.store import OutboxMessage, Store, StoreUnavailable, retry_while_unavailable
from handrail.telemetry.rate_limited_log import log_once_a_minute

log = logging.getLogger(__name__)

SWEEP_EVERY = 1.0
SWEEP_BATCH = 200
MARK_SENT_AFTER = 0.02  # Letters that are sent within it share one command.
HOLD = 15_000  # Longer than a publish may take.

# A letter that a queue refused is sent again after a pause that doubles.
FIRST_PAUSE, LONGEST_PAUSE = 1000, 300_000
REPLY_ATTEMPTS = 20  # About an hour.
# Each attempt at an event is a duplicate for the other subscribers. The second is for a queue
# that refused the first because its node was failing over.
EVENT_ATTEMPTS = 2


class Outbox:
    def __init__(self, store: Store, publisher: Publisher) -> None:
        self._store, self._publisher = store, publisher
        self._sending: set[asyncio.Task[bool]] = set()
        self._sent: list[str] = []
        self._has_sent = asyncio.Event()

    def post(self, letters: Sequence[OutboxMessage]) -> None:
        for letter in letters:
            sending = asyncio.create_task(self._send(letter))
            self._sending.add(sending)
            sending.add_done_callback(self._sending.discard)

    async def drain(self) -> None:
        if self._sending:
            await asyncio.wait(self._sending, timeout=2)
        await self._mark_sent()

    async def sweep(self) -> NoReturn:
        while True:
            await self._publisher.up.wait()
            letters = []
            with suppress(StoreUnavailable):
                letters = await self._store.outbox.overdue(SWEEP_BATCH, HOLD)
            sent = await asyncio.gather(*map(self._send, letters))
            await asyncio.sleep(0 if sum(sent) == SWEEP_BATCH else SWEEP_EVERY)

    async def mark_sent_regularly(self) -> NoReturn:
        while True:
            await self._has_sent.wait()
            await asyncio.sleep(MARK_SENT_AFTER)
            await self._mark_sent()

    async def _mark_sent(self) -> None:
        """A letter that stays in Redis is only sent again."""
        sent, self._sent = self._sent, []
        self._has_sent.clear()
        with suppress(StoreUnavailable):
            if sent:
                await self._store.outbox.sent(sent)

    async def deliver(self, letter: OutboxMessage) -> bool:
        """Publish a letter, or store it for later if its queue refuses it.

        Returns whether it is done with, and need not be kept. Raises BrokerUnavailable.
        """
        body = bytes(letter.body)
        try:
            if letter.rejected:
                await self._publisher.keep_rejected(msgspec.json.decode(body, type=RejectedCopy))
            elif letter.queue is not None:
                await self._publisher.reply(letter.queue, body, letter.id, letter.correlation_id)
            elif letter.topic is not None:
                await self._publisher.announce(letter.topic, body, letter.id)
        except QueueRefused:
            return not await self._postpone(replace(letter, refusals=letter.refusals + 1))
        return True

    async def _postpone(self, letter: OutboxMessage) -> bool:
        """Store a letter that was refused, and say whether it will be sent again."""
        if letter.rejected:
            queue, attempts = "the queue of rejected messages", math.inf
        elif letter.queue is not None:
            queue, attempts = f"the reply queue {letter.queue!r}", REPLY_ATTEMPTS
        else:
            queue, attempts = f"a queue that subscribes to {letter.topic}", EVENT_ATTEMPTS
        pause = min(FIRST_PAUSE << min(letter.refusals - 1, 20), LONGEST_PAUSE)
        postpone = partial(self._store.outbox.postpone, letter, pause)
        if letter.refusals < attempts and await retry_while_unavailable(postpone):
            complaint = f"{queue} refuses messages and may be full; they will be sent again"
            log_once_a_minute(log, logging.WARNING, "queue_refused", complaint)
            return True
        complaint = f"{queue} refuses messages and may be full; some are dropped"
        log_once_a_minute(log, logging.ERROR, "message_dropped", complaint)
        return False

    async def _send(self, letter: OutboxMessage) -> bool:
        """Deliver a letter of the outbox, and say whether the broker answered."""
        try:
            if await self.deliver(letter):
                self._sent.append(letter.id)
                self._has_sent.set()
        except (BrokerUnavailable, StoreUnavailable):
            return False
        return True
