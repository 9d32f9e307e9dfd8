"""Views are stored beside journals, so that reading one costs the same at step 5 and step 500."""

from collections.abc import Callable, Collection
from contextlib import suppress
from enum import IntEnum
from typing import TypeAlias

from handrail.api.filters import TaskFilter, tags
from handrail.api.responses import TaskPage, TaskView, WaitingFor
from handrail.api.views import masked_view
from handrail.core.masking import Mask
from handrail.store.formats import NewerFormat, read_view
from handrail.store.redis.connection import Connection
from handrail.util.time import Instant, to_datetime, to_instant

# Gives the fields that are sensitive today, by tenant and agent.
Sensitive: TypeAlias = Callable[[str, str], Collection[str]]

OPEN_REQUESTS_INDEX = "asking"
_NO_CURSOR = 2**53
PAGE_BYTES = 4 << 20  # A page of large views has fewer than were asked for.

BEHIND_LANE = WaitingFor(
    reason="an earlier task of its conversation or one_at_a_time key", until=None
)
# A worker that cannot read a task parks it and leaves its view alone.
NEWER_WORKER = WaitingFor(reason="a worker of a later release", until=None)


def waiting_for_start(start: Instant) -> WaitingFor:
    return WaitingFor(reason="its start time", until=to_datetime(start))


def waiting_for_repair(fault: str) -> WaitingFor:
    return WaitingFor(reason=f"a retry, after a Redis command failed: {fault}", until=None)


class Watch(IntEnum):
    """Which of a task's commits are announced."""

    NONE = 0
    PARK_OR_FINISH = 1
    ALL = 2


class Views:
    def __init__(self, redis: Connection, sensitive: Sensitive) -> None:
        self._redis, self._sensitive = redis, sensitive

    def masked(self, view: TaskView) -> TaskView:
        """Hide the fields that became sensitive after the view was stored."""
        fields = self._sensitive(view.tenant, view.agent)
        return masked_view(view, Mask(fields)) if fields else view

    async def get(self, ref: str, watch: Watch = Watch.NONE) -> TaskView | None:
        row = await self._redis.script("view", ref, int(watch))
        return self.masked(_view(row)) if row else None

    async def page(
        self, tenant: str, wanted: TaskFilter, cursor: int | None, limit: int
    ) -> TaskPage:
        times = [to_instant(moment) if moment else "" for moment in (wanted.since, wanted.until)]
        indexes = (
            wanted.status,
            wanted.needs_person and OPEN_REQUESTS_INDEX,
            *tags(wanted.agent, wanted.labels),
        )
        conditions = (*times, *(index for index in indexes if index))
        rows: list[list[bytes]] = []
        below = _NO_CURSOR if cursor is None else cursor
        room = PAGE_BYTES
        while below and len(rows) <= limit and room >= 0:
            count = limit + 1 - len(rows)
            asked = (tenant, below, count, room, *conditions)
            reached, found = await self._redis.script("page", *asked)
            below, room = int(reached or 0), room - sum(len(row[2]) for row in found)
            rows += found
        more = len(rows) > limit or room < 0
        following = rows[:limit][-1][0].decode() if more else None
        tasks = []
        for row in rows[:limit]:
            with suppress(NewerFormat):  # It must not hide the others.
                tasks.append(self.masked(_view(row)))
        return TaskPage(tasks=tasks, next=following)


def _view(row: list[bytes]) -> TaskView:
    """Claims, timers and lanes change a status without a commit, so it is stored apart."""
    status, view = row[1].decode(), read_view(row[2])
    if view.final and row[3]:
        return view.model_copy(update={"discarded": row[3].decode()})
    if status == "waiting" and row[4]:
        return view.model_copy(update={"status": status, "waiting_for": NEWER_WORKER})
    if status == "waiting" and (row[5] or row[6]):
        held = (
            waiting_for_repair(row[5].decode(errors="replace"))
            if row[5]
            else waiting_for_start(int(row[6]))
        )
        return view.model_copy(update={"status": status, "waiting_for": held})
    if status == view.status:
        return view
    waiting_for = BEHIND_LANE if status == "waiting" else None
    return view.model_copy(update={"status": status, "waiting_for": waiting_for})
