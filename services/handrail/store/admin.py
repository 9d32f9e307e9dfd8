"""What operators' commands and retention need of Redis."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

from handrail.api.responses import Status, TaskView
from handrail.store.formats import read_view
from handrail.store.redis.connection import Connection
from handrail.util.json import JsonObject, encode, parse
from handrail.util.time import Instant, Millis

Erasure: TypeAlias = Literal["erased", "changed", "delivering"]


class QueuePosition(Struct, frozen=True):
    gate: str
    ahead: int
    reason: str  # The gate's tightest limit just now, as `room` names it.
    retry_at: Instant


class SchedulingState(Struct, frozen=True):
    """Where a task stands in the schedules."""

    ref: str
    status: Status
    expired_leases: int
    suspect: bool
    was_put_back: bool  # The last worker to take it could not read it.
    due: Instant | None = None  # When its timer or lease runs out.
    claimed: Instant | None = None  # Only while it is leased.
    ahead: int | None = None  # Of it, among its tenant's runnable tasks.
    max_running: int | None = None  # Only if the tenant has reached that.
    behind: str | None = None  # The head of its lane.
    wait_queue: QueuePosition | None = None
    start: Instant | None = None  # When it joins its lane, if it has not yet.
    error: str | None = None  # The error of the script that parked it.


class AdminStore:
    def __init__(self, redis: Connection) -> None:
        self._redis, self._prefix = redis, redis.prefix

    async def scheduling_state(self, ref: str) -> tuple[SchedulingState, TaskView] | None:
        """With the view as it was last committed."""
        if not (row := await self._redis.script("explain", ref)):
            return None
        return msgspec.json.decode(row[0], type=SchedulingState), read_view(row[1])

    async def append_audit_log(self, tenant: str, command: JsonObject) -> None:
        await self._redis.script("note", tenant, encode(command))

    async def read_audit_log(self, tenant: str, start: int, count: int) -> list[JsonObject]:
        key = f"{self._prefix}commands:{tenant}"
        return list(map(parse, await self._redis.command("LRANGE", key, start, start + count - 1)))

    async def hold_lock(self, job: str, holder: str, length: Millis) -> bool:
        """Take or renew a job that one holder does at a time. A length of 0 gives it up."""
        return bool(await self._redis.script("lead", f"job:{job}", holder, length))

    async def list_expired(self, retention: Millis, count: int) -> list[str]:
        return [ref.decode() for ref in await self._redis.script("expired", retention, count)]

    async def set_finished_at(self, ref: str, as_of: Instant) -> None:
        """Have retention count as if the task had ended then."""
        await self._redis.script("spare", ref, as_of)

    async def exempt_from_retention(self, ref: str) -> None:
        """Take a task out of retention for good."""
        await self._redis.script("spare", ref, "+inf")

    async def erase(
        self, ref: str, version: int, replicated: bool = False, message_ids: Iterable[str] = ()
    ) -> Erasure:
        """Delete a task, unless one of `message_ids` is unsent. Its ids stay taken."""
        reply = await self._redis.script("erase", ref, version, *message_ids, replicated=replicated)
        erasure: Erasure = reply.decode()
        return erasure
