"""Explains why a task is not moving, and what would move it."""

import shlex
from collections.abc import Iterator, Sequence

from handrail.api.admin import Cause, Explanation, Pause, Reason
from handrail.api.describe import who_decides
from handrail.api.overview import WorkerView
from handrail.api.responses import RequestView, TaskView, WaitingFor
from handrail.engine.context import AppContext
from handrail.engine.task_handle import TaskHandle, unknown_task
from handrail.store import CommandFailed, NewerFormat, ref_of
from handrail.store.admin import QueuePosition, SchedulingState
from handrail.store.views import waiting_for_repair, waiting_for_start
from handrail.util.time import to_datetime

_UPGRADE = "Run the newest release on every replica."
_RAISE_QUOTA = "Wait, or raise the tenant's quota."
_RAISE_BUDGET = "Wait, or raise the tenant's budget."
_NO_ACTION_NEEDED = "It continues by itself."

# The cause, detail and remedy for a task in a gate's wait queue. The key is the first word of
# `QueuePosition.reason`, which names the limit that holds the queue back.
_LIMITS: dict[str, tuple[Cause, str, str]] = {
    "rate": ("quota", "The rate quota of {} is used up.", _RAISE_QUOTA),
    "concurrency": ("quota", "The concurrency quota of {} is in use.", _RAISE_QUOTA),
    "breaker": (
        "breaker",
        "The breaker of {} has opened, after too many calls failed.",
        "Repair its server. Probes then close the breaker.",
    ),
    "reserved": ("budget", "Calls in flight have reserved the tenant's budget.", _RAISE_BUDGET),
    "wait": ("budget", "The tenant's budget for this period is spent.", _RAISE_BUDGET),
}
_CLEARING: tuple[Cause, str, str] = (
    "quota",
    "The wait queue at {} is clearing.",
    _NO_ACTION_NEEDED,
)

# The cause and remedy for a task that waits on a timer. The key is how the wait's reason begins.
_WAITS: dict[str, tuple[Cause, str]] = {
    "a worker that has": ("missing_code", "Start a worker whose configuration has it."),
    "a retry": ("back_off", _NO_ACTION_NEEDED),
    "": ("timer", _NO_ACTION_NEEDED),
}


async def explain(app: AppContext, tenant: str, task_id: str) -> Explanation:
    """Returns the reasons why a task is not moving. Raises Refusal if there is no such task."""
    store = app.store
    if (found := await store.admin.scheduling_state(ref_of(tenant, task_id))) is None:
        raise unknown_task(task_id)
    scheduling, view = found[0], store.views.masked(found[1])
    try:
        fork = (await TaskHandle.read(app, scheduling.ref)).state.fork
    except NewerFormat as error:
        reasons = [Reason(cause="newer_format", detail=f"{error.detail}.", remedy=_UPGRADE)]
    except CommandFailed as error:
        reasons = [_damaged(str(error), scheduling)]
    else:
        if view.final:
            reasons = [_finished(view, fork.task_id if fork else None)]
        else:
            pauses, workers = await store.gates.pauses(tenant), await store.fleet.workers()
            reasons = list(_unfinished(scheduling, view, pauses, workers, app.now()))
    return Explanation(task_id=view.task_id, status=scheduling.status, reasons=reasons)


def _finished(view: TaskView, fork: str | None) -> Reason:
    remedy = "There is nothing left to do."
    if fork:
        remedy = f"Its work went on as {fork}."
    elif view.status != "succeeded":
        remedy = f"handrail retry {shlex.quote(view.task_id)}"
    detail = f"It has {view.status}" if view.status != "aborted" else "It was aborted"
    detail += f": {view.error.detail}" if view.error else "."
    detail += "".join(f" {left.tool} was not undone: {left.why}." for left in view.not_undone[:5])
    if view.not_undone:
        detail += " Retention keeps it until an operator erases it."
    return Reason(cause="finished", detail=detail, remedy=remedy, since=view.finished_at)


def _unfinished(
    scheduling: SchedulingState,
    view: TaskView,
    pauses: Sequence[Pause],
    workers: Sequence[WorkerView],
    now: int,
) -> Iterator[Reason]:
    """Yields the reasons for an unfinished task.

    What the task is doing or waiting for comes first. Then comes each pause that applies to it, and
    finally the lack of workers, if none is alive.
    """
    paused = [_paused(pause) for pause in pauses if pause.agent in (None, view.agent)]
    if scheduling.claimed is not None:
        yield _leased(scheduling, view, now)
    elif scheduling.was_put_back:
        detail = "The worker that claimed it runs an earlier release, and could not read it."
        yield Reason(cause="newer_format", detail=detail, remedy=_UPGRADE)
    elif scheduling.error and scheduling.status == "waiting":
        yield _damaged(scheduling.error, scheduling)
    elif scheduling.start:
        yield _waiting_for_timer(waiting_for_start(scheduling.start))
    elif scheduling.behind:
        first = scheduling.behind.partition(":")[2]
        detail = f"It is behind {first}, of the same conversation or one_at_a_time key."
        yield Reason(cause="lane", detail=detail, remedy=f"handrail explain {shlex.quote(first)}")
    elif scheduling.suspect or scheduling.ahead is not None:
        yield from _runnable(scheduling, workers)
    elif scheduling.wait_queue:
        # If the task is parked because of a pause, `paused` explains that below.
        if not (paused and scheduling.wait_queue.gate.split(":")[1] == "paused"):
            yield _in_wait_queue(scheduling.wait_queue)
    elif view.requests:
        yield from (_waiting_for_person(view, request) for request in view.requests)
    elif view.waiting_for:
        yield _waiting_for_timer(view.waiting_for)
    yield from paused
    if not workers:
        yield Reason(cause="no_worker", detail="No worker is alive.", remedy="handrail worker")


def _damaged(error: str, scheduling: SchedulingState) -> Reason:
    """Explains a task whose data in Redis is damaged, so that a Redis command fails on it."""
    remedy = "Repair what the error names. The task is tried again, at least once an hour."
    until = to_datetime(scheduling.due) if scheduling.due else None
    detail = f"It waits for {waiting_for_repair(error).reason}"
    return Reason(cause="back_off", detail=detail, remedy=remedy, until=until)


def _leased(scheduling: SchedulingState, view: TaskView, now: int) -> Reason:
    until = to_datetime(scheduling.due) if scheduling.due else None
    detail = f"A worker holds its lease, and is at step {view.step}."
    remedy = "It is moving. If the worker has died, another takes over when the lease runs out."
    if scheduling.due and scheduling.due <= now:
        detail, remedy = "Its worker has let the lease run out.", "It is about to be queued again."
    since = to_datetime(scheduling.claimed) if scheduling.claimed else None
    return Reason(cause="running", detail=detail, remedy=remedy, since=since, until=until)


def _runnable(scheduling: SchedulingState, workers: Sequence[WorkerView]) -> Iterator[Reason]:
    if scheduling.suspect:
        detail = (
            f"It has lost {scheduling.expired_leases} workers without progress, so it is a suspect."
        )
        remedy = "It runs once a worker has no other suspect. Look for crashes in workers' logs."
        yield Reason(cause="suspect", detail=detail, remedy=remedy)
    else:
        detail = f"It is ready to run, behind {scheduling.ahead} of its tenant's tasks."
        yield Reason(cause="queued", detail=detail, remedy="A worker with a free slot takes it.")
    if scheduling.max_running:
        detail = f"The tenant is at its max_running of {scheduling.max_running}."
        remedy = "Wait for one of its tasks to end or park, or raise max_running."
        yield Reason(cause="max_running", detail=detail, remedy=remedy)
    elif workers and all(worker.running >= worker.concurrency for worker in workers):
        remedy = "Add workers, or raise their --concurrency."
        yield Reason(cause="workers_busy", detail="Every worker's slots are full.", remedy=remedy)


def _in_wait_queue(position: QueuePosition) -> Reason:
    """Explains a task that is parked at a gate."""
    _, kind, name = position.gate.split(":", 2)
    cause, detail, remedy = _LIMITS.get(position.reason.partition(" ")[0], _CLEARING)
    if kind == "paused":
        cause, detail = "paused", "Its pause has just been lifted."
    detail = f"{detail.format(name)} It is number {position.ahead + 1} in line."
    until = to_datetime(position.retry_at) if position.retry_at else None
    return Reason(cause=cause, detail=detail, remedy=remedy, until=until)


def _waiting_for_person(view: TaskView, request: RequestView) -> Reason:
    who = who_decides(request.approvers, request.required)
    about = request.tool if request.kind == "approval" else request.text
    detail = f"It waits for {who}. {request.kind.replace('_', ' ').capitalize()}: {about}"
    if request.kind == "approval" and request.approved_by:
        detail += f"\nApproved so far by {', '.join(request.approved_by)}."
    if request.undelivered:
        detail += f"\nIts card has not reached everyone: {request.undelivered}"
    choices = ", ".join([*request.decisions, *["override"] * (request.kind == "failure")])
    remedy = f"Decide it ({choices}): handrail show {shlex.quote(view.task_id)}"
    return Reason(cause="person", detail=detail, remedy=remedy, until=request.expires_at)


def _waiting_for_timer(wait: WaitingFor) -> Reason:
    cause, remedy = next(row for start, row in _WAITS.items() if wait.reason.startswith(start))
    until = None if cause == "missing_code" else wait.until
    return Reason(cause=cause, detail=f"It waits for {wait.reason}", remedy=remedy, until=until)


def _paused(pause: Pause) -> Reason:
    detail = f"{pause.by} has paused {pause.agent or 'the tenant'}"
    detail += f": {pause.comment}" if pause.comment else "."
    remedy = f"handrail resume {pause.agent or '--all'}"
    return Reason(cause="paused", detail=detail, remedy=remedy, since=pause.since)
