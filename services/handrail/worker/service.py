"""Keeps a worker's slots full and its leases alive."""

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
from handrail.engine.context import AppContext
from handrail.service.lifecycle import BackgroundTask, Service
from handrail.store import Claim, StoreUnavailable
from handrail.telemetry import metrics
from handrail.util.time import Millis
from handrail.worker.dispatcher import Dispatcher
from handrail.worker.run import TaskRun

log = logging.getLogger(__name__)

LOOK_EVERY = 1.0  # Without a turn, so that a lost message costs only a delay.
CLAIM_BATCH = 100
WAIT_FOR_REDIS = 10.0  # Seconds, to hand tasks back when stopping.
RELEASE = version("handrail")


class Worker(Service):
    def __init__(self, app: AppContext, concurrency: int, grace: float) -> None:
        self.app, self._concurrency, self._grace = app, concurrency, grace
        self._dispatcher = Dispatcher(app)
        self._listener = WakeupListener(app.broker, self._on_wakeup)
        self._runs: dict[TaskRun, asyncio.Task[None]] = {}  # The semaphore: one slot each.
        self._by_ref: dict[str, TaskRun] = {}
        self._turns = 0
        self._backlog = True  # Redis may hold tasks that no turn will announce.
        self._draining = False
        self._wanted = asyncio.Event()
        self._claiming = asyncio.Lock()
        self._id, self._started_at = secrets.token_hex(8), datetime.now(UTC)
        metrics.RUNNING.set_function(lambda: len(self._runs))

    def background_tasks(self) -> list[BackgroundTask]:
        return [
            self._listener.run(),
            self._listener.sync_subscription(),
            self.app.store.redis.listen("nudges", self._on_nudge, self._nudge_all),
            self._claim_forever(),
            self._look_regularly(),
            self._renew_forever(),
            self._beat_forever(),
        ]

    def is_consuming(self) -> bool:
        return self._listener.up.is_set()

    async def drain(self) -> None:
        self._draining = True
        self._wanted.set()
        async with self._claiming:  # A claim under way brings tasks that must be handed back too.
            pass
        await self._let_runs_leave(self._grace, hurry=False)
        while self._runs:
            was_writing = any(run.is_writing for run in self._runs)
            await self._let_runs_leave(WAIT_FOR_REDIS, hurry=True)
            if self._runs and not (was_writing or self.app.store.redis.healthy):
                text = "Redis is away, so %d tasks are left until their leases lapse"
                log.warning(text, len(self._runs), extra={"event": "tasks_abandoned"})
                for task in self._runs.values():
                    task.cancel()
                return

    async def _let_runs_leave(self, seconds: float, *, hurry: bool) -> None:
        for run in self._runs:
            run.leave(hurry=hurry)
        if self._runs:
            await asyncio.wait(self._runs.values(), timeout=seconds)

    async def close(self) -> None:
        await self._beat(0)
        await self._dispatcher.close()
        await super().close()

    @property
    def _free(self) -> int:
        return 0 if self._draining else self._concurrency - len(self._runs)

    def _on_wakeup(self, count: int) -> None:
        self._turns += count
        self._wanted.set()

    def _on_nudge(self, ref: bytes) -> None:
        if run := self._by_ref.get(ref.decode()):
            run.nudge()

    def _nudge_all(self) -> None:
        for run in self._runs:
            run.nudge()

    async def _look_regularly(self) -> NoReturn:
        while True:
            self._backlog = True
            self._wanted.set()
            await asyncio.sleep(LOOK_EVERY)

    async def _claim_forever(self) -> NoReturn:
        while True:
            await self._wanted.wait()
            self._wanted.clear()
            with suppress(StoreUnavailable):
                async with self._claiming:
                    await self._fill_slots()
            if not self._free:
                # Turns that came too late for this worker are another's.
                self._listener.listen(False)
                self.app.publisher.announce_runnable(self._turns)
                self._turns, self._backlog = 0, True
            elif not self._backlog:
                self._listener.listen(True)

    async def _fill_slots(self) -> None:
        while count := min(self._free, CLAIM_BATCH, CLAIM_BATCH if self._backlog else self._turns):
            turns, self._turns, backlog, self._backlog = self._turns, 0, self._backlog, False
            alone = not any(run.suspect for run in self._runs)
            claims = await self.app.store.schedule.claim(count, self.app.settings.lease, alone)
            for claim in claims:
                self._start(claim)
            if len(claims) == count:  # Otherwise nothing is left, and the turns are spent.
                self._turns += max(turns - count, 0)
                self._backlog |= backlog

    def _start(self, claim: Claim) -> None:
        self._on_nudge(claim.ref.encode())  # An earlier run of the task has lost its lease.
        run = self._by_ref[claim.ref] = TaskRun(self.app, self._dispatcher, claim)
        self._runs[run] = asyncio.create_task(run.run())
        self._runs[run].add_done_callback(lambda _: self._on_slot_freed(run))

    def _on_slot_freed(self, run: TaskRun) -> None:
        del self._runs[run]
        if self._by_ref.get(run.claim.ref) is run:
            del self._by_ref[run.claim.ref]
        self._backlog |= run.claim.suspect
        if self._backlog:
            self._wanted.set()

    async def _renew_forever(self) -> NoReturn:
        length = self.app.settings.lease
        while True:
            await asyncio.sleep(length / 1000 / 4)
            runs = list(self._runs)
            leases = [(run.claim.ref, run.claim.lease) for run in runs]
            with suppress(StoreUnavailable):
                versions = await self.app.store.schedule.renew(leases, length)
                for run, stored in zip(runs, versions, strict=True):
                    if stored < 0 or stored > run.version:
                        run.nudge()

    async def _beat_forever(self) -> NoReturn:
        while True:
            await self._beat(self.app.settings.lease)
            await asyncio.sleep(self.app.settings.lease / 1000 / 4)

    async def _beat(self, lasts: Millis) -> None:
        shown = WorkerView(
            name=f"{socket.gethostname()}:{os.getpid()}",
            release=RELEASE,
            concurrency=self._concurrency,
            running=len(self._runs),
            started_at=self._started_at,
        )
        with suppress(StoreUnavailable):
            await self.app.store.fleet.beat(self._id, shown, lasts)
