"""Rates, concurrency, budgets and breakers, reserved for the whole fleet before a call is made."""

from typing import Literal

from msgspec import Struct

from handrail.api.admin import Pause
from handrail.store.redis.connection import CommandFailed, Connection, retry_while_unavailable
from handrail.util.time import Instant, Millis


class BudgetCharge(Struct, frozen=True, omit_defaults=True):
    """What a call needs of one budget. Amounts are whole: tokens, or millionths of a cost."""

    name: str
    unit: Literal["tokens", "cost"]
    limit: int
    window: Millis
    amount: int
    on_spent: Literal["wait", "refuse"] | None = None  # None: only count it.


class Gate(Struct, frozen=True, omit_defaults=True):
    gate: str
    rate: int | None = None
    window: Millis | None = None
    transit: Millis | None = None  # How long a call may take to reach the service.
    slots: int | None = None
    budgets: tuple[BudgetCharge, ...] = ()


class Reservation(Struct, frozen=True, omit_defaults=True):
    """Asked for in the commit that records the intent, which is made only if it is granted."""

    work: str
    gate: Gate
    deadline: Instant | None = None  # A task that parks in the line is woken then at the latest.


class RefusedReservation(Struct, frozen=True):
    asked: Reservation
    why: str
    until: Instant | None


class Usage(Struct, frozen=True):
    took: Millis
    tokens: int
    cost: int


class BreakerPolicy(Struct, frozen=True):
    tolerated: int
    last: int
    pause: Millis


class Settlement(Struct, frozen=True):
    runnable: int
    opened: bool
    degraded_gates: bool
    spent: list[bytes]


def pause_gate(tenant: str, agent: str | None) -> str:
    return f"{tenant}:paused:{agent or '*'}"


class Gates:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def settle(
        self,
        ref: str,
        lease: str,
        work: str,
        gate: str,
        used: Usage,
        failed: bool | None,
        breaker_policy: BreakerPolicy,
    ) -> Settlement:
        breaker = (
            "" if failed is None else int(failed),
            breaker_policy.tolerated,
            breaker_policy.last,
            breaker_policy.pause,
        )
        arguments = (ref, lease, work, gate, used.took, used.tokens, used.cost, *breaker)
        try:
            return Settlement(
                *await retry_while_unavailable(lambda: self._redis.script("settle", *arguments))
            )
        except CommandFailed:
            # The call's outcome matters more. Its place is freed when the task parks or ends.
            return Settlement(0, False, False, [])

    async def pause(self, tenant: str, pause: Pause) -> None:
        gate, record = pause_gate(tenant, pause.agent), pause.model_dump_json()
        await self._redis.script("pause", gate, record, replicated=True)

    async def resume(self, tenant: str, agent: str | None) -> None:
        await self._redis.script("pause", pause_gate(tenant, agent), "")

    async def pauses(self, tenant: str) -> list[Pause]:
        stored = await self._redis.command("HVALS", f"{self._redis.prefix}pauses:{tenant}")
        return sorted(map(Pause.model_validate_json, stored), key=lambda pause: pause.since)
