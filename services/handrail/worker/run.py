"""One task's stay on a worker: decide, commit, perform, until it ends, parks or is lost."""

import asyncio
import logging
from contextlib import suppress

from handrail.core.decide import Plan, advance, give_up, hold_back, recover
from handrail.core.fold import apply_all
from handrail.core.model import events as ev
from handrail.core.model.commands import Invoke, Wait, Work
from handrail.engine.context import AppContext
from handrail.engine.task_handle import LeaseLost, TaskHandle
from handrail.store import Claim, NewerFormat, retry_while_unavailable
from handrail.store.journal import Move, decode
from handrail.telemetry import metrics, milestones, spans, steps
from handrail.worker.dispatcher import LOOK_AGAIN_AFTER, Dispatcher
from handrail.worker.limiter import Job

log = logging.getLogger(__name__)

FATAL_LAPSES = 5
RETRY_BROKEN_AFTER = 30_000


class TaskRun:
    def __init__(self, app: AppContext, dispatcher: Dispatcher, claim: Claim) -> None:
        self._app, self._dispatcher = app, dispatcher
        self.claim, self.suspect = claim, claim.suspect
        self.version = len(claim.entries)
        self._busy: dict[str, tuple[Work, asyncio.Task[None]]] = {}
        self._outcomes: list[ev.AnyEvent] = []
        self._fault: Exception | None = None
        self._news = asyncio.Event()
        self._behind = self._leaving = self._hurried = self._progressed = False

    @property
    def is_writing(self) -> bool:
        jobs = self._busy.values()
        return any(isinstance(w, Invoke) and w.call.wrote and not job.done() for w, job in jobs)

    def nudge(self) -> None:
        """Someone else has written to the journal, or taken the lease."""
        self._behind = True
        self._news.set()

    def leave(self, *, hurry: bool) -> None:
        """Start nothing new. In a hurry, wait for nothing but a write."""
        self._leaving, self._hurried = True, hurry
        self._news.set()

    async def run(self) -> None:
        claim, task = self.claim, None
        try:
            tail = decode(claim.ref, 0, claim.entries)
            task = await retry_while_unavailable(
                lambda: TaskHandle.of(self._app, tail, claim.lease)
            )
            spans.work_for(task.state.accepted)
            milestones.claimed(task.state, tail.events[-1].at, claim.lapses)
            task.watch, task.degraded_gates = claim.watch, claim.degraded_gates
            await self._drive(task)
        except LeaseLost:
            metrics.LEASES_LOST.inc()
            await self._report_late()
        except NewerFormat as error:
            log.warning("left for a newer worker: %s", error, extra={"event": "newer_format"})
            await self._app.store.schedule.put_back(claim, LOOK_AGAIN_AFTER)
        except Exception as error:
            log.exception("a task broke its run", extra={"event": "run_broke", "task": claim.ref})
            with suppress(Exception):  # If this fails too, the lease lapses.
                await self._set_aside(task, error)
        finally:
            self._cancel_all_but_writes()

    async def _drive(self, task: TaskHandle) -> None:
        environment = self._dispatcher.environment(task.state.accepted.tenant)
        self._outcomes += recover(task.flow, task.state, self._app.now(), environment)
        if self.claim.lapses >= FATAL_LAPSES:
            self._outcomes += give_up(task.flow, task.state, self._app.now())
            self._progressed = True
        while True:
            if self._fault:
                raise self._fault
            self._news.clear()
            behind, self._behind = self._behind, False
            if self._hurried:
                self._cancel_all_but_writes()
            await task.follow_configuration()
            outcomes, progress, self._progressed = self._outcomes[:], self._progressed, False
            plan, jobs = await self._plan(task, outcomes)
            events = [*outcomes, *plan.events]
            commits = events or task.reservations or behind or not plan.work
            if commits and not await _commit(task, events, plan, progress):
                self._progressed |= progress
                self._behind |= behind
                continue  # Outcomes are kept, and decisions are made again.
            del self._outcomes[: len(outcomes)]
            task.refusals.clear()
            self.version, self.suspect = task.version, self.suspect and not progress
            if not plan.work:
                return
            self._match(plan.work, jobs)
            await self._wait_for_news(plan.wait)

    async def _plan(
        self, task: TaskHandle, outcomes: list[ev.AnyEvent]
    ) -> tuple[Plan, dict[str, Job]]:
        """What to commit, and the jobs to start once that is done."""
        state = apply_all(task.state, outcomes)
        environment = self._dispatcher.environment(state.accepted.tenant)
        plan = advance(task.flow, state, self._app.now(), environment)
        new, jobs, wait = [work for work in plan.work if work.id not in self._busy], {}, None
        for work in () if self._leaving else new:
            job = await self._dispatcher.prepare(task, plan.task, work)
            if isinstance(job, Wait):
                wait = job
                break
            jobs[work.id] = steps.traced(job, work, plan.task)
        if len(jobs) == len(new):
            return plan, jobs
        return hold_back(plan, state, [work for work in new if work.id not in jobs], wait), jobs

    def _match(self, wanted: list[Work], jobs: dict[str, Job]) -> None:
        """Start what is new, and cancel what is no longer wanted."""
        for name in self._busy.keys() - {work.id for work in wanted}:
            self._busy.pop(name)[1].cancel()
        for work in wanted:
            if work.id in jobs:
                self._busy[work.id] = work, asyncio.create_task(self._perform(work, jobs[work.id]))

    async def _perform(self, work: Work, job: Job) -> None:
        try:
            outcome = await job()
        except Exception as error:
            self._fault = error
            self._news.set()
            return
        self._outcomes.append(ev.stamp(outcome, self._app.now()))
        # These succeed between the attempts of a write that kills each worker that tries it.
        self._progressed |= not (
            isinstance(work, Invoke) and work.call.role in ("guard", "reconcile")
        )
        self._news.set()

    async def _wait_for_news(self, wait: Wait | None) -> None:
        if wait is None or wait.until is None or wait.line:
            await self._news.wait()
            return
        delay = (wait.until - self._app.now()) / 1000
        timer = asyncio.get_running_loop().call_later(delay, self._news.set)
        await self._news.wait()
        timer.cancel()

    def _cancel_all_but_writes(self) -> None:
        for name, (work, attempt) in list(self._busy.items()):
            if not (isinstance(work, Invoke) and work.call.wrote):
                attempt.cancel()
                del self._busy[name]

    async def _set_aside(self, task: TaskHandle | None, error: Exception) -> None:
        """Let a task that met a fault in Handrail itself wait, without blaming it for a crash."""
        await self._report_late()
        if task is None:
            await self._app.store.schedule.put_back(self.claim, RETRY_BROKEN_AFTER)
            return
        reason = f"a retry after {type(error).__name__} in Handrail itself; see the worker's log"
        wait, task.reservations = Wait(self._app.now() + RETRY_BROKEN_AFTER, reason), []
        while not await task.commit([], "park", wait=wait):
            pass

    async def _report_late(self) -> None:
        """The new owner cannot know how a write ended, so that is recorded even without a lease."""
        self._cancel_all_but_writes()
        await asyncio.gather(*(attempt for _, attempt in self._busy.values()))
        writes = {work.call.id for work, _ in self._busy.values() if isinstance(work, Invoke)}
        known = (ev.CallSucceeded, ev.CallFailed)
        late = [e for e in self._outcomes if isinstance(e, known) and e.call in writes]

        async def record() -> None:
            task = await TaskHandle.read(self._app, self.claim.ref)
            while not await task.commit(late, "wake"):
                pass

        if late:
            await retry_while_unavailable(record)


async def _commit(task: TaskHandle, events: list[ev.AnyEvent], plan: Plan, progress: bool) -> bool:
    wait = None if plan.work else plan.wait
    move: Move = "stay" if plan.work else "park" if wait else "wake"
    return await task.commit(events, move, after=plan.task, wait=wait, progress=progress)
