"""Describes gates, releases calls' reservations, and pauses or resumes tenants and agents.

A reservation is taken as part of a commit (see `journal.py`). `lua/lib/gates.lua` enforces the
limits for the whole fleet.
"""

from functools import partial
from typing import Literal

from msgspec import Struct

from handrail.api.admin import Pause
from handrail.store.redis.connection import CommandFailed, Connection, retry_while_unavailable
from handrail.util.time import Instant, Millis


class BudgetCharge(Struct, frozen=True, omit_defaults=True):
    """Says how much a call reserves of one budget, in tokens or in millionths of a cost."""

    name: str
    unit: Literal["tokens", "cost"]
    limit: int
    window: Millis  # The length of the budget's period.
    amount: int
    # What the call does if the budget is spent. With None it goes ahead, and is only counted.
    on_spent: Literal["wait", "refuse"] | None = None


class Gate(Struct, frozen=True, omit_defaults=True):
    """Holds the limits on one tenant's calls to one tool or model. Redis stores it as JSON."""

    gate: str  # The gate's name: "<tenant>:<tool or model>:<name>".
    rate: int | None = None  # How many calls may start in each `window`.
    window: Millis | None = None
    transit: Millis | None = None  # How long a call may take to reach the tool or the model.
    slots: int | None = None  # How many calls may be in flight at once.
    budgets: tuple[BudgetCharge, ...] = ()


class Reservation(Struct, frozen=True, omit_defaults=True):
    """Asks a gate for capacity for one call. The commit that carries it fails if it is refused."""

    work: str  # Identifies the call within its task. It is the `id` of the call's `Work`.
    gate: Gate
    deadline: Instant | None = None  # If the task waits at the gate, it is woken by this time.


class RefusedReservation(Struct, frozen=True):
    """Says that a commit was rejected because a gate had no capacity."""

    reservation: Reservation
    reason: str  # The limit's name, as `reserve` in gates.lua returns it.
    retry_at: Instant | None


class Usage(Struct, frozen=True):
    """Says what one call used."""

    duration: Millis
    tokens: int
    cost: int  # In millionths.


class BreakerPolicy(Struct, frozen=True):
    """Opens a breaker when more than `max_failures` of the last `window_calls` calls failed."""

    max_failures: int
    window_calls: int
    first_pause: Millis


class GateUpdate(Struct, frozen=True):
    """Says what the end of a call changed at its gate."""

    runnable: int = 0  # How many waiting tasks were woken.
    breaker_opened: bool = False
    is_degraded: bool = False  # Whether the breaker is open or remembers a failure.
    # The unit ("tokens" or "cost") of each budget that this call brought to its limit.
    spent_units: tuple[str, ...] = ()


def pause_gate(tenant: str, agent: str | None) -> str:
    """Returns the name of the gate that pauses one agent, or else the whole tenant."""
    return f"{tenant}:paused:{agent or '*'}"


class Gates:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def finish_call(
        self,
        ref: str,
        lease: str,
        work: str,
        gate: str,
        usage: Usage,
        failed: bool | None,
        policy: BreakerPolicy,
    ) -> GateUpdate:
        """Releases a call's reservation, charges the budgets and updates the breaker.

        `failed` is None if the outcome says nothing about the health of the tool or the model.
        Retries for as long as Redis is unavailable.
        """
        attempt = partial(
            self._redis.script,
            "finish_call",
            ref,
            lease,
            work,
            gate,
            usage.duration,
            usage.tokens,
            usage.cost,
            "" if failed is None else int(failed),
            policy.max_failures,
            policy.window_calls,
            policy.first_pause,
        )
        try:
            runnable, opened, degraded, spent_units = await retry_while_unavailable(attempt)
        except CommandFailed:
            # The error is ignored, because the call's outcome must still be committed. The
            # reservation is released anyway when the task parks or ends.
            return GateUpdate()
        units = tuple(unit.decode() for unit in spent_units)
        return GateUpdate(runnable, bool(opened), bool(degraded), units)

    async def pause(self, tenant: str, pause: Pause) -> None:
        await self._set_pause(pause_gate(tenant, pause.agent), pause)

    async def resume(self, tenant: str, agent: str | None) -> None:
        await self._set_pause(pause_gate(tenant, agent), None)

    async def pauses(self, tenant: str) -> list[Pause]:
        """Returns the pauses that are in force, oldest first."""
        stored = await self._redis.command("HVALS", f"{self._redis.prefix}pauses:{tenant}")
        return sorted(map(Pause.model_validate_json, stored), key=lambda pause: pause.since)

    async def _set_pause(self, gate: str, pause: Pause | None) -> None:
        record = pause.model_dump_json() if pause else ""
        # A pause that a failover lost would let writes through, so this waits until the Redis
        # replicas have the pause.
        await self._redis.script("pause", gate, record, replicated=pause is not None)
