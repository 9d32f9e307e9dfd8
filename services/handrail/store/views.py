"""Views are stored beside journals, so that reading one costs the same at step 5 and step 500."""

from enum import IntEnum

from handrail.core.messages import Status, TaskPage, TaskView, WaitingFor
from handrail.store.connection import Connection

BEHIND_LANE = WaitingFor(
    reason="an earlier task of its conversation or one_at_a_time key", until=None
)


class Watch(IntEnum):
    """Which of a task's commits are announced."""

    NONE = 0
    RESTS = 1
    ALL = 2


class Views:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def get(self, ref: str, watch: Watch = Watch.NONE) -> TaskView | None:
        row = await self._redis.script("view", ref, int(watch))
        return _view(row) if row else None

    async def page(
        self, tenant: str, status: Status | None, cursor: int | None, limit: int
    ) -> TaskPage:
        index = f"{tenant}:{status}" if status else tenant
        below = "+inf" if cursor is None else f"({cursor}"
        rows = await self._redis.script("page", index, below, limit + 1)
        following = rows[limit - 1][0].decode() if len(rows) > limit else None
        return TaskPage(tasks=[_view(row) for row in rows[:limit]], next=following)


def _view(row: list[bytes]) -> TaskView:
    """Claims, timers and lanes change a status without a commit, so it is stored apart."""
    status, view = row[1].decode(), TaskView.model_validate_json(row[2])
    if view.final and row[3]:
        return view.model_copy(update={"discarded": row[3].decode()})
    if status == view.status:
        return view
    waiting_for = BEHIND_LANE if status == "waiting" else None
    return view.model_copy(update={"status": status, "waiting_for": waiting_for})
