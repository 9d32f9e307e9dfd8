"""One task's stay on a worker: decide, commit, perform, until it ends, parks or is lost."""

import asyncio
import logging

from handrail.core import events as ev
from handrail.core.commands import Invoke, Wait, Work
from handrail.core.decide import Plan, advance, give_up, recover
from handrail.core.fold import apply_all
from handrail.runtime.commits import LeaseLost, OpenTask
from handrail.runtime.node import Node
from handrail.store import Claim, NewerFormat, patiently
from handrail.store.journal import Commit, Move, decode
from handrail.telemetry import metrics
from handrail.worker.hands import Hands

log = logging.getLogger(__name__)

FATAL_LAPSES = 5
LOOK_AGAIN_AFTER = 2_000  # When the task needs a worker that has something this one lacks.


class Run:
    def __init__(self, node: Node, hands: Hands, claim: Claim) -> None:
        self._node, self._hands = node, hands
        self.claim, self.suspect = claim, claim.suspect
        self.version = len(claim.entries)
        self._busy: dict[str, tuple[Work, asyncio.Task[None]]] = {}
        self._outcomes: list[ev.AnyEvent] = []
        self._fault: Exception | None = None
        self._news = asyncio.Event()
        self._behind = self._leaving = self._hurried = self._progressed = False

    def nudge(self) -> None:
        """Someone else has written to the journal, or taken the lease."""
        self._behind = True
        self._news.set()

    def leave(self, *, hurry: bool) -> None:
        """Start nothing new. In a hurry, wait for nothing but a write."""
        self._leaving, self._hurried = True, hurry
        self._news.set()

    async def run(self) -> None:
        claim = self.claim
        try:
            tail = decode(claim.ref, 0, claim.entries)
            task = await patiently(lambda: OpenTask.of(self._node, tail, claim.lease))
            task.watch = claim.watch
            await self._drive(task)
        except LeaseLost:
            metrics.LEASES_LOST.inc()
            await self._report_late()
        except NewerFormat as error:
            log.warning("left for a newer worker: %s", error, extra={"event": "newer_format"})
            due = self._node.now() + LOOK_AGAIN_AFTER
            parting = Commit(claim.ref, self.version, claim.lease, (), "park", "queued", due=due)
            await self._node.store.journal.commit(parting)
        except Exception:
            # The lease lapses, and in the end the task fails as one that kills its workers.
            log.exception("a task broke its run", extra={"event": "run_broke", "task": claim.ref})
        finally:
            self._cancel_all_but_writes()

    async def _drive(self, task: OpenTask) -> None:
        self._outcomes += recover(task.state, self._node.now())
        if self.claim.lapses >= FATAL_LAPSES:
            self._outcomes += give_up(task.flow, task.state, self._node.now())
            self._progressed = True
        while True:
            if self._fault:
                raise self._fault
            self._news.clear()
            behind, self._behind = self._behind, False
            if self._hurried:
                self._cancel_all_but_writes()
            outcomes = self._outcomes[:]
            plan = self._plan(task, outcomes)
            progress, self._progressed = self._progressed, False
            events = [*outcomes, *plan.events]
            if (events or behind or not plan.work) and not await _commit(
                task, events, plan, progress
            ):
                self._progressed |= progress
                continue  # Outcomes are kept, and decisions are made again.
            del self._outcomes[: len(outcomes)]
            self.version, self.suspect = task.version, self.suspect and not progress
            if not plan.work:
                return
            self._match(task, plan.work)
            await self._wait_for_news(plan.wait)

    def _plan(self, task: OpenTask, outcomes: list[ev.AnyEvent]) -> Plan:
        now = self._node.now()
        state = apply_all(task.state, outcomes)
        plan = advance(task.flow, state, now)
        new = [work for work in plan.work if work.id not in self._busy]
        lack = next(filter(None, (self._hands.lacks(task.flow, work) for work in new)), None)
        if not new or not (lack or self._leaving):
            return plan
        # No intent is recorded for work that this worker will not do.
        going_on = [work for work in plan.work if self._is_under_way(work)]
        wait = Wait(now + LOOK_AGAIN_AFTER, f"a worker that has {lack}") if lack else None
        return Plan(state, [], going_on, wait)

    def _is_under_way(self, work: Work) -> bool:
        return work.id in self._busy and not self._busy[work.id][1].done()

    def _match(self, task: OpenTask, wanted: list[Work]) -> None:
        """Start what is new, and cancel what is no longer wanted."""
        for name in self._busy.keys() - {work.id for work in wanted}:
            self._busy.pop(name)[1].cancel()
        for work in wanted:
            if work.id not in self._busy:
                self._busy[work.id] = work, asyncio.create_task(self._perform(task, work))

    async def _perform(self, task: OpenTask, work: Work) -> None:
        try:
            outcome = await self._hands.perform(task, work)
        except Exception as error:
            self._fault = error
            self._news.set()
            return
        self._outcomes.append(ev.stamp(outcome, self._node.now()))
        self._progressed = True
        self._news.set()

    async def _wait_for_news(self, wait: Wait | None) -> None:
        if wait is None or wait.until is None:
            await self._news.wait()
            return
        delay = (wait.until - self._node.now()) / 1000
        timer = asyncio.get_running_loop().call_later(delay, self._news.set)
        await self._news.wait()
        timer.cancel()

    def _cancel_all_but_writes(self) -> None:
        for name, (work, attempt) in list(self._busy.items()):
            if not (isinstance(work, Invoke) and work.call.wrote):
                attempt.cancel()
                del self._busy[name]

    async def _report_late(self) -> None:
        """The new owner cannot know how a write ended, so that is recorded even without a lease."""
        self._cancel_all_but_writes()
        await asyncio.gather(*(attempt for _, attempt in self._busy.values()))
        writes = {work.call.id for work, _ in self._busy.values() if isinstance(work, Invoke)}
        known = (ev.CallSucceeded, ev.CallFailed)
        late = [e for e in self._outcomes if isinstance(e, known) and e.call in writes]

        async def record() -> None:
            task = await OpenTask.read(self._node, self.claim.ref)
            while not await task.commit(late, "wake"):
                pass

        if late:
            await patiently(record)


async def _commit(task: OpenTask, events: list[ev.AnyEvent], plan: Plan, progress: bool) -> bool:
    wait = None if plan.work else plan.wait
    move: Move = "stay" if plan.work else "park" if wait else "wake"
    return await task.commit(events, move, after=plan.task, wait=wait, progress=progress)
