"""Manages leases and timers, and the clock on which they are measured."""

import asyncio
import secrets
import time
from collections.abc import Iterable, Sequence
from itertools import chain

from msgspec import Struct

from handrail.store.redis.connection import Connection, retry_while_unavailable
from handrail.util.time import Instant, Millis

_RENEWALS_PER_SCRIPT = 500
# A sweep with a slower round trip than this does not adjust the clock, because it says too little
# about when Redis read its own.
_MAX_CLOCK_ROUND_TRIP_SECONDS = 0.25


class Claim(Struct, frozen=True, kw_only=True):
    """Holds a task that a worker has just leased."""

    ref: str
    lease: str
    expired_leases: int  # How many of its leases have expired since it last made progress.
    suspect: bool
    watch: int
    degraded_gates: list[bytes]  # The tenant's gates that are paused or have had failures.
    entries: list[bytes]  # The whole journal, not yet decoded.


class TenantLimits(Struct, frozen=True):
    tenant: str
    max_running: int | None
    weight: float  # The tenant's share of the claims, relative to the other tenants.


class Schedule:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis
        self._clock_offset: float | None = None  # Redis's time minus the monotonic clock, in ms.

    def now(self) -> Instant:
        """Returns Redis's time, so that it does not matter if this machine's is wrong or jumps.

        Until the first sweep, returns this machine's time.
        """
        if self._clock_offset is None:
            return int(time.time() * 1000)
        return int(time.monotonic() * 1000 + self._clock_offset)

    async def sweep(self, max_count: int) -> tuple[int, Millis]:
        """Makes the tasks that are due runnable, and sets the clock that `now` reads.

        Returns how many tasks became runnable, and how long it is until the next is due.
        """
        sent = time.monotonic()
        redis_time, runnable, next_due = await self._redis.script("sweep", max_count)
        received = time.monotonic()
        if self._clock_offset is None or received - sent < _MAX_CLOCK_ROUND_TRIP_SECONDS:
            # Assume that Redis read its clock halfway through the round trip. Add 0.5 ms, because
            # Redis's time is rounded down to a whole millisecond.
            self._clock_offset = redis_time + 0.5 - (sent + received) / 2 * 1000
        return runnable, next_due - redis_time

    async def claim(self, max_count: int, duration: Millis, take_suspect: bool) -> list[Claim]:
        """Leases runnable tasks for `duration`. With `take_suspect`, one may be a suspect."""
        lease = secrets.token_urlsafe(12)
        rows = await self._redis.script("claim", max_count, lease, duration, int(take_suspect))
        return [
            Claim(
                ref=ref.decode(),
                lease=lease,
                expired_leases=expired_leases,
                suspect=bool(suspect),
                watch=watch,
                degraded_gates=degraded_gates,
                entries=entries,
            )
            for ref, expired_leases, suspect, watch, degraded_gates, entries in rows
        ]

    async def put_back(self, claim: Claim, delay: Millis) -> None:
        """Parks a task that this worker cannot run, without counting an expired lease."""
        await retry_while_unavailable(
            lambda: self._redis.script("put_back", claim.ref, claim.lease, delay)
        )

    async def renew(self, leases: Sequence[tuple[str, str]], duration: Millis) -> list[int]:
        """Renews each `(ref, lease)`. Returns each task's version, or -1 if its lease is lost."""
        starts = range(0, len(leases), _RENEWALS_PER_SCRIPT)
        batches = (chain(*leases[start : start + _RENEWALS_PER_SCRIPT]) for start in starts)
        # The batches are sent together, because on a saturated worker each round trip can take a
        # second.
        replies = await asyncio.gather(
            *(self._redis.script("renew_leases", duration, *batch) for batch in batches)
        )
        return list(chain(*replies))

    async def tenants(self) -> list[str]:
        """Returns every tenant that has ever been configured, including removed ones."""
        names = await self._redis.command("HKEYS", f"{self._redis.prefix}weights")
        return [name.decode() for name in names]

    async def set_tenant_limits(self, limits: Iterable[TenantLimits]) -> None:
        rows = ((each.tenant, each.max_running or "", str(each.weight)) for each in limits)
        await self._redis.script("set_tenant_limits", *(value for row in rows for value in row))
