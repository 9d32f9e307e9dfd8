"""Who runs what, and when: leases, timers, and the clock that they are measured on."""

import asyncio
import secrets
import time
from collections.abc import Iterable, Sequence
from itertools import chain

from msgspec import Struct

from handrail.store.redis.connection import Connection, retry_while_unavailable
from handrail.util.time import Instant, Millis

SUSPECT = 2  # As in prelude.lua.
_RENEWALS_PER_SCRIPT = 500
_TRUSTED_ROUND_TRIP = 0.25


class Claim(Struct, frozen=True):
    ref: str
    lease: str
    lapses: int  # How many of its leases have lapsed since it last made progress.
    watch: int
    degraded_gates: list[bytes]  # The tenant's gates whose breakers have seen failures.
    entries: list[bytes]

    @property
    def suspect(self) -> bool:
        return self.lapses >= SUSPECT


class Schedule:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis
        self._offset: float | None = None

    def now(self) -> Instant:
        """Redis's time, so that this machine's own may be wrong or jump."""
        if self._offset is None:
            return int(time.time() * 1000)
        return int(time.monotonic() * 1000 + self._offset)

    async def sweep(self, count: int) -> tuple[int, Millis]:
        """Make due tasks runnable and set the clock. Says how many, and how soon the next is."""
        sent = time.monotonic()
        instant, woken, following = await self._redis.script("sweep", count)
        received = time.monotonic()
        if self._offset is None or received - sent < _TRUSTED_ROUND_TRIP:
            self._offset = instant + 0.5 - (sent + received) * 500
        return woken, following - instant

    async def claim(self, count: int, length: Millis, take_suspect: bool) -> list[Claim]:
        lease = secrets.token_urlsafe(12)
        rows = await self._redis.script("claim", count, lease, length, int(take_suspect))
        return [Claim(ref.decode(), lease, *rest) for ref, *rest in rows]

    async def put_back(self, claim: Claim, pause: Millis) -> None:
        """Leave a task to a later release, at no cost to it."""
        await retry_while_unavailable(
            lambda: self._redis.script("put_back", claim.ref, claim.lease, pause)
        )

    async def renew(self, leases: Sequence[tuple[str, str]], length: Millis) -> list[int]:
        """For each ref and lease, the task's version, or -1 if the lease is lost."""
        # All in one round trip, since on a saturated worker each can take a second.
        starts = range(0, len(leases), _RENEWALS_PER_SCRIPT)
        parts = (chain(*leases[start : start + _RENEWALS_PER_SCRIPT]) for start in starts)
        replies = await asyncio.gather(*(self._redis.script("renew", length, *p) for p in parts))
        return list(chain(*replies))

    async def tenants(self) -> list[str]:
        """Every tenant that any configuration has had."""
        names = await self._redis.command("HKEYS", f"{self._redis.prefix}weights")
        return [name.decode() for name in names]

    async def limit(self, shares: Iterable[tuple[str, int | None, float]]) -> None:
        """Each is a tenant, its `max_running` and its weight."""
        parts = (part for name, cap, weight in shares for part in (name, cap or "", str(weight)))
        await self._redis.script("limit", *parts)
