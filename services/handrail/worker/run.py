"""Runs one claimed task until it ends, parks or loses its lease.

Each pass of the loop decides what comes next, commits that, and starts the jobs that it needs.
"""

import asyncio
import logging
from contextlib import suppress

from handrail.core.decide import Plan, advance, give_up, recover
from handrail.core.fold import apply_all
from handrail.core.model import events as ev
from handrail.core.model.commands import Invoke, Wait, Work
from handrail.engine.context import AppContext
from handrail.engine.task_handle import LeaseLost, TaskHandle
from handrail.store import Claim, NewerFormat, retry_while_unavailable
from handrail.store.journal import Move, decode_entries
from handrail.telemetry import metrics, milestones, spans
from handrail.util.time import Millis
from handrail.worker.dispatcher import OTHER_WORKER_DELAY, Dispatcher
from handrail.worker.interfaces import Job
from handrail.worker.liveness import WorkerEnvironment

log = logging.getLogger(__name__)

# A task fails once its lease has expired this many times with no progress in between.
MAX_EXPIRED_LEASES = 5
# How long a task is parked after an exception in Handrail's own code.
RETRY_BROKEN_AFTER: Millis = 30_000


class TaskRun:
    """Drives one task for as long as this worker holds its lease."""

    def __init__(self, app: AppContext, dispatcher: Dispatcher[TaskHandle], claim: Claim) -> None:
        self._app = app
        self._dispatcher = dispatcher
        self.claim = claim
        self.suspect = claim.suspect  # The task stops being a suspect when it commits progress.
        self.version = len(claim.entries)  # The journal's version when this run last committed.
        # Jobs by work id. A job stays here after it ends, until the plan no longer has its work.
        self._jobs: dict[str, tuple[Work, asyncio.Task[None]]] = {}
        self._outcomes: list[ev.AnyEvent] = []  # The outcomes that are not yet committed.
        self._job_error: Exception | None = None
        self._changed = asyncio.Event()  # Setting this event makes the loop decide again.
        self._may_be_stale = False  # The journal or the lease may have changed in Redis.
        self._progressed = False  # The next commit resets the task's count of expired leases.
        self._leaving = False
        self._cancel_reads = False

    @property
    def is_writing(self) -> bool:
        return any(_is_write(work) and not job.done() for work, job in self._jobs.values())

    def nudge(self) -> None:
        """Makes the run check Redis, where someone may have added events or taken the lease."""
        self._may_be_stale = True
        self._changed.set()

    def leave(self, *, cancel_reads: bool) -> None:
        """Makes the run start no new job, and hand the task back when its jobs have ended.

        With `cancel_reads`, every job that is not a write is cancelled.
        """
        self._leaving = True
        self._cancel_reads = cancel_reads
        self._changed.set()

    async def run(self) -> None:
        claim = self.claim
        handle = None
        try:
            journal = decode_entries(claim.ref, 0, claim.entries)
            handle = await retry_while_unavailable(
                lambda: TaskHandle.of(self._app, journal, claim.lease)
            )
            spans.set_current_task(handle.state.accepted)
            milestones.claimed(handle.state, journal.events[-1].at, claim.expired_leases)
            handle.watch = claim.watch
            handle.degraded_gates = claim.degraded_gates
            await self._drive(handle)
        except LeaseLost:
            metrics.LEASES_LOST.inc()
            await self._record_late_writes()
        except NewerFormat as error:
            log.warning("left for a newer worker: %s", error, extra={"event": "newer_format"})
            await self._app.store.schedule.put_back(claim, OTHER_WORKER_DELAY)
        except Exception as error:
            log.exception(
                "an error in Handrail itself interrupted a task, which will be retried",
                extra={"event": "run_broke", "task": claim.ref},
            )
            with suppress(Exception):  # If parking fails too, the lease expires.
                await self._park_after_error(handle, error)
        finally:
            self._cancel_all_but_writes()

    async def _drive(self, handle: TaskHandle) -> None:
        tenant = handle.state.accepted.tenant
        environment = WorkerEnvironment(self._app.project.of(tenant))
        self._outcomes += recover(handle.flow, handle.state, self._app.now(), environment)
        if self.claim.expired_leases >= MAX_EXPIRED_LEASES:
            self._outcomes += give_up(handle.flow, handle.state, self._app.now())
            self._progressed = True
        while True:
            if self._job_error:
                raise self._job_error
            self._changed.clear()
            may_be_stale, self._may_be_stale = self._may_be_stale, False
            if self._cancel_reads:
                self._cancel_all_but_writes()
            await handle.follow_configuration()
            # Jobs may end during the awaits below. Their outcomes wait for the following commit.
            outcomes = self._outcomes[:]
            progressed, self._progressed = self._progressed, False

            state = apply_all(handle.state, outcomes)
            environment = WorkerEnvironment(self._app.project.of(tenant))
            plan = advance(handle.flow, state, self._app.now(), environment)
            plan, jobs = await self._dispatcher.prepare(
                handle, state, plan, running=self._jobs, may_start=not self._leaving
            )

            events = [*outcomes, *plan.events]
            needs_commit = events or handle.reservations or may_be_stale or not plan.work
            if needs_commit and not await _commit(handle, events, plan, progressed):
                # Someone else's events came first, or a reservation was refused. The outcomes
                # are kept, and the decisions are made again.
                self._progressed |= progressed
                self._may_be_stale |= may_be_stale
                continue
            del self._outcomes[: len(outcomes)]
            handle.refusals.clear()
            self.version = handle.version
            self.suspect = self.suspect and not progressed
            if not plan.work:
                return
            self._sync_jobs(plan.work, jobs)
            await self._wait_for_change(plan.wait)

    def _sync_jobs(self, wanted: list[Work], new_jobs: dict[str, Job]) -> None:
        """Starts the new jobs, and cancels those whose work is no longer wanted."""
        for work_id in self._jobs.keys() - {work.id for work in wanted}:
            _, job = self._jobs.pop(work_id)
            job.cancel()
        for work in wanted:
            if work.id in new_jobs:
                job = asyncio.create_task(self._perform(work, new_jobs[work.id]))
                self._jobs[work.id] = work, job

    async def _perform(self, work: Work, job: Job) -> None:
        try:
            outcome = await job()
        except Exception as error:
            self._job_error = error
            self._changed.set()
            return
        self._outcomes.append(ev.stamp(outcome, self._app.now()))
        # Guards and reconciles are not progress. If a write kills every worker that runs it, they
        # still succeed between its attempts. Counting them would reset the count of expired leases,
        # and the write would be retried for ever.
        self._progressed |= not (
            isinstance(work, Invoke) and work.call.role in ("guard", "reconcile")
        )
        self._changed.set()

    async def _wait_for_change(self, wait: Wait | None) -> None:
        """Waits until a job ends, the run is nudged or told to leave, or the wait's time comes."""
        # A wait at a gate gets no timer, because its time is only a forecast.
        if wait is None or wait.until is None or wait.gate:
            await self._changed.wait()
            return
        delay = (wait.until - self._app.now()) / 1000
        timer = asyncio.get_running_loop().call_later(delay, self._changed.set)
        await self._changed.wait()
        timer.cancel()

    def _cancel_all_but_writes(self) -> None:
        for work_id, (work, job) in list(self._jobs.items()):
            if not _is_write(work):
                job.cancel()
                del self._jobs[work_id]

    async def _park_after_error(self, handle: TaskHandle | None, error: Exception) -> None:
        """Parks a task after an error in Handrail itself, so that it does not become a suspect."""
        await self._record_late_writes()
        if handle is None:
            await self._app.store.schedule.put_back(self.claim, RETRY_BROKEN_AFTER)
            return
        reason = f"a retry after {type(error).__name__} in Handrail itself; see the worker's log"
        wait = Wait(self._app.now() + RETRY_BROKEN_AFTER, reason)
        handle.reservations = []
        while not await handle.commit([], "park", wait=wait):
            pass

    async def _record_late_writes(self) -> None:
        """Waits for the writes in flight, and commits their outcomes without using the lease.

        The task's next owner has no other way to learn how those writes ended.
        """
        self._cancel_all_but_writes()
        await asyncio.gather(*(job for _, job in self._jobs.values()))
        writes = {work.call.id for work, _ in self._jobs.values() if isinstance(work, Invoke)}
        late_outcomes = [
            outcome
            for outcome in self._outcomes
            if isinstance(outcome, ev.CallSucceeded | ev.CallFailed) and outcome.call in writes
        ]

        async def record() -> None:
            handle = await TaskHandle.read(self._app, self.claim.ref)
            while not await handle.commit(late_outcomes, "wake"):
                pass

        if late_outcomes:
            await retry_while_unavailable(record)


def _is_write(work: Work) -> bool:
    return isinstance(work, Invoke) and work.call.wrote


async def _commit(
    handle: TaskHandle, events: list[ev.AnyEvent], plan: Plan, progressed: bool
) -> bool:
    """Commits the events, and gives up the lease unless the plan has work.

    Returns False if the task must be planned again.
    """
    move: Move
    if plan.work:
        move, wait = "stay", None
    elif plan.wait:
        move, wait = "park", plan.wait
    else:  # The task has ended, or this run is leaving it to another worker.
        move, wait = "wake", None
    return await handle.commit(events, move, after=plan.task, wait=wait, progress=progressed)
