"""Reads and lists the views of tasks.

A view is stored beside its journal, so that reading it costs the same at step 5 and at step 500.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple, TypeAlias

from handrail.api.filters import TaskFilter, tags
from handrail.api.responses import TaskPage, TaskView, WaitingFor
from handrail.api.views import masked_view
from handrail.core.masking import Mask
from handrail.store.constants import OPEN_REQUESTS_INDEX, Watch
from handrail.store.formats import NewerFormat, read_view
from handrail.store.redis.connection import Connection
from handrail.util.time import Instant, to_datetime, to_instant

# Takes a tenant and an agent, and returns the fields that are now configured as sensitive.
SensitiveFields: TypeAlias = Callable[[str, str], Collection[str]]

PAGE_BYTES = 4 << 20  # A page ends early once its views are larger than this.
_ABOVE_ALL_SEQS = 2**53

_WAITING_FOR_SERIAL_QUEUE = WaitingFor(
    reason="an earlier task of its conversation or one_at_a_time key", until=None
)
_WAITING_FOR_NEWER_WORKER = WaitingFor(reason="a worker of a later release", until=None)


def waiting_for_start(start: Instant) -> WaitingFor:
    return WaitingFor(reason="its start time", until=to_datetime(start))


def waiting_for_repair(error: str) -> WaitingFor:
    return WaitingFor(reason=f"a retry, after a Redis command failed: {error}", until=None)


class _Row(NamedTuple):
    """Holds the fields of a task that `view_row` in prelude.lua returns."""

    seq: bytes
    status: bytes
    view: bytes
    draft: bytes | None
    was_put_back: bytes | None
    script_error: bytes | None
    start: bytes | None


class Views:
    def __init__(self, redis: Connection, sensitive_fields: SensitiveFields) -> None:
        self._redis = redis
        self._sensitive_fields = sensitive_fields

    def masked(self, view: TaskView) -> TaskView:
        """Masks the fields that have become sensitive since the view was stored."""
        fields = self._sensitive_fields(view.tenant, view.agent)
        return masked_view(view, Mask(fields)) if fields else view

    async def get(self, ref: str, watch: Watch = Watch.NONE) -> TaskView | None:
        """Returns a task's current view, and raises its watch level to `watch`."""
        row = await self._redis.script("read_view", ref, int(watch))
        return self.masked(_current_view(_Row(*row))) if row else None

    async def page(
        self, tenant: str, task_filter: TaskFilter, cursor: int | None, limit: int
    ) -> TaskPage:
        """Returns up to `limit` matching tasks, newest first, from an earlier page's cursor on."""
        conditions = _conditions(task_filter)
        rows: list[_Row] = []
        below_seq = _ABOVE_ALL_SEQS if cursor is None else cursor
        bytes_left = PAGE_BYTES
        while below_seq and len(rows) <= limit and bytes_left >= 0:
            max_count = limit + 1 - len(rows)  # The extra row shows that there is another page.
            next_seq, found = await self._redis.script(
                "list_tasks", tenant, below_seq, max_count, bytes_left, *conditions
            )
            new_rows = [_Row(*row) for row in found]
            rows += new_rows
            below_seq = int(next_seq or 0)
            bytes_left -= sum(len(row.view) for row in new_rows)
        has_more = len(rows) > limit or bytes_left < 0
        rows = rows[:limit]
        tasks = []
        for row in rows:
            with suppress(NewerFormat):  # One unreadable task must not hide the others.
                tasks.append(self.masked(_current_view(row)))
        return TaskPage(tasks=tasks, next=rows[-1].seq.decode() if has_more else None)


def _conditions(task_filter: TaskFilter) -> list[int | str]:
    """Returns the last arguments of list_tasks.lua: the two times, and then the indexes."""
    since = to_instant(task_filter.since) if task_filter.since else ""
    before = to_instant(task_filter.until) if task_filter.until else ""
    indexes = (
        task_filter.status,
        OPEN_REQUESTS_INDEX if task_filter.needs_person else None,
        *tags(task_filter.agent, task_filter.labels),
    )
    return [since, before, *(index for index in indexes if index)]


def _current_view(row: _Row) -> TaskView:
    """Returns the stored view, updated with what has happened since it was committed.

    Claims, timers and serial queues change a task's status without a commit. A task is also parked
    without a commit if a worker cannot read it, or if a Lua script fails.
    """
    status, view = row.status.decode(), read_view(row.view)
    if view.final and row.draft:
        return view.model_copy(update={"discarded": row.draft.decode()})
    waiting_for = _uncommitted_wait(row) if status == "waiting" else None
    if waiting_for is None:
        if status == view.status:
            return view
        waiting_for = _WAITING_FOR_SERIAL_QUEUE if status == "waiting" else None
    return view.model_copy(update={"status": status, "waiting_for": waiting_for})


def _uncommitted_wait(row: _Row) -> WaitingFor | None:
    """Returns what a waiting task waits for, if its row has a field that says so."""
    if row.was_put_back:
        return _WAITING_FOR_NEWER_WORKER
    if row.script_error:
        return waiting_for_repair(row.script_error.decode(errors="replace"))
    return waiting_for_start(int(row.start)) if row.start else None
