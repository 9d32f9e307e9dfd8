"""What is kept about the fleet for people to look at. No decision rests on it."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from handrail.api.overview import WorkerView
from handrail.store.redis.connection import Connection
from handrail.util.time import Instant, Millis

_TALLIES_PER_SCRIPT = 500


class Series(Struct, frozen=True):
    """Counts by tenant and period."""

    name: str
    period: Millis
    length: int

    def periods(self, now: Instant) -> range:
        return range(now // self.period - self.length + 1, now // self.period + 1)


HEALTH = Series("health", 60_000, 60)
SPEND = Series("spend", 86_400_000, 30)


class Pressure(Struct, frozen=True):
    demand: int
    open_requests: int
    letters: int
    memory_used: int
    memory_allowed: int


class GateUse(Struct, frozen=True):
    recent: int
    in_flight: int
    waiting: int
    reopens: Instant | None  # Only once its breaker has opened.


class FleetStats:
    def __init__(self, redis: Connection) -> None:
        self._redis, self._prefix = redis, redis.prefix

    async def beat(self, worker_id: str, worker: WorkerView, lasts: Millis) -> None:
        await self._redis.script("beat", worker_id, worker.model_dump_json(), lasts)

    async def workers(self) -> list[WorkerView]:
        alive = map(WorkerView.model_validate_json, await self._redis.script("workers"))
        return sorted(alive, key=lambda worker: worker.started_at)

    async def pressure(self) -> Pressure:
        return Pressure(*await self._redis.script("pressure"))

    async def add(
        self, series: Series, now: Instant, counts: Mapping[tuple[str, str], int]
    ) -> None:
        """`counts` is by tenant and field."""
        period, keep = now // series.period, series.period * series.length
        rows = [
            (f"{series.name}:{tenant}:{period}", field, count, keep)
            for (tenant, field), count in counts.items()
        ]
        for start in range(0, len(rows), _TALLIES_PER_SCRIPT):
            some = rows[start : start + _TALLIES_PER_SCRIPT]
            await self._redis.script("tally", *(part for row in some for part in row))

    async def counts(self, series: Series, tenant: str, now: Instant) -> list[dict[str, int]]:
        """Each period's, oldest first."""
        keys = (f"{self._prefix}{series.name}:{tenant}:{n}" for n in series.periods(now))
        stored = await asyncio.gather(*(self._redis.command("HGETALL", key) for key in keys))
        return [{field.decode(): int(count) for field, count in row.items()} for row in stored]

    async def index_sizes(self, tenant: str, indexes: Iterable[str]) -> Sequence[int]:
        keys = (f"{self._prefix}index:{tenant}:{index}" for index in indexes)
        return await asyncio.gather(*(self._redis.command("ZCARD", key) for key in keys))

    async def degraded_gates(self, tenant: str) -> list[str]:
        gates = await self._redis.command("SMEMBERS", f"{self._prefix}troubled:{tenant}")
        return sorted(gate.decode() for gate in gates)

    async def gate_usage(self, gate: str, since: Instant) -> GateUse:
        command, prefix = self._redis.command, self._prefix
        recent, in_flight, waiting, reopens = await asyncio.gather(
            command("ZCOUNT", f"{prefix}rate:{gate}", since + 1, "+inf"),
            command("SCARD", f"{prefix}holders:{gate}"),
            command("ZCARD", f"{prefix}line:{gate}"),
            command("HGET", f"{prefix}breaker:{gate}", "reopens"),
        )
        return GateUse(recent, in_flight, waiting, reopens and int(reopens))

    async def budget_used(self, name: str, period: int) -> int:
        key = f"{self._prefix}budget:{name}"
        stored, used = await self._redis.command("HMGET", key, "period", "used")
        return int(used) if stored and int(stored) == period else 0
