"""Defines the overview of the fleet, which holds only what one tenant may see."""

from datetime import datetime
from typing import Literal

from handrail.api.responses import Outgoing

# A fleet is healthy if its step success rate is above the first of these shares, and its state
# drift is below the second. State drift is the share of workers' commits that conflict with another
# commit.
HEALTHY_STEP_SUCCESS = 0.95
HEALTHY_DRIFT = 0.005


class WorkerView(Outgoing, frozen=True):
    """Holds what a worker reports about itself."""

    name: str
    release: str
    concurrency: int
    running: int
    started_at: datetime


class ListedWorker(Outgoing, frozen=True):
    """Describes a worker, without the details that the caller may not see."""

    name: str
    """A label such as `worker 1`.

    A shared admin and the key of `handrail dev` see the host and the process id instead.
    """
    release: str
    concurrency: int
    running: int | None
    """How many tasks the worker is running.

    Null if there are several tenants, except for a shared admin and the key of `handrail dev`.
    """
    started_at: datetime


class Backlog(Outgoing, frozen=True):
    """Counts the tenant's unfinished tasks, and gives the limits on them."""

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
    """The number of calls that the rate allows in its window."""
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
    """Describes the circuit breaker of a tool or model that has failed recently."""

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
    """Holds the health figures of a period. A figure is null if there was nothing to count."""

    since: datetime
    steps: int
    tasks: int
    step_success: float | None
    drift: float | None
    interventions_per_1000: float | None


class Overview(Outgoing, frozen=True):
    tenant: str
    workers: list[ListedWorker]
    """The fleet's workers, which all tenants share."""
    backlog: Backlog
    quotas: list[QuotaView]
    budgets: list[BudgetView]
    breakers: list[BreakerView]
    spend_today: list[Spend]
    """The spending since midnight UTC, highest cost first."""
    spend_30_days: list[Spend]
    last_hour: Health
    minutes: list[Health]
    """The figures for each minute of the last hour, oldest first."""
