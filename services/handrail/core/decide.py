"""Decides what a task does next. Workers enter the core here, mainly through `advance`."""

from msgspec import Struct

from handrail.core import requests
from handrail.core.calls import undo
from handrail.core.calls.environment import NO_CODE, Environment
from handrail.core.calls.machine import DecisionContext
from handrail.core.drivers import limits, workflow
from handrail.core.fold import apply_all
from handrail.core.model import events as ev
from handrail.core.model.commands import Command, Invoke, Wait, Work
from handrail.core.model.flow import Flow
from handrail.core.model.state import TaskState
from handrail.util.time import Instant


class Plan(Struct, frozen=True):
    """Holds the events to commit, and the work to start or the wait to begin after the commit."""

    task: TaskState  # The state after `events`.
    events: list[ev.AnyEvent]
    work: list[Work] = []
    wait: Wait | None = None


def decide(context: DecisionContext) -> list[Command]:
    """Returns the task's next commands, or an empty list if the task has finished.

    Stopping, an open request and a rewind each take precedence over running the current step.
    """
    flow, task, now = context.flow, context.task, context.now
    if task.finished:
        return []
    if task.stop:
        return undo.decide_stopping(context, task.stop)
    if request := task.request:
        if requests.has_expired(request, now):
            return _expire(context, request)
        return [requests.wait(task, request, now)]
    if task.rewind:
        return undo.undo_effects(context, task.rewind.undo) or [ev.Rewound()]
    if (start := task.accepted.start_at) and now < start:
        return [Wait(start, "its start time")]
    commands = workflow.decide(context)
    if error := limits.journal_limit_reached(flow, task, commands):
        return [undo.fail(context, ev.Ending("failed", error=error))]
    return commands


def advance(flow: Flow, task: TaskState, now: Instant, environment: Environment = NO_CODE) -> Plan:
    """Calls `decide` and applies its events, until the task needs work, must wait or has ended."""
    decided: list[ev.AnyEvent] = []
    while True:
        commands = decide(DecisionContext(flow, task, now, environment))
        events = [ev.stamp(command, now) for command in commands if isinstance(command, ev.Event)]
        if not events:
            break
        decided += events
        task = apply_all(task, events)
    work = [command for command in commands if isinstance(command, Work)]
    waits = [command for command in commands if isinstance(command, Wait)]
    return Plan(task, decided, work, min(waits, key=lambda wait: wait.until or 0, default=None))


def hold_back(plan: Plan, before: TaskState, postponed: list[Work], wait: Wait | None) -> Plan:
    """Returns the plan without the `postponed` work, and with `wait` as its wait.

    The start records of that work are dropped too, because its attempts will not be made. `before`
    is the state from which the plan was made.
    """
    calls = {work.call.id for work in postponed if isinstance(work, Invoke)}
    events = [e for e in plan.events if not (isinstance(e, ev.CallStarted) and e.call in calls)]
    return Plan(
        apply_all(before, events), events, [w for w in plan.work if w not in postponed], wait
    )


def recover(
    flow: Flow, task: TaskState, now: Instant, environment: Environment = NO_CODE
) -> list[ev.AnyEvent]:
    """Returns the events that a worker must record first when it claims the task.

    Each write that was left running gets an unknown outcome. A read that was left running needs no
    event, because it simply runs again.
    """
    return [
        ev.CallUnknown(
            write.id,
            write.attempt,
            "its worker was lost before it recorded an outcome",
            charged=False,
            may_land_later=not environment.has_stopped(flow.tools[write.tool], write),
            at=now,
        )
        for write in task.unsettled_writes
        if write.phase == "running"
    ]


def give_up(flow: Flow, task: TaskState, now: Instant) -> list[ev.AnyEvent]:
    """Returns the events that end a task whose workers keep dying.

    If the task was already stopping, it ends without undoing any more. If the task has an open
    request, no events are returned, so it goes on waiting for the person.
    """
    if task.request:
        return []
    if task.stop:
        return [ev.Stopping(task.stop.ending, undo=False, at=now)]
    error = ev.Problem("kills_workers", f"its worker was lost again and again in {task.visit.step}")
    failure = undo.fail(DecisionContext(flow, task, now), ev.Ending("failed", error=error))
    return [ev.stamp(failure, now)]


def _expire(context: DecisionContext, request: ev.Request) -> list[Command]:
    """Returns a `RequestExpired`. If it says `abort`, the event from `undo.fail` follows it."""
    expiry = requests.expire(context.flow, context.task, request)
    if expiry.then != "abort":
        return [expiry]
    assert request.call
    error = ev.Problem("approval_expired", f"nobody approved {request.tool} in time")
    return [
        expiry,
        undo.fail(context, ev.Ending("aborted", error=error), context.task.calls[request.call]),
    ]
