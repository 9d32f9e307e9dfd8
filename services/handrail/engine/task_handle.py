"""Commits events to an existing task, both for the worker that holds its lease and for others."""

from collections.abc import Collection, Sequence

import msgspec

from handrail.api.messages import Refusal
from handrail.api.responses import Status, TaskView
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

_EVENTS_THAT_CHANGE_NO_VIEW = (ev.ModelReplied, ev.CallPlanned, ev.CallStarted, ev.CallSucceeded)


class LeaseLost(Exception):
    """The worker no longer owns the task, so its commit was rejected."""


def unknown_task(task_id: str) -> Refusal:
    return Refusal("unknown_task", f"there is no task {task_id!r}")


class TaskHandle:
    """Holds a task's state as of one version of its journal, and commits events on top of that.

    `lease` is None unless the caller is the worker that owns the task.
    """

    def __init__(
        self, app: AppContext, flow: Flow, journal: JournalSlice, lease: str | None
    ) -> None:
        self._app = app
        self._project = app.project  # `flow` has the safety settings of this project.
        self._last_commit_id = journal.last_commit_id
        self._mask: Mask | None = None
        self.ref = journal.ref
        self.lease = lease
        self.version = journal.version
        self.flow = flow
        self.state = replay(journal.events)
        # Redis reports these two with each claim and commit. A gate is degraded if it is paused, or
        # if its breaker has recorded failures.
        self.watch: int = Watch.NONE
        self.degraded_gates: Collection[bytes] = ()
        # The worker's limiter fills `reservations` and `ended_calls` with what the next commit is
        # to reserve and to release. It reads `refusals` to learn which reservations were refused.
        self.reservations: list[Reservation] = []
        self.ended_calls: dict[str, Millis] = {}
        self.refusals: list[RefusedReservation] = []

    @classmethod
    async def of(
        cls, app: AppContext, journal: JournalSlice, lease: str | None = None
    ) -> "TaskHandle":
        """Returns a handle for a whole journal. Raises Refusal if the journal is empty."""
        if not journal.events:
            raise unknown_task(journal.ref.partition(":")[2])
        accepted = journal.events[0]
        assert isinstance(accepted, ev.TaskAccepted)
        return cls(app, await app.flow(accepted), journal, lease)

    @classmethod
    async def read(cls, app: AppContext, ref: str) -> "TaskHandle":
        """Reads a task, without a lease. Raises Refusal if there is no such task."""
        return await cls.of(app, await app.store.journal.read(ref))

    async def follow_configuration(self) -> None:
        """Applies the current approvers and safety settings to `flow`, after any reload."""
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
        """Appends events, reschedules the task as `move` says, and returns whether that worked.

        After False, the caller must decide again. Either another commit came first, and `state` now
        includes it, or a reservation was refused and is in `refusals`.

        `after` is the state with `events` applied, if the caller has it already. If the task parks,
        `wait` says what it waits for.

        Raises LeaseLost if the handle's lease is lost. A handle without a lease raises
        StoreUnavailable if Redis is down, the task was erased, or a failover lost its last events.
        """
        after = after or apply_all(self.state, events)
        commit = self._build_commit(events, move, after, wait, progress)
        self.reservations, self.ended_calls = [], {}
        reply = await self._app.store.journal.commit(commit)
        if isinstance(reply, RefusedReservation):
            self.refusals.append(reply)
            return False
        if self.lease:
            was_stale = isinstance(reply, Fenced | JournalSlice)
            self._app.usage_stats.count_decision(after.accepted.tenant, was_stale=was_stale)
        if isinstance(reply, Fenced):
            if self.lease:
                raise LeaseLost(self.ref)
            raise StoreUnavailable("the task was erased, or a failover lost its commits; try again")
        if isinstance(reply, JournalSlice):
            self._catch_up(reply)
            return False
        if after.finished and not self.state.finished:
            metrics.FINISHED.labels(commit.status).inc()
        self._app.usage_stats.count_events(self.state, events)
        milestones.committed(self.flow, self.state, after, events)
        self.state, self._last_commit_id = after, commit.id
        self.version += bool(events)
        self.watch, self.degraded_gates = reply.watch, reply.degraded_gates
        self._app.publisher.announce_runnable(reply.runnable)
        self._app.outbox.send_in_background(commit.messages)
        return True

    def _build_commit(
        self,
        events: Sequence[ev.AnyEvent],
        move: Move,
        after: TaskState,
        wait: Wait | None,
        progress: bool,
    ) -> Commit:
        move = "finish" if after.finished else move
        status = self._new_status(after, move)
        self._update_mask(events)
        # A view is costly to build, so only a commit that can have changed it stores a new one.
        keeps_view = move == "stay" and (
            not self.lease or all(isinstance(e, _EVENTS_THAT_CHANGE_NO_VIEW) for e in events)
        )
        new_view: TaskView | None = None
        if status and not keeps_view:
            new_view = view(after, status, wait, self.flow, self._mask_of)
        is_published = any(isinstance(event, PUBLISHED_EVENTS) for event in events)
        messages = messages_for(after, new_view, self.version) if new_view and is_published else []
        # A `CardSent` can change the view, which lists the people whom a card did not reach. The
        # new view is stored, but it is not published.
        if keeps_view and after.request_event and any(isinstance(e, ev.CardSent) for e in events):
            new_view = view(after, "waiting", flow=self.flow, mask_of=self._mask_of)
        is_asking = bool(after.request_event)
        return Commit(
            ref=self.ref,
            version=self.version,
            lease=self.lease,
            events=events,
            move=move,
            status=status,
            view=new_view,
            due=wait.until if wait else None,
            wait_at=wait.gate if wait else None,
            progress=progress,
            messages=messages,
            deliveries=deliveries_for(self.state, after, events),
            asking=is_asking if is_asking != bool(self.state.request_event) else None,
            reservations=self.reservations,
            ended_calls=self.ended_calls,
            id=new_commit_id() if events else self._last_commit_id,
            follows=self._last_commit_id if self.lease else "",
        )

    def _catch_up(self, missed: JournalSlice) -> None:
        self.state = apply_all(self.state, missed.events)
        self.version, self._last_commit_id = missed.version, missed.last_commit_id
        self._update_mask(missed.events)

    def _mask_of(self, task: TaskState) -> Mask:
        """Returns the task's mask. It is built from the whole task once, and then kept updated."""
        self._mask = self._mask or Mask.of(task)
        return self._mask

    def _update_mask(self, events: Sequence[ev.AnyEvent]) -> None:
        if self._mask:
            self._mask.learn(msgspec.to_builtins(events))

    def _new_status(self, after: TaskState, move: Move) -> Status | None:
        """Returns the status that a commit gives the task, or None if that does not change."""
        if after.finished:
            return after.finished.ending.status
        if move == "park":
            return "waiting"
        if move == "stay" and not self.lease:
            return None
        if after.undoing:
            return "undoing"
        return "queued" if move == "wake" else "running"
