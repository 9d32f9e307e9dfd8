"""Runs the worker service, which keeps its slots full and renews its leases."""

import asyncio
import logging
import os
import secrets
import socket
from contextlib import suppress
from datetime import UTC, datetime
from importlib.metadata import version
from typing import NoReturn

from handrail.api.overview import WorkerView
from handrail.bus import WakeupListener
from handrail.core.model.events import Exchange
from handrail.engine.context import AppContext
from handrail.engine.task_handle import TaskHandle
from handrail.service.lifecycle import BackgroundTask, Service
from handrail.store import Claim, StoreUnavailable, retry_while_unavailable
from handrail.telemetry import metrics
from handrail.util.time import Millis
from handrail.worker.cache import RedisReadCache
from handrail.worker.dispatcher import Dispatcher
from handrail.worker.draft import RedisDrafts
from handrail.worker.limiter import Limiter
from handrail.worker.run import TaskRun

log = logging.getLogger(__name__)

# The worker also looks for tasks without a wakeup, so that a lost wakeup causes only a delay.
POLL_INTERVAL_SECONDS = 1.0
CLAIM_BATCH = 100
# How many seconds a stopping worker waits for Redis to take its tasks back.
WAIT_FOR_REDIS = 10.0
RELEASE = version("handrail")


class Worker(Service):
    """Claims up to `concurrency` tasks at a time, and runs each in a `TaskRun`."""

    def __init__(self, app: AppContext, concurrency: int, grace: float) -> None:
        """`grace` is how many seconds a stopping worker lets reads and model requests go on."""
        self.app = app
        self._concurrency = concurrency
        self._grace = grace
        self._dispatcher = _make_dispatcher(app)
        self._listener = WakeupListener(app.broker, self._on_wakeup)
        self._runs: dict[TaskRun, asyncio.Task[None]] = {}  # Each run takes one slot.
        self._by_ref: dict[str, TaskRun] = {}
        self._announced = 0  # How many tasks the wakeups have announced that are not yet claimed.
        self._backlog = True  # Redis may hold runnable tasks that no wakeup will announce.
        self._draining = False
        self._should_claim = asyncio.Event()
        self._claiming = asyncio.Lock()
        self._id = secrets.token_hex(8)
        self._started_at = datetime.now(UTC)
        metrics.RUNNING.set_function(lambda: len(self._runs))

    def background_tasks(self) -> list[BackgroundTask]:
        return [
            self._listener.run(),
            self._listener.sync_subscription(),
            self.app.store.notifications.listen_for_nudges(self._on_nudge, self._nudge_all),
            self._claim_forever(),
            self._poll_forever(),
            self._renew_forever(),
            self._send_heartbeats(),
        ]

    def is_consuming(self) -> bool:
        return self._listener.up.is_set()

    async def drain(self) -> None:
        """Stops claiming, and hands every task back. Writes in flight are always waited for."""
        self._draining = True
        self._should_claim.set()
        async with self._claiming:  # A claim under way brings tasks that must be handed back too.
            pass
        await self._let_runs_leave(self._grace, cancel_reads=False)
        while self._runs:
            was_writing = any(run.is_writing for run in self._runs)
            await self._let_runs_leave(WAIT_FOR_REDIS, cancel_reads=True)
            if self._runs and not (was_writing or self.app.store.healthy):
                text = "Redis is unavailable, so %d tasks are left until their leases expire"
                log.warning(text, len(self._runs), extra={"event": "tasks_abandoned"})
                for task in self._runs.values():
                    task.cancel()
                return

    async def _let_runs_leave(self, seconds: float, *, cancel_reads: bool) -> None:
        for run in self._runs:
            run.leave(cancel_reads=cancel_reads)
        if self._runs:
            await asyncio.wait(self._runs.values(), timeout=seconds)

    async def close(self) -> None:
        await self._send_heartbeat(0)  # This takes the worker off the fleet's list.
        await self._dispatcher.close()
        await super().close()

    @property
    def _free_slots(self) -> int:
        return 0 if self._draining else self._concurrency - len(self._runs)

    def _on_wakeup(self, count: int) -> None:
        self._announced += count
        self._should_claim.set()

    def _on_nudge(self, ref: str) -> None:
        if run := self._by_ref.get(ref):
            run.nudge()

    def _nudge_all(self) -> None:
        for run in self._runs:
            run.nudge()

    async def _poll_forever(self) -> NoReturn:
        while True:
            self._backlog = True
            self._should_claim.set()
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    async def _claim_forever(self) -> NoReturn:
        while True:
            await self._should_claim.wait()
            self._should_claim.clear()
            with suppress(StoreUnavailable):
                async with self._claiming:
                    await self._fill_slots()
            if not self._free_slots:
                # This worker is full, so it passes its unused wakeups on to the others.
                self._listener.listen(False)
                self.app.publisher.announce_runnable(self._announced)
                self._announced = 0
                self._backlog = True
            elif not self._backlog:
                self._listener.listen(True)

    async def _fill_slots(self) -> None:
        while count := self._claim_size():
            announced, self._announced = self._announced, 0
            backlog, self._backlog = self._backlog, False
            # A worker runs one suspect at a time, so that a crash is not blamed on two of them.
            take_suspect = not any(run.suspect for run in self._runs)
            lease_length = self.app.settings.lease
            claims = await self.app.store.schedule.claim(count, lease_length, take_suspect)
            for claim in claims:
                self._start(claim)
            if len(claims) == count:  # The batch was full, so more tasks may be runnable.
                self._announced += max(announced - count, 0)
                self._backlog |= backlog

    def _claim_size(self) -> int:
        """Returns how many tasks to ask Redis for now."""
        expected = CLAIM_BATCH if self._backlog else self._announced
        return min(self._free_slots, CLAIM_BATCH, expected)

    def _start(self, claim: Claim) -> None:
        self._on_nudge(claim.ref)  # Any earlier run of this task must notice its lost lease.
        run = self._by_ref[claim.ref] = TaskRun(self.app, self._dispatcher, claim)
        self._runs[run] = asyncio.create_task(run.run())
        self._runs[run].add_done_callback(lambda _: self._on_slot_freed(run))

    def _on_slot_freed(self, run: TaskRun) -> None:
        del self._runs[run]
        if self._by_ref.get(run.claim.ref) is run:
            del self._by_ref[run.claim.ref]
        self._backlog |= run.claim.suspect  # Another suspect may be waiting for this one to end.
        if self._backlog:
            self._should_claim.set()

    async def _renew_forever(self) -> NoReturn:
        lease_length = self.app.settings.lease
        while True:
            await asyncio.sleep(lease_length / 1000 / 4)
            runs = list(self._runs)
            leases = [(run.claim.ref, run.claim.lease) for run in runs]
            with suppress(StoreUnavailable):
                versions = await self.app.store.schedule.renew(leases, lease_length)
                for run, stored_version in zip(runs, versions, strict=True):
                    # A negative version means that the lease is lost.
                    if stored_version < 0 or stored_version > run.version:
                        run.nudge()

    async def _send_heartbeats(self) -> NoReturn:
        while True:
            await self._send_heartbeat(self.app.settings.lease)
            await asyncio.sleep(self.app.settings.lease / 1000 / 4)

    async def _send_heartbeat(self, lifetime: Millis) -> None:
        """Lists this worker in the fleet's overview until `lifetime` has passed."""
        view = WorkerView(
            name=f"{socket.gethostname()}:{os.getpid()}",
            release=RELEASE,
            concurrency=self._concurrency,
            running=len(self._runs),
            started_at=self._started_at,
        )
        with suppress(StoreUnavailable):
            await self.app.store.fleet.heartbeat(self._id, view, lifetime)


def _make_dispatcher(app: AppContext) -> Dispatcher[TaskHandle]:
    async def recall(handle: TaskHandle, count: int) -> tuple[Exchange, ...]:
        return await retry_while_unavailable(
            lambda: app.store.journal.read_conversation(handle.ref, count)
        )

    return Dispatcher(
        current_project=lambda: app.project,
        now=app.now,
        limiter=Limiter(app),
        cache=RedisReadCache(app.store),
        drafts=RedisDrafts(app.store),
        recall=recall,
    )
