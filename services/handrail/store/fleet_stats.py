"""Stores and reads the figures that the console and the metrics show. No task depends on them."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from handrail.api.overview import WorkerView
from handrail.store.redis.connection import Connection
from handrail.util.time import Instant, Millis

_COUNTS_PER_SCRIPT = 500


class Series(Struct, frozen=True):
    """Describes a time series of counts, which each tenant has its own copy of."""

    name: str
    period: Millis
    length: int  # How many periods are kept.

    def periods(self, now: Instant) -> range:
        """Returns the numbers of the periods that are kept, ending with the current one."""
        return range(now // self.period - self.length + 1, now // self.period + 1)


HEALTH = Series("health", 60_000, 60)
SPEND = Series("spend", 86_400_000, 30)


class FleetLoad(Struct, frozen=True):
    demand: int  # How many tasks are running, or could run now if there were workers.
    open_requests: int
    outbox_messages: int
    memory_used: int  # Redis's memory, in bytes.
    memory_allowed: int


class GateUsage(Struct, frozen=True):
    recent: int  # How many calls count against the rate quota.
    in_flight: int
    waiting: int
    reopens: Instant | None  # If the breaker has opened, when it allows a trial call.


class FleetStats:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis
        self._prefix = redis.prefix

    async def heartbeat(self, worker_id: str, worker: WorkerView, lifetime: Millis) -> None:
        """Lists a worker as alive until `lifetime` has passed."""
        await self._redis.script("heartbeat", worker_id, worker.model_dump_json(), lifetime)

    async def workers(self) -> list[WorkerView]:
        """Returns the workers that are alive, oldest first."""
        alive = map(WorkerView.model_validate_json, await self._redis.script("list_workers"))
        return sorted(alive, key=lambda worker: worker.started_at)

    async def load(self) -> FleetLoad:
        return FleetLoad(*await self._redis.script("fleet_load"))

    async def add_counts(
        self, series: Series, now: Instant, counts: Mapping[tuple[str, str], int]
    ) -> None:
        """Adds to the current period of a series. The keys of `counts` are `(tenant, field)`."""
        period, lifetime = now // series.period, series.period * series.length
        rows = [
            (f"{series.name}:{tenant}:{period}", field, count, lifetime)
            for (tenant, field), count in counts.items()
        ]
        for start in range(0, len(rows), _COUNTS_PER_SCRIPT):
            batch = rows[start : start + _COUNTS_PER_SCRIPT]
            await self._redis.script("add_counts", *(value for row in batch for value in row))

    async def counts(self, series: Series, tenant: str, now: Instant) -> list[dict[str, int]]:
        """Returns the counts by field for each period of a series, oldest first."""
        keys = (f"{self._prefix}{series.name}:{tenant}:{n}" for n in series.periods(now))
        stored = await asyncio.gather(*(self._redis.command("HGETALL", key) for key in keys))
        return [{field.decode(): int(count) for field, count in row.items()} for row in stored]

    async def index_sizes(self, tenant: str, indexes: Iterable[str]) -> Sequence[int]:
        """Returns how many tasks are in each index. An index is named by a status, for example."""
        keys = (f"{self._prefix}index:{tenant}:{index}" for index in indexes)
        return await asyncio.gather(*(self._redis.command("ZCARD", key) for key in keys))

    async def degraded_gates(self, tenant: str) -> list[str]:
        """Returns the gates that are paused, or whose breaker has recorded failures."""
        gates = await self._redis.command("SMEMBERS", f"{self._prefix}troubled:{tenant}")
        return sorted(gate.decode() for gate in gates)

    async def gate_usage(self, gate: str, since: Instant) -> GateUsage:
        """Returns a gate's current figures. Calls count as recent if they came after `since`."""
        command, prefix = self._redis.command, self._prefix
        recent, in_flight, waiting, reopens = await asyncio.gather(
            command("ZCOUNT", f"{prefix}rate:{gate}", since + 1, "+inf"),
            command("SCARD", f"{prefix}holders:{gate}"),
            command("ZCARD", f"{prefix}line:{gate}"),
            command("HGET", f"{prefix}breaker:{gate}", "reopens"),
        )
        return GateUsage(recent, in_flight, waiting, reopens and int(reopens))

    async def budget_used(self, name: str, period: int) -> int:
        """Returns how much of a budget has been used in the period with this number."""
        key = f"{self._prefix}budget:{name}"
        stored_period, used = await self._redis.command("HMGET", key, "period", "used")
        return int(used) if stored_period and int(stored_period) == period else 0
