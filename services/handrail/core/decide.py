"""What a task does next."""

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
    """Decisions to commit, the state they lead to, and what to do once they are committed."""

    task: TaskState
    events: list[ev.AnyEvent]
    work: list[Work] = []
    wait: Wait | None = None


def decide(at: DecisionContext) -> list[Command]:
    flow, task, now = at.flow, at.task, at.now
    if task.finished:
        return []
    if task.stop:
        return undo.wind_down(at, task.stop)
    if request := task.request:
        if requests.has_expired(request, now):
            return _expire(at, request)
        return [requests.wait(task, request, now)]
    if task.rewind:
        return undo.unwind(at, task.rewind.undo) or [ev.Rewound()]
    if (start := task.accepted.start_at) and now < start:
        return [Wait(start, "its start time")]
    commands = workflow.decide(at)
    if error := limits.outgrown(flow, task, commands):
        return [undo.fail(at, ev.Ending("failed", error=error))]
    return commands


def advance(flow: Flow, task: TaskState, now: Instant, environment: Environment = NO_CODE) -> Plan:
    """Decide until the task needs the outside world."""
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


def hold_back(plan: Plan, before: TaskState, held: list[Work], wait: Wait | None) -> Plan:
    """The plan without some of its work, for which no intent may then be recorded."""
    calls = {work.call.id for work in held if isinstance(work, Invoke)}
    events = [e for e in plan.events if not (isinstance(e, ev.CallStarted) and e.call in calls)]
    return Plan(apply_all(before, events), events, [w for w in plan.work if w not in held], wait)


def recover(
    flow: Flow, task: TaskState, now: Instant, environment: Environment = NO_CODE
) -> list[ev.AnyEvent]:
    """What a new owner must record first. Reads in flight need nothing: they just run again."""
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
    """What to record of a task that goes on killing its workers."""
    if task.request:
        return []
    if task.stop:
        return [ev.Stopping(task.stop.ending, undo=False, at=now)]
    error = ev.Problem("kills_workers", f"its worker was lost again and again in {task.visit.step}")
    return [
        ev.stamp(undo.fail(DecisionContext(flow, task, now), ev.Ending("failed", error=error)), now)
    ]


def _expire(at: DecisionContext, request: ev.Request) -> list[Command]:
    expiry = requests.expire(at.flow, at.task, request)
    if expiry.then != "abort":
        return [expiry]
    assert request.call
    error = ev.Problem("approval_expired", f"nobody approved {request.tool} in time")
    return [expiry, undo.fail(at, ev.Ending("aborted", error=error), at.task.calls[request.call])]
