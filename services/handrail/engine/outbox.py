"""Results leave at least once: their writer sends them at once, and a sweep sends what is left."""

import asyncio
import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NoReturn

import msgspec
from msgspec import Raw
from msgspec.structs import replace
from yarl import URL

from handrail.api.responses import TaskView
from handrail.bus import BrokerUnavailable, Publisher, QueueRefused, RejectedCopy
from handrail.core.model import events as ev
from handrail.core.model.state import TaskState
from handrail.store import OutboxMessage, Store, StoreUnavailable, retry_while_unavailable
from handrail.telemetry.rate_limited_log import log_once_a_minute
from handrail.util.hashing import digest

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

NEWS = (ev.TaskFinished, ev.RequestOpened, ev.RequestReminded)

# How the names of errands' queues begin. A channel follows, or a tenant and a destination.
CARDS, RESULTS = "cards:", "results:"
_NO_NEWS_FOR_CARDS = (ev.CardSent, ev.Intervened, ev.ReplyRequested)


def deliveries_for(before: TaskState, after: TaskState, events: Sequence[ev.AnyEvent]) -> list[str]:
    """The queues in which a commit leaves an errand for the intervention service."""
    queues: list[str] = []
    if (before.asking or after.asking) and any(type(e) not in _NO_NEWS_FOR_CARDS for e in events):
        queues += {CARDS + r.via for r in (before.request, after.request) if r and r.via}
    if after.accepted.webhook and after.finished and not before.finished:
        queues.append(webhook_queue(after.accepted.tenant, after.accepted.webhook))
    return queues


def webhook_queue(tenant: str, webhook: str) -> str:
    """Name the queue of a webhook's results, so that a slow receiver delays no other.

    A path may hold a task's id, so the paths of one server share 16 queues.
    """
    url = URL(webhook)
    return f"{RESULTS}{tenant}:{digest(url.host, url.port)[:8]}{digest(url.path)[0]}"


def messages_for(task: TaskState, view: TaskView, version: int) -> list[OutboxMessage]:
    run_id, body = task.accepted.run_id, Raw(view.model_dump_json())
    topic = f"{view.tenant}.{view.agent}.{view.status}"
    replies = [result_message(task, view, address) for address in task.reply_to if view.final]
    return [*replies, OutboxMessage(digest(run_id, version), body, topic=topic)]


def result_message(task: TaskState, view: TaskView, to: ev.ReplyAddress) -> OutboxMessage:
    body = Raw(view.model_dump_json())
    return OutboxMessage(digest(task.accepted.run_id, to), body, None, to.queue, to.correlation_id)


def message_ids(task: TaskState, version: int) -> list[str]:
    """Those of every letter that a task can have written."""
    return [digest(task.accepted.run_id, name) for name in (*range(version), *task.reply_to)]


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
                letters = await self._store.letters.overdue(SWEEP_BATCH, HOLD)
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
                await self._store.letters.sent(sent)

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
        postpone = partial(self._store.letters.postpone, letter, pause)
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
