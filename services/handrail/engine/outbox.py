"""Publishes the outbox's messages to RabbitMQ, at least once each.

The replica that commits a message sends it at once. If that replica dies first, or the broker is
down, the message becomes overdue in Redis, and any replica resends it.
"""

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
from handrail.util.time import Millis

log = logging.getLogger(__name__)

RESEND_INTERVAL_SECONDS = 1.0
RESEND_BATCH = 200
# How long a replica has to resend an overdue message before another may. It is longer than a
# publish can take.
CLAIM_DURATION: Millis = 15_000
# The messages that are sent within this time are deleted from Redis with one command.
MARK_SENT_DELAY_SECONDS = 0.02

# A message that a queue refuses is sent again after a delay that doubles each time.
FIRST_DELAY: Millis = 1000
MAX_DELAY: Millis = 300_000
REPLY_ATTEMPTS = 20  # These take about an hour.
# Resending a message to the `events` exchange sends a duplicate to every subscriber that did take
# it. So there is only one retry, for the sake of a queue that refused only because its broker node
# was failing over.
EVENT_ATTEMPTS = 2


class Outbox:
    def __init__(self, store: Store, publisher: Publisher) -> None:
        self._store = store
        self._publisher = publisher
        self._sending: set[asyncio.Task[bool]] = set()
        self._sent_ids: list[str] = []  # These are sent, but not yet deleted from Redis.
        self._has_sent = asyncio.Event()

    def send_in_background(self, messages: Sequence[OutboxMessage]) -> None:
        """Starts to send messages that a commit has just stored."""
        for message in messages:
            sending = asyncio.create_task(self._send_stored(message))
            self._sending.add(sending)
            sending.add_done_callback(self._sending.discard)

    async def drain(self) -> None:
        """Waits briefly for the messages in flight. Other replicas resend any that are left."""
        if self._sending:
            await asyncio.wait(self._sending, timeout=2)
        await self._mark_sent()

    async def resend_overdue_forever(self) -> NoReturn:
        while True:
            await self._publisher.up.wait()
            messages = []
            with suppress(StoreUnavailable):
                messages = await self._store.outbox.claim_overdue(RESEND_BATCH, CLAIM_DURATION)
            answered = await asyncio.gather(*map(self._send_stored, messages))
            await asyncio.sleep(0 if sum(answered) == RESEND_BATCH else RESEND_INTERVAL_SECONDS)

    async def mark_sent_forever(self) -> NoReturn:
        while True:
            await self._has_sent.wait()
            await asyncio.sleep(MARK_SENT_DELAY_SECONDS)
            await self._mark_sent()

    async def publish(self, message: OutboxMessage) -> bool:
        """Publishes a message, or stores it for later if its queue refuses it.

        Returns False if it was stored for later, and True if it was published or dropped. Raises
        BrokerUnavailable.
        """
        body = bytes(message.body)
        try:
            if message.rejected:
                await self._publisher.keep_rejected(msgspec.json.decode(body, type=RejectedCopy))
            elif message.queue is not None:
                await self._publisher.reply(message.queue, body, message.id, message.correlation_id)
            elif message.topic is not None:
                await self._publisher.announce(message.topic, body, message.id)
        except QueueRefused:
            return not await self._postpone(replace(message, refusals=message.refusals + 1))
        return True

    async def _send_stored(self, message: OutboxMessage) -> bool:
        """Publishes a message that is in Redis, and returns whether the broker answered."""
        try:
            if await self.publish(message):
                self._sent_ids.append(message.id)
                self._has_sent.set()
        except (BrokerUnavailable, StoreUnavailable):
            return False
        return True

    async def _mark_sent(self) -> None:
        sent_ids, self._sent_ids = self._sent_ids, []
        self._has_sent.clear()
        with suppress(StoreUnavailable):  # A failure here causes only a duplicate.
            if sent_ids:
                await self._store.outbox.mark_sent(sent_ids)

    async def _postpone(self, message: OutboxMessage) -> bool:
        """Stores a refused message to be sent again. Returns False if it is dropped instead."""
        if message.rejected:
            queue, max_attempts = "the queue of rejected messages", math.inf
        elif message.queue is not None:
            queue, max_attempts = f"the reply queue {message.queue!r}", REPLY_ATTEMPTS
        else:
            queue, max_attempts = f"a queue that subscribes to {message.topic}", EVENT_ATTEMPTS
        delay = min(FIRST_DELAY << min(message.refusals - 1, 20), MAX_DELAY)
        postpone = partial(self._store.outbox.postpone, message, delay)
        if message.refusals < max_attempts and await retry_while_unavailable(postpone):
            text = f"{queue} refuses messages and may be full; they will be sent again"
            log_once_a_minute(log, logging.WARNING, "queue_refused", text)
            return True
        text = f"{queue} refuses messages and may be full; some are dropped"
        log_once_a_minute(log, logging.ERROR, "message_dropped", text)
        return False
