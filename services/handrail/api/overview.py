"""The fleet, as one tenant may see it."""

from datetime import datetime
from typing import Literal

from handrail.api.responses import Outgoing

HEALTHY_STEP_SUCCESS = 0.95
HEALTHY_DRIFT = 0.005


class WorkerView(Outgoing, frozen=True):
    """What a worker reports about itself."""

    name: str
    release: str
    concurrency: int
    running: int
    started_at: datetime


class ListedWorker(Outgoing, frozen=True):
    name: str
    """Host and process id for a shared admin or the key of `dev`. Others get `worker 1`."""
    release: str
    concurrency: int
    running: int | None
    """Null where it would count other tenants' tasks, except for those same two callers."""
    started_at: datetime


class Backlog(Outgoing, frozen=True):
    queued: int
    running: int
    waiting: int
    undoing: int
    open_requests: int
    max_running: int | None
    max_queued: int | None


class QuotaView(Outgoing, frozen=True):
    name: str
    rate: str | None
    limit: int | None
    """The calls that the rate allows in its window."""
    used: int
    concurrency: int | None
    in_flight: int
    waiting: int


class BudgetView(Outgoing, frozen=True):
    unit: Literal["tokens", "cost"]
    limit: float
    used: float
    resets_at: datetime


class BreakerView(Outgoing, frozen=True):
    """Only a tool or model that has failed lately has one."""

    kind: Literal["tool", "model"]
    name: str
    state: Literal["closed", "open", "recovering"]
    next_probe_at: datetime | None
    waiting: int


class Spend(Outgoing, frozen=True):
    kind: Literal["tool", "model"]
    name: str
    calls: int
    tokens: int
    cost: float


class Health(Outgoing, frozen=True):
    """A figure is null where there was nothing to count."""

    since: datetime
    steps: int
    tasks: int
    step_success: float | None
    drift: float | None
    interventions_per_1000: float | None


class Overview(Outgoing, frozen=True):
    tenant: str
    workers: list[ListedWorker]
    """All tenants share them."""
    backlog: Backlog
    quotas: list[QuotaView]
    budgets: list[BudgetView]
    breakers: list[BreakerView]
    spend_today: list[Spend]
    """Since midnight UTC, dearest first."""
    spend_30_days: list[Spend]
    last_hour: Health
    minutes: list[Health]
    """The last hour, oldest first."""
