"""Gathers one tenant's figures for `GET /v1/overview` and for the console's fleet page."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Literal

from handrail.api.overview import (
    Backlog,
    BreakerView,
    BudgetView,
    Health,
    ListedWorker,
    Overview,
    QuotaView,
    Spend,
)
from handrail.config.tenants import Admin, Budget, Quota, read_rate
from handrail.engine.context import AppContext
from handrail.sdk.fields import millis
from handrail.store import OPEN_REQUESTS_INDEX
from handrail.store.fleet_stats import HEALTH, SPEND
from handrail.util.time import Instant, to_datetime

# Maps each field of `Backlog` to the Redis index that it counts.
_INDEXES = {status: status for status in ("queued", "running", "waiting", "undoing")} | {
    "open_requests": OPEN_REQUESTS_INDEX
}


async def overview(app: AppContext, tenant: str, admin: Admin | None = None) -> Overview:
    """Returns one tenant's figures. `admin` is the caller's `admin` setting, if it has one."""
    fleet, now, settings = app.store.fleet, app.now(), app.project.tenants[tenant]
    sizes = dict(zip(_INDEXES, await fleet.index_sizes(tenant, _INDEXES.values()), strict=True))
    starts = [period * HEALTH.period for period in HEALTH.periods(now)]
    minutes, days = await fleet.counts(HEALTH, tenant, now), await fleet.counts(SPEND, tenant, now)
    return Overview(
        tenant=tenant,
        workers=await _workers(app, sees_all=bool(admin and admin.shared)),
        backlog=Backlog(**sizes, max_running=settings.max_running, max_queued=settings.max_queued),
        quotas=[await _quota(app, tenant, name, quota) for name, quota in settings.quotas.items()],
        budgets=[await _budget(app, tenant, budget) for budget in settings.budgets],
        breakers=[
            await _breaker(app, gate)
            for gate in await fleet.degraded_gates(tenant)
            if ":paused:" not in gate
        ],
        spend_today=_spend(_sum(days[-1:])),
        spend_30_days=_spend(_sum(days)),
        last_hour=_health(starts[0], _sum(minutes)),
        minutes=[_health(at, Counter(counts)) for at, counts in zip(starts, minutes, strict=True)],
    )


async def _workers(app: AppContext, sees_all: bool) -> list[ListedWorker]:
    """Lists the workers. Unless `sees_all`, hides their names and other tenants' load."""
    sees_load = sees_all or len(app.project.tenants) == 1
    return [
        ListedWorker(
            name=worker.name if sees_all else f"worker {number}",
            release=worker.release,
            concurrency=worker.concurrency,
            running=worker.running if sees_load else None,
            started_at=worker.started_at,
        )
        for number, worker in enumerate(await app.store.fleet.workers(), 1)
    ]


async def _quota(app: AppContext, tenant: str, name: str, quota: Quota) -> QuotaView:
    limit, window = read_rate(quota.rate) if quota.rate else (None, 0)
    kind = "tool" if name in app.project.tools else "model"
    usage = await app.store.fleet.gate_usage(f"{tenant}:{kind}:{name}", app.now() - window)
    return QuotaView(
        name=name,
        rate=quota.rate,
        limit=limit,
        used=usage.recent,
        concurrency=quota.concurrency,
        in_flight=usage.in_flight,
        waiting=usage.waiting,
    )


async def _budget(app: AppContext, tenant: str, budget: Budget) -> BudgetView:
    unit: Literal["tokens", "cost"] = "tokens" if budget.tokens else "cost"
    window = millis(budget.per)
    period = app.now() // window
    used = await app.store.fleet.budget_used(f"{tenant}:{unit}:{window}", period)
    return BudgetView(
        unit=unit,
        limit=budget.tokens or budget.cost or 0,
        used=used if budget.tokens else used / 1e6,
        resets_at=to_datetime((period + 1) * window),
    )


async def _breaker(app: AppContext, gate: str) -> BreakerView:
    _, kind, name = gate.split(":", 2)
    usage = await app.store.fleet.gate_usage(gate, 0)
    probe = usage.reopens if usage.reopens and usage.reopens > app.now() else None
    return BreakerView(
        kind=_kind(kind),
        name=name,
        state="open" if probe else "recovering" if usage.reopens else "closed",
        next_probe_at=to_datetime(probe) if probe else None,
        waiting=usage.waiting,
    )


def _spend(counts: Counter[str]) -> list[Spend]:
    """Turns counters such as `calls:tool:refund` into rows, the most expensive first."""
    called = (field.split(":", 2)[1:] for field in counts if field.startswith("calls:"))
    rows = (
        Spend(
            kind=_kind(kind),
            name=name,
            calls=counts[f"calls:{kind}:{name}"],
            tokens=counts[f"tokens:{kind}:{name}"],
            cost=counts[f"cost:{kind}:{name}"] / 1e6,
        )
        for kind, name in called
    )
    return sorted(rows, key=lambda row: (-row.cost, -row.calls, row.name))


def _health(since: Instant, counts: Counter[str]) -> Health:
    steps, tasks = counts["succeeded"] + counts["failed"], counts["tasks"]
    return Health(
        since=to_datetime(since),
        steps=steps,
        tasks=tasks,
        step_success=_ratio(counts["succeeded"], steps),
        drift=_ratio(counts["conflicts"], counts["decisions"]),
        interventions_per_1000=_ratio(1000 * counts["interventions"], tasks),
    )


def _kind(word: str) -> Literal["tool", "model"]:
    return "tool" if word == "tool" else "model"


def _sum(periods: Iterable[Mapping[str, int]]) -> Counter[str]:
    return sum(map(Counter, periods), Counter())


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
