"""The one way that events reach a journal, for a task's owner and for anyone else."""

from collections.abc import Collection, Sequence

import msgspec

from handrail.api.messages import Refusal
from handrail.api.responses import Status
from handrail.api.views import view
from handrail.core.fold import apply_all, replay
from handrail.core.masking import Mask
from handrail.core.model import events as ev
from handrail.core.model.commands import Wait
from handrail.core.model.flow import Flow
from handrail.core.model.state import TaskState
from handrail.engine.context import AppContext
from handrail.engine.outgoing import PUBLISHED_EVENTS, deliveries_for, messages_for
from handrail.store import StoreUnavailable, Watch, retry_while_unavailable
from handrail.store.gates import RefusedReservation, Reservation
from handrail.store.journal import Commit, Fenced, JournalSlice, Move, new_commit_id
from handrail.telemetry import metrics, milestones
from handrail.util.time import Millis

# A view is stored again only by a commit that can have changed it.
_UNSEEN = (ev.ModelReplied, ev.CallPlanned, ev.CallStarted, ev.CallSucceeded)


class LeaseLost(Exception):
    pass


def unknown_task(task_id: str) -> Refusal:
    return Refusal("unknown_task", f"there is no task {task_id!r}")


class TaskHandle:
    """A task as of some version of its journal."""

    def __init__(self, app: AppContext, flow: Flow, tail: JournalSlice, lease: str | None) -> None:
        self._app, self.lease = app, lease
        self._project = app.project
        self.ref, self.version, self._last = tail.ref, tail.version, tail.last
        self.flow, self.state = flow, replay(tail.events)
        self.watch: int = Watch.NONE
        self.degraded_gates: Collection[bytes] = ()
        self.reservations: list[Reservation] = []  # What the next commit must reserve,
        self.ended: dict[str, Millis] = {}  # and give back.
        self.refusals: list[RefusedReservation] = []
        self._mask: Mask | None = None

    @classmethod
    async def of(
        cls, app: AppContext, tail: JournalSlice, lease: str | None = None
    ) -> "TaskHandle":
        if not tail.events:
            raise unknown_task(tail.ref.partition(":")[2])
        accepted = tail.events[0]
        assert isinstance(accepted, ev.TaskAccepted)
        return cls(app, await app.flow(accepted), tail, lease)

    @classmethod
    async def read(cls, app: AppContext, ref: str) -> "TaskHandle":
        """Raises Refusal if there is no such task."""
        return await cls.of(app, await app.store.journal.read(ref))

    async def follow_configuration(self) -> None:
        if self._project is not self._app.project:
            self._project = self._app.project
            self.flow = await retry_while_unavailable(lambda: self._app.flow(self.state.accepted))

    async def commit(
        self,
        events: Sequence[ev.AnyEvent],
        move: Move,
        *,
        after: TaskState | None = None,
        wait: Wait | None = None,
        progress: bool = False,
    ) -> bool:
        """False if others' events came first, or a pass was refused. Then decide again.

        Raises LeaseLost for an owner, and StoreUnavailable for anyone else.
        """
        after = after or apply_all(self.state, events)
        move = "finish" if after.finished else move
        status = self._status(after, move)
        unseen = move == "stay" and (not self.lease or all(isinstance(e, _UNSEEN) for e in events))
        self._learn(events)
        shown = None
        if status and not unseen:
            shown = view(after, status, wait, self.flow, self._mask_of)
        is_news = any(isinstance(event, PUBLISHED_EVENTS) for event in events)
        letters = messages_for(after, shown, self.version) if shown and is_news else []
        if unseen and after.asking and any(isinstance(event, ev.CardSent) for event in events):
            shown = view(after, "waiting", flow=self.flow, mask_of=self._mask_of)
        due, line = (wait.until, wait.line) if wait else (None, None)
        asking, reservations, self.reservations = bool(after.asking), self.reservations, []
        ended, self.ended = self.ended, {}
        commit_id = new_commit_id() if events else self._last
        reply = await self._app.store.journal.commit(
            Commit(
                ref=self.ref,
                version=self.version,
                lease=self.lease,
                events=events,
                move=move,
                status=status,
                view=shown,
                due=due,
                line=line,
                progress=progress,
                letters=letters,
                deliveries=deliveries_for(self.state, after, events),
                asking=asking if asking != bool(self.state.asking) else None,
                reservations=reservations,
                ended=ended,
                id=commit_id,
                follows=self._last if self.lease else "",
            )
        )
        if isinstance(reply, RefusedReservation):
            self.refusals.append(reply)
            return False
        if self.lease:
            self._app.usage_stats.decided(
                after.accepted.tenant, drifted=isinstance(reply, Fenced | JournalSlice)
            )
        if isinstance(reply, Fenced):
            if self.lease:
                raise LeaseLost(self.ref)
            raise StoreUnavailable("the task was erased or rewound meanwhile; read it again")
        if isinstance(reply, JournalSlice):
            self.state, self.version = apply_all(self.state, reply.events), reply.version
            self._last = reply.last
            self._learn(reply.events)
            return False
        if after.finished and not self.state.finished:
            metrics.FINISHED.labels(status).inc()
        self._app.usage_stats.committed(self.state, events)
        milestones.committed(self.flow, self.state, after, events)
        self.state, self.version, self._last = after, self.version + bool(events), commit_id
        self.watch, self.degraded_gates = reply.watch, reply.degraded_gates
        self._app.publisher.announce_runnable(reply.runnable)
        self._app.outbox.post(letters)
        return True

    def _mask_of(self, task: TaskState) -> Mask:
        """Read the whole task only for its first mask, which then learns from each new event."""
        self._mask = self._mask or Mask.of(task)
        return self._mask

    def _learn(self, events: Sequence[ev.AnyEvent]) -> None:
        if self._mask:
            self._mask.learn(msgspec.to_builtins(events))

    def _status(self, task: TaskState, move: Move) -> Status | None:
        if task.finished:
            return task.finished.ending.status
        if move == "park":
            return "waiting"
        if move == "stay" and not self.lease:
            return None
        return "undoing" if task.undoing else "queued" if move == "wake" else "running"
