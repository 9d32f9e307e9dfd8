"""Results leave at least once: their writer sends them at once, and a sweep sends what is left."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from msgspec import Raw

from handrail.bus import BrokerUnavailable, Publisher
from handrail.core import events as ev
from handrail.core.messages import TaskView
from handrail.core.state import TaskState
from handrail.core.values import digest
from handrail.store import Letter, Store, StoreUnavailable

SWEEP_EVERY = 1.0
SWEEP_BATCH = 200
STRIKE_OFF_AFTER = 0.02  # Letters that are sent within it share one command.
HOLD = 15_000  # Longer than a publish may take.

NEWS = (ev.TaskFinished, ev.RequestOpened, ev.RequestReminded)

# How the names of errands' queues begin. A channel or a tenant follows.
CARDS, RESULTS = "cards:", "results:"
_NO_NEWS_FOR_CARDS = (ev.CardSent, ev.Intervened, ev.ReplyRequested)


def errands_for(before: TaskState, after: TaskState, events: Sequence[ev.AnyEvent]) -> list[str]:
    """The queues in which a commit leaves an errand for the intervention service."""
    queues: list[str] = []
    if (before.asking or after.asking) and any(type(e) not in _NO_NEWS_FOR_CARDS for e in events):
        queues += {CARDS + r.via for r in (before.request, after.request) if r and r.via}
    if after.accepted.webhook and after.finished and not before.finished:
        queues.append(RESULTS + after.accepted.tenant)
    return queues


def letters_for(task: TaskState, view: TaskView, version: int) -> list[Letter]:
    run_id, body = task.accepted.run_id, Raw(view.model_dump_json())
    topic = f"{view.tenant}.{view.agent}.{view.status}"
    replies = [result_letter(task, view, address) for address in task.reply_to if view.final]
    return [*replies, Letter(digest(run_id, version), body, topic=topic)]


def result_letter(task: TaskState, view: TaskView, to: ev.ReplyAddress) -> Letter:
    body = Raw(view.model_dump_json())
    return Letter(digest(task.accepted.run_id, to), body, None, to.queue, to.correlation_id)


def letter_ids(task: TaskState, version: int) -> list[str]:
    """Those of every letter that a task can have written."""
    return [digest(task.accepted.run_id, name) for name in (*range(version), *task.reply_to)]


class Outbox:
    def __init__(self, store: Store, publisher: Publisher) -> None:
        self._store, self._publisher = store, publisher
        self._sending: set[asyncio.Task[bool]] = set()
        self._sent: list[str] = []
        self._has_sent = asyncio.Event()

    def post(self, letters: Sequence[Letter]) -> None:
        for letter in letters:
            sending = asyncio.create_task(self._send(letter))
            self._sending.add(sending)
            sending.add_done_callback(self._sending.discard)

    async def drain(self) -> None:
        if self._sending:
            await asyncio.wait(self._sending, timeout=2)
        await self._strike_off()

    async def sweep(self) -> NoReturn:
        while True:
            await self._publisher.up.wait()
            letters = []
            with suppress(StoreUnavailable):
                letters = await self._store.letters.overdue(SWEEP_BATCH, HOLD)
            sent = await asyncio.gather(*map(self._send, letters))
            await asyncio.sleep(0 if sum(sent) == SWEEP_BATCH else SWEEP_EVERY)

    async def strike_off_regularly(self) -> NoReturn:
        while True:
            await self._has_sent.wait()
            await asyncio.sleep(STRIKE_OFF_AFTER)
            await self._strike_off()

    async def _strike_off(self) -> None:
        """A letter that stays in Redis is only sent again."""
        sent, self._sent = self._sent, []
        self._has_sent.clear()
        with suppress(StoreUnavailable):
            if sent:
                await self._store.letters.sent(sent)

    async def _send(self, letter: Letter) -> bool:
        body = bytes(letter.body)
        try:
            if letter.queue is not None:
                await self._publisher.reply(letter.queue, body, letter.id, letter.correlation_id)
            elif letter.topic is not None:
                await self._publisher.announce(letter.topic, body, letter.id)
        except BrokerUnavailable:
            return False
        self._sent.append(letter.id)
        self._has_sent.set()
        return True
