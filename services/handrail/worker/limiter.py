"""Enforces a tenant's pauses, quotas and budgets, and the breakers of its tools and models.

The limiter itself does not ask Redis for permission. It adds a reservation to the task's next
commit. If Redis refuses the reservation, the commit fails and the task is planned again, and the
limiter then finds the refusal on the task's handle.
"""

import asyncio
import logging
import math
from functools import cache
from typing import Literal

from handrail.config import Tenant
from handrail.config.tenants import Budget, Quota, read_rate
from handrail.core.model import events as ev
from handrail.core.model.commands import Wait
from handrail.engine.context import AppContext
from handrail.engine.task_handle import TaskHandle
from handrail.sdk.fields import millis
from handrail.store.gates import BreakerPolicy, BudgetCharge, Gate, Reservation, Usage, pause_gate
from handrail.telemetry import metrics
from handrail.util.time import Instant, Millis
from handrail.worker.interfaces import BREAKER_OPEN, Admission, Denied, Job, LimitRequest

log = logging.getLogger(__name__)

_NO_QUOTA = Quota()
_read_rate = cache(read_rate)
# Maps Redis's reason for refusing a reservation to the words that follow "waiting for".
_WAIT_REASONS = {
    "rate": "the rate quota of {}",
    "concurrency": "the concurrency quota of {}",
    "breaker": "{} to recover: its breaker is open",
    "reserved": "the tenant's budget, which calls in flight have reserved",
    "wait tokens": "the tenant's next token budget",
    "wait cost": "the tenant's next cost budget",
}


class Limiter:
    """Implements `CallLimiter` with the gates in Redis, which the whole fleet shares."""

    def __init__(self, app: AppContext) -> None:
        self._app = app
        self._gates = app.store.gates
        self._releasing: set[asyncio.Task[None]] = set()
        # The gates at which this worker has seen a failure. Every call that ends at such a gate
        # reports its outcome, even if it began before the failure. Otherwise the breaker would
        # count only the failures.
        self._degraded_gates: set[str] = set()

    def admit(
        self, handle: TaskHandle, tenant: Tenant, work_id: str, request: LimitRequest, job: Job
    ) -> Admission:
        """Adds any reservation that the job needs to the next commit, and returns the job.

        Returns a Wait or a Denied instead if the task is paused, or if Redis has just refused the
        same reservation.
        """
        if request.writes or request.kind == "model":
            if isinstance(allowed := self.unless_paused(handle, job, request.writes), Wait):
                return allowed
            job = allowed
        gate = f"{handle.state.accepted.tenant}:{request.kind}:{request.name}"
        was_degraded = gate in self._degraded_gates or gate.encode() in handle.degraded_gates
        # With no limit to enforce and no failure to count, a call costs Redis nothing.
        reserves = bool(was_degraded or tenant.budgets or request.name in tenant.quotas)
        if reserves:
            for refusal in handle.refusals:
                if (refusal.reservation.work, refusal.reservation.gate.gate) == (work_id, gate):
                    metrics.THROTTLED.labels(refusal.reason.replace(" ", "_")).inc()
                    return _wait_or_deny(refusal.reason, refusal.retry_at, gate, request)
            handle.reservations.append(
                Reservation(work_id, _gate_limits(gate, tenant, request), request.deadline)
            )

        async def run_and_release() -> ev.AnyEvent:
            sent_at = self._app.now() if reserves else 0
            try:
                outcome = await job()
            except asyncio.CancelledError:
                if reserves:
                    release = self._release(handle, work_id, gate, request, sent_at)
                    self._releasing.add(releasing := asyncio.create_task(release))
                    releasing.add_done_callback(self._releasing.discard)
                raise
            served_by = outcome.model if isinstance(outcome, ev.ModelReplied) else request.name
            self._app.usage_stats.count_spend(
                handle.state.accepted.tenant, request.kind, served_by, *_usage(request, outcome)
            )
            if _server_failed(request, outcome):
                self._degraded_gates.add(gate)
            if was_degraded or tenant.budgets or gate in self._degraded_gates:
                await self._release(handle, work_id, gate, request, sent_at, outcome)
            elif reserves:
                # There is no budget to charge and no breaker to update, so releasing the
                # reservation is left to the next commit.
                handle.ended_calls[work_id] = self._app.now() - sent_at
            return outcome

        return run_and_release

    def unless_paused(self, handle: TaskHandle, job: Job, writes: bool) -> Job | Wait:
        """Returns the job of a write or a model request, or a Wait if the task is paused."""
        if wait := _wait_for_resume(handle):
            return wait

        async def run_unless_paused() -> ev.AnyEvent:
            # Check again, because the reply to the commit that preceded this job may have been the
            # first to report a pause.
            if not _wait_for_resume(handle):
                return await job()
            error = "it was paused before it was sent"
            if writes and (write := handle.state.unsettled_write):
                return ev.CallFailed(write.id, write.attempt, error, retryable=True, charged=False)
            return ev.ModelFailed(handle.state.next_turn, error, retryable=True, charged=False)

        return run_unless_paused

    async def _release(
        self,
        handle: TaskHandle,
        work_id: str,
        gate: str,
        request: LimitRequest,
        sent_at: Instant,
        outcome: ev.AnyEvent | None = None,
    ) -> None:
        """Releases the reservation, charges the budgets and reports the outcome to the breaker.

        `outcome` is None if the call was cancelled.
        """
        breaker = request.breaker
        # The 1e-9 corrects for floating point, in which 0.29 * 100 is just under 29.
        tolerated_failures = math.floor(breaker.above * breaker.last + 1e-9)
        policy = BreakerPolicy(tolerated_failures, breaker.last, millis(breaker.pause))
        usage = Usage(self._app.now() - sent_at, *_usage(request, outcome))
        failed = _server_failed(request, outcome)
        update = await self._gates.finish_call(
            handle.ref, handle.lease or "", work_id, gate, usage, failed, policy
        )
        if update.is_degraded:
            self._degraded_gates.add(gate)
        else:
            self._degraded_gates.discard(gate)
        self._app.publisher.announce_runnable(update.runnable)
        extra = {"tenant": handle.state.accepted.tenant}
        if update.breaker_opened:
            metrics.BREAKERS_OPENED.inc()
            log.warning(
                "the breaker of %s is open", request.name, extra=extra | {"event": "breaker_opened"}
            )
        for unit in update.spent_units:
            metrics.BUDGETS_SPENT.labels(unit).inc()
            log.warning("a budget of %s is spent", unit, extra=extra | {"event": "budget_spent"})


def _wait_for_resume(handle: TaskHandle) -> Wait | None:
    """Returns a Wait if the task's tenant or agent is paused. `degraded_gates` lists pauses."""
    if not handle.degraded_gates:
        return None
    accepted = handle.state.accepted
    for agent in (None, accepted.agent):
        gate = pause_gate(accepted.tenant, agent)
        if gate.encode() in handle.degraded_gates:
            return Wait(None, f"{agent or 'its tenant'} to be resumed", gate)
    return None


def _gate_limits(gate: str, tenant: Tenant, request: LimitRequest) -> Gate:
    """Returns the quota and the budgets that Redis must check for one call."""
    quota = tenant.quotas.get(request.name, _NO_QUOTA)
    rate, window = _read_rate(quota.rate) if quota.rate else (None, None)
    tenant_name = gate.partition(":")[0]
    charges = (_budget_charge(tenant_name, budget, request) for budget in tenant.budgets)
    return Gate(
        gate=gate,
        rate=rate,
        window=window,
        transit=window and _max_transit(window),
        slots=quota.concurrency,
        budgets=tuple(charge for charge in charges if charge.amount or charge.on_spent),
    )


def _max_transit(window: Millis) -> Millis:
    """Returns how long a call is assumed to take, at most, to reach a rate-limited server.

    The time allows for a busy worker and a new connection. A call that is answered sooner counts
    against the rate from the time of its reply, so fast calls lose nothing to the allowance.
    """
    return min(window // 4, 500)


def _budget_charge(tenant: str, budget: Budget, request: LimitRequest) -> BudgetCharge:
    unit: Literal["tokens", "cost"]
    if budget.tokens:
        unit, limit, amount = "tokens", budget.tokens, request.tokens
    else:
        unit, limit, amount = "cost", _millionths(budget.cost or 0), _millionths(request.cost)
    # Once it is spent, a `read_only` budget stops writes. Any other budget stops the calls that
    # would be charged to it.
    is_enforced = request.writes if budget.on_spent == "read_only" else amount > 0
    on_spent: Literal["wait", "refuse"] | None = None
    if is_enforced:
        on_spent = "wait" if budget.on_spent == "wait" else "refuse"
    window = millis(budget.per)
    return BudgetCharge(
        name=f"{tenant}:{unit}:{window}",
        unit=unit,
        limit=limit,
        window=window,
        amount=amount,
        on_spent=on_spent,
    )


def _wait_or_deny(
    reason: str, until: Instant | None, gate: str, request: LimitRequest
) -> Wait | Denied:
    """Returns what a call does when Redis has refused its reservation for `reason`."""
    if reason.startswith("refuse"):  # The reason is "refuse tokens" or "refuse cost".
        return Denied(f"the tenant's budget of {reason.split()[1]} is spent")
    if reason == "breaker" and request.has_fallback:
        return BREAKER_OPEN
    return Wait(until, _WAIT_REASONS.get(reason, "its turn at {}").format(request.name), gate)


def _server_failed(request: LimitRequest, outcome: ev.AnyEvent | None) -> bool | None:
    """Returns whether the breaker counts the outcome as a failure, or None if it does not count.

    A tool or a model that refuses a bad call has not failed. A failure that uses up no retry does
    not count at all, such as a model server's reply that it is overloaded.
    """
    match outcome:
        case ev.CallFailed() | ev.ModelFailed():
            return outcome.retryable if outcome.charged else None
        case None | ev.Condensed():
            return None
        case ev.ModelReplied():
            return outcome.model != request.name  # The model failed if its fallback answered.
    return isinstance(outcome, ev.CallUnknown)


def _usage(request: LimitRequest, outcome: ev.AnyEvent | None) -> tuple[int, int]:
    """Returns the tokens that a call used, and its cost in millionths."""
    match outcome:
        case None | ev.CallFailed() | ev.ModelFailed() | ev.Condensed():
            return 0, 0
        case ev.ModelReplied() if outcome.prompt_tokens:
            return outcome.prompt_tokens + outcome.completion_tokens, _millionths(outcome.cost)
    # Nothing was measured, so the whole reservation is charged.
    return request.tokens, _millionths(request.cost)


def _millionths(cost: float) -> int:
    return round(cost * 1_000_000)
