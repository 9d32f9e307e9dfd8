"""Reads and changes Redis for operators' commands, and for the erasure of old tasks."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

from handrail.api.responses import Status, TaskView
from handrail.store.formats import read_view
from handrail.store.primitives import hold_lock
from handrail.store.redis.connection import Connection
from handrail.util.json import JsonObject, encode, parse
from handrail.util.time import Instant, Millis

# erase.lua explains each of these replies.
Erasure: TypeAlias = Literal["erased", "changed", "delivering"]


class QueuePosition(Struct, frozen=True):
    """Says where a task is in a gate's wait queue."""

    gate: str
    ahead: int  # How many tasks are in front of it.
    reason: str  # The gate's tightest limit, as `gate_capacity` in gates.lua names it.
    retry_at: Instant  # When that limit next frees capacity, or 0 if that is unknown.


class SchedulingState(Struct, frozen=True):
    """Holds a task's lease, its timer and its positions in queues, as of one instant."""

    ref: str
    status: Status
    expired_leases: int
    suspect: bool
    was_put_back: bool  # The last worker that claimed the task could not run it.
    due: Instant | None = None  # When its timer or lease runs out.
    claimed: Instant | None = None  # When it was claimed, if it is leased.
    ahead: int | None = None  # If it is runnable, how many of its tenant's tasks come first.
    max_running: int | None = None  # The tenant's limit, if the tenant has reached it.
    behind: str | None = None  # The ref of the first task in its serial queue, if it is blocked.
    wait_queue: QueuePosition | None = None
    start: Instant | None = None  # When it will join its serial queue, if its start is delayed.
    error: str | None = None  # The error, if it was parked because a Lua script failed.


class AdminStore:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def scheduling_state(self, ref: str) -> tuple[SchedulingState, TaskView] | None:
        """Returns a task's `SchedulingState` and last committed view, or None if it is unknown."""
        if not (reply := await self._redis.script("explain", ref)):
            return None
        state, view = reply
        return msgspec.json.decode(state, type=SchedulingState), read_view(view)

    async def append_audit_log(self, tenant: str, command: JsonObject) -> None:
        await self._redis.script("append_audit_log", tenant, encode(command))

    async def read_audit_log(self, tenant: str, start: int, count: int) -> list[JsonObject]:
        """Returns up to `count` commands from the index `start` on, oldest first."""
        key = f"{self._redis.prefix}commands:{tenant}"
        return list(map(parse, await self._redis.command("LRANGE", key, start, start + count - 1)))

    async def hold_lock(self, job: str, holder: str, duration: Millis) -> bool:
        """Takes or renews the fleet-wide lock named `job`, or releases it if `duration` is 0.

        Returns False if the lock has another holder.
        """
        return await hold_lock(self._redis, f"job:{job}", holder, duration)

    async def list_expired(self, retention: Millis, max_count: int) -> list[str]:
        """Returns the refs of tasks that ended longer ago than `retention`, oldest first."""
        refs = await self._redis.script("list_expired", retention, max_count)
        return [ref.decode() for ref in refs]

    async def set_finished_at(self, ref: str, finished_at: Instant | Literal["+inf"]) -> None:
        """Makes a finished task's retention period count from another time."""
        await self._redis.script("set_finished_at", ref, finished_at)

    async def exempt_from_retention(self, ref: str) -> None:
        await self.set_finished_at(ref, "+inf")

    async def erase(
        self, ref: str, version: int, replicated: bool = False, message_ids: Iterable[str] = ()
    ) -> Erasure:
        """Deletes a finished task that is still at `version`. Its id stays taken.

        The task is kept if it has a pending delivery, or any of `message_ids` is in the outbox.
        """
        reply = await self._redis.script("erase", ref, version, *message_ids, replicated=replicated)
        erasure: Erasure = reply.decode()
        return erasure
