"""Holds calls to their tenant's quotas, budgets and pauses, and to their service's breaker."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal, TypeAlias

from handrail.config import Tenant
from handrail.config.tenants import Budget, Quota, read_rate
from handrail.core.model import events as ev
from handrail.core.model.commands import Wait
from handrail.engine.context import AppContext
from handrail.engine.task_handle import TaskHandle
from handrail.sdk import Breaker
from handrail.sdk.fields import millis
from handrail.store.gates import BreakerPolicy, BudgetCharge, Gate, Reservation, Usage, pause_gate
from handrail.telemetry import metrics
from handrail.util.time import Instant, Millis

log = logging.getLogger(__name__)

Job: TypeAlias = Callable[[], Awaitable[ev.AnyEvent]]

_NO_QUOTA = Quota()
_read_rate = cache(read_rate)
_REASONS = {
    "rate": "the rate quota of {}",
    "concurrency": "the concurrency quota of {}",
    "breaker": "{} to recover: its breaker is open",
    "reserved": "the tenant's budget, which calls in flight have reserved",
    "wait tokens": "the tenant's next token budget",
    "wait cost": "the tenant's next cost budget",
}


@dataclass(frozen=True, slots=True)
class LimitRequest:
    kind: Literal["tool", "model"]
    name: str
    breaker: Breaker
    tokens: int = 0  # At most.
    cost: float = 0
    writes: bool = False
    has_fallback: bool = False
    deadline: Instant | None = None


@dataclass(frozen=True, slots=True)
class Denied:
    why: str


BREAKER_OPEN = Denied("its breaker is open")


class Limiter:
    def __init__(self, app: AppContext) -> None:
        self._app, self._gates = app, app.store.gates
        self._settling: set[asyncio.Task[None]] = set()
        # Calls that began before a failure must count too, or a breaker would see only failures.
        self._degraded_gates: set[str] = set()

    def admit(
        self, task: TaskHandle, tenant: Tenant, work: str, demand: LimitRequest, job: Job
    ) -> Job | Wait | Denied:
        """The job, to start once the next commit has reserved for it; or what to wait for, or why
        it will not run, if the last one could not."""
        if demand.writes or demand.kind == "model":
            if isinstance(allowed := self.unless_paused(task, job, demand.writes), Wait):
                return allowed
            job = allowed
        name = f"{task.state.accepted.tenant}:{demand.kind}:{demand.name}"
        # With no limit to keep and no failure to count, a call costs Redis nothing.
        degraded_gates = name in self._degraded_gates or name.encode() in task.degraded_gates
        if gated := bool(degraded_gates or tenant.budgets or demand.name in tenant.quotas):
            for refused in task.refusals:
                if (refused.asked.work, refused.asked.gate.gate) == (work, name):
                    metrics.THROTTLED.labels(refused.why.replace(" ", "_")).inc()
                    return _turned_back(refused.why, refused.until, name, demand)
            task.reservations.append(
                Reservation(work, _gate(name, tenant, demand), demand.deadline)
            )

        async def settled() -> ev.AnyEvent:
            sent = self._app.now() if gated else 0
            try:
                outcome = await job()
            except asyncio.CancelledError:
                if gated:
                    settling = asyncio.create_task(self._settle(task, work, name, demand, sent))
                    self._settling.add(settling)
                    settling.add_done_callback(self._settling.discard)
                raise
            served = outcome.model if isinstance(outcome, ev.ModelReplied) else demand.name
            self._app.usage_stats.spent(
                task.state.accepted.tenant, demand.kind, served, *_used(demand, outcome)
            )
            if _failed(demand, outcome):
                self._degraded_gates.add(name)
            if degraded_gates or tenant.budgets or name in self._degraded_gates:
                await self._settle(task, work, name, demand, sent, outcome)
            elif gated:  # With nothing to charge or count, the outcome's commit does the rest.
                task.ended[work] = self._app.now() - sent
            return outcome

        return settled

    def unless_paused(self, task: TaskHandle, job: Job, writes: bool) -> Job | Wait:
        """For a write or a model call."""
        if wait := _pause(task):
            return wait

        async def checked() -> ev.AnyEvent:
            # The commit that came between may have been the first to tell of a pause.
            if not _pause(task):
                return await job()
            why, write = "it was paused before it was sent", task.state.unsettled_write
            if writes and write:
                return ev.CallFailed(write.id, write.attempt, why, retryable=True, charged=False)
            return ev.ModelFailed(task.state.next_turn, why, retryable=True, charged=False)

        return checked

    async def _settle(
        self,
        task: TaskHandle,
        work: str,
        gate: str,
        demand: LimitRequest,
        sent: Instant,
        outcome: ev.AnyEvent | None = None,
    ) -> None:
        breaker = demand.breaker
        breaker_policy = BreakerPolicy(
            math.floor(breaker.above * breaker.last + 1e-9), breaker.last, millis(breaker.pause)
        )
        used = Usage(self._app.now() - sent, *_used(demand, outcome))
        settled = await self._gates.settle(
            task.ref, task.lease or "", work, gate, used, _failed(demand, outcome), breaker_policy
        )
        (self._degraded_gates.add if settled.degraded_gates else self._degraded_gates.discard)(gate)
        self._app.publisher.announce_runnable(settled.runnable)
        about = {"tenant": task.state.accepted.tenant}
        if settled.opened:
            metrics.BREAKERS_OPENED.inc()
            log.warning(
                "the breaker of %s is open", demand.name, extra=about | {"event": "breaker_opened"}
            )
        for unit in (unit.decode() for unit in settled.spent):
            metrics.BUDGETS_SPENT.labels(unit).inc()
            log.warning("a budget of %s is spent", unit, extra=about | {"event": "budget_spent"})


def _pause(task: TaskHandle) -> Wait | None:
    accepted = task.state.accepted
    for agent in (None, accepted.agent) if task.degraded_gates else ():
        if (gate := pause_gate(accepted.tenant, agent)).encode() in task.degraded_gates:
            return Wait(None, f"{agent or 'its tenant'} to be resumed", gate)
    return None


def _gate(name: str, tenant: Tenant, demand: LimitRequest) -> Gate:
    quota = tenant.quotas.get(demand.name, _NO_QUOTA)
    rate, window = _read_rate(quota.rate) if quota.rate else (None, None)
    shares = (_share(name.partition(":")[0], budget, demand) for budget in tenant.budgets)
    budgets = tuple(share for share in shares if share.amount or share.on_spent)
    return Gate(
        gate=name,
        rate=rate,
        window=window,
        transit=window and _transit(window),
        slots=quota.concurrency,
        budgets=budgets,
    )


def _transit(window: Millis) -> Millis:
    """Covers a busy worker and a new connection. Only calls that take as long pay for it."""
    return min(window // 4, 500)


def _share(tenant: str, budget: Budget, demand: LimitRequest) -> BudgetCharge:
    unit: Literal["tokens", "cost"] = "tokens" if budget.tokens else "cost"
    limit, window = budget.tokens or _millionths(budget.cost or 0), millis(budget.per)
    amount = demand.tokens if budget.tokens else _millionths(demand.cost)
    on_spent: Literal["wait", "refuse"] | None = None
    if demand.writes if budget.on_spent == "read_only" else amount:
        on_spent = "wait" if budget.on_spent == "wait" else "refuse"
    return BudgetCharge(
        name=f"{tenant}:{unit}:{window}",
        unit=unit,
        limit=limit,
        window=window,
        amount=amount,
        on_spent=on_spent,
    )


def _turned_back(why: str, until: int | None, gate: str, demand: LimitRequest) -> Wait | Denied:
    if why.startswith("refuse"):
        return Denied(f"the tenant's budget of {why.split()[1]} is spent")
    if why == "breaker" and demand.has_fallback:
        return BREAKER_OPEN
    return Wait(until, _REASONS.get(why, "its turn at {}").format(demand.name), gate)


def _failed(demand: LimitRequest, outcome: ev.AnyEvent | None) -> bool | None:
    """Whether the service failed. Refusing a bad request is no failure, and overload is a wait."""
    match outcome:
        case ev.CallFailed() | ev.ModelFailed():
            return outcome.retryable if outcome.charged else None
        case None | ev.Condensed():
            return None
        case ev.ModelReplied():
            return outcome.model != demand.name  # Its fallback had to answer.
    return isinstance(outcome, ev.CallUnknown)


def _used(demand: LimitRequest, outcome: ev.AnyEvent | None) -> tuple[int, int]:
    match outcome:
        case None | ev.CallFailed() | ev.ModelFailed() | ev.Condensed():
            return 0, 0
        case ev.ModelReplied() if outcome.prompt_tokens:
            return outcome.prompt_tokens + outcome.completion_tokens, _millionths(outcome.cost)
    return demand.tokens, _millionths(demand.cost)  # Not measured, so the whole reservation.


def _millionths(cost: float) -> int:
    return round(cost * 1_000_000)
