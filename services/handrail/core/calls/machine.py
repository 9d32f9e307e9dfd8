"""The one machine that every call goes through: check, guard, approve, attempt, reconcile."""

from itertools import count

from msgspec import Struct

from handrail.core import requests
from handrail.core.approvals import policy as approvals
from handrail.core.calls import privilege, repeats
from handrail.core.calls.environment import NO_CODE, Environment, Unrepeatable
from handrail.core.model import events as ev
from handrail.core.model.commands import Command, Invoke, Wait
from handrail.core.model.flow import Flow, Tool
from handrail.core.model.state import Call, TaskState
from handrail.util.hashing import digest
from handrail.util.text import shorten
from handrail.util.time import CLOCK_ERROR, Instant, Millis

# A write is sent this soon after its intent, or never. That bounds when it can still land.
SEND_WINDOW: Millis = 3_000
GUARD_HOLDS: Millis = 10_000
FIRST_BACKOFF: Millis = 500
LONGEST_BACKOFF: Millis = 30_000

_RULE = Tool("rule", level="read", retries=0)


class DecisionContext(Struct, frozen=True):
    """Everything that a decision may depend on."""

    flow: Flow
    task: TaskState
    now: Instant
    environment: Environment = NO_CODE


def tool_of(flow: Flow, call: Call) -> Tool:
    return _RULE if call.role == "rule" else flow.tools[call.tool]


def is_write(flow: Flow, call: Call) -> bool:
    return call.role in ("tool", "undo") and flow.tools[call.tool].level != "read"


def drive(at: DecisionContext, call: Call) -> list[Command]:
    """What a call needs next. Nothing, once it is settled."""
    match call.phase:
        case "running":
            return [Invoke(f"{call.id} {call.attempt}", call)]
        case "unknown":
            return _settle(at, call)
        case "retrying" if _out_of_retries(at, call):
            return [ev.CallAbandoned(call.id, "tool_failed", call.error or "")]
        case "planned" if call.denial and (pending := _look_again(at, call)):
            return pending
        case "planned" | "retrying":
            return (_clear(at, call) if call.role == "tool" else []) or _attempt(at, call)
    return []


def obtain(at: DecisionContext, plan: ev.CallPlanned) -> Call | list[Command]:
    """The settled call, or what it needs next."""
    call = at.task.calls.get(plan.call)
    return [plan] if call is None else drive(at, call) or call


def backoff(task: TaskState, name: str, failures: int) -> Millis:
    """Doubles, with jitter that every worker computes alike."""
    if not failures:
        return 0
    ceiling: int = min(FIRST_BACKOFF << min(failures - 1, 16), LONGEST_BACKOFF)
    return ceiling + int(digest(task.accepted.run_id, name, failures), 16) % (ceiling // 4)


def retries_end(flow: Flow, call: Call) -> Instant | None:
    """From when the tool's deadline allows no more retries."""
    deadline = tool_of(flow, call).deadline
    return call.began_at + deadline if deadline and call.failures else None


def _clear(at: DecisionContext, call: Call) -> list[Command]:
    """What stands between a tool call and its attempt."""
    tool = at.flow.tools[call.tool]
    if objection := privilege.objection(tool, at.task.accepted, call.arguments):
        return [ev.CallAbandoned(call.id, "forbidden", objection)]
    if fault := tool.schema.fault(call.arguments):
        return [ev.CallAbandoned(call.id, "invalid_arguments", fault)]
    need = approvals.outstanding(at.flow, at.task, call)
    if pending := _resolve(at, call, is_shown=bool(need or call.votes)):
        return pending
    if call.resolved and (objection := privilege.objection_to_values(tool, call.resolved)):
        return [ev.CallAbandoned(call.id, "forbidden", objection)]
    is_repeat = need and need.approval is approvals.FOR_A_REPEAT
    if is_repeat and (first := repeats.just_made(at.task, call)):
        return [ev.CallReused(call.id, first.id)]
    if tool.has_guard and (pending := _guard(at, call, "before" if need else "after")):
        return pending
    if at.task.accepted.dry_run and tool.level != "read":
        return [ev.CallSimulated(call.id, call.tool, call.effective, need is not None)]
    return [requests.for_approval(at.flow, at.task, call, need, at.now)] if need else []


def _resolve(at: DecisionContext, call: Call, is_shown: bool) -> list[Command]:
    """Record the arguments that would run now, if they are not the ones on record."""
    try:
        arguments = at.environment.resolve(at.flow.tools[call.tool], call)
    except ValueError as error:
        return [ev.CallAbandoned(call.id, "invalid_arguments", shorten(str(error), 500))]
    except Unrepeatable:
        why = "its validators give other arguments each time, so they cannot be approved"
        return [ev.CallAbandoned(call.id, "forbidden", why)] if is_shown else []
    # In Python 50.0 equals 50, but a service may tell them apart.
    is_same = arguments is call.effective or digest(arguments) == digest(call.effective)
    return [] if is_same else [ev.CallResolved(call.id, arguments)]


def _guard(at: DecisionContext, call: Call, stage: str) -> list[Command]:
    plans = (_companion(call, "guard", f"{stage}.{call.manual_retries}.{n}") for n in count())
    plan = next(p for p in plans if not _has_lapsed(at, call, at.task.calls.get(p.call)))
    guard = obtain(at, plan)
    if not isinstance(guard, Call):
        return guard
    if guard.result is True:
        return []
    why = guard.result if isinstance(guard.result, str) else guard.error
    return [ev.CallAbandoned(call.id, "guard", why or "its guard does not allow it now")]


def _has_lapsed(at: DecisionContext, call: Call, guard: Call | None) -> bool:
    """A quota or a retry can keep a call waiting until its guard's word is old."""
    if guard is None or guard.result is not True:
        return False
    return at.now > guard.ended_at + GUARD_HOLDS or guard.arguments != call.effective


def _attempt(at: DecisionContext, call: Call) -> list[Command]:
    if call.phase != "planned" and at.now < (due := _retry_at(at.task, call)):
        return [Wait(due, f"a retry of {call.tool} after: {call.error}")]
    if not is_write(at.flow, call):
        return [ev.CallStarted(call.id, call.tool, call.attempt + 1)]
    tool, send_by = at.flow.tools[call.tool], at.now + SEND_WINDOW
    started = ev.CallStarted(
        call.id,
        call.tool,
        call.attempt + 1,
        key=at.task.key(call),
        send_by=send_by,
        settles_at=send_by + max(tool.timeout, tool.settles_within or 0) + CLOCK_ERROR,
        process=at.environment.process(tool) if tool.has_reconcile else None,
    )
    return [started]


def _settle(at: DecisionContext, call: Call) -> list[Command]:
    """A write of unknown outcome is never passed off as a failure, which invites a repeat."""
    assert call.started
    tool, forward = at.flow.tools[call.tool], call.role == "tool"
    if tool.idempotent and not _out_of_retries(at, call) and not (forward and at.task.stop):
        return _attempt(at, call)
    if forward and tool.on_unknown == "continue":
        return [ev.CallAssumed(call.id)]
    if at.now < call.started.settles_at:
        return [Wait(call.started.settles_at, f"{call.tool} to settle after: {call.error}")]
    pending = _reconcile(at, call, str(call.attempt), believe_no=not call.may_still_run)
    return pending or [requests.for_unknown_outcome(at.flow, at.task, call)]


def _look_again(at: DecisionContext, call: Call) -> list[Command]:
    """A write that was still running may have landed while the person looked for it."""
    return (
        _reconcile(at, call, f"{call.attempt}.again", believe_no=False)
        if call.may_still_run
        else []
    )


def _reconcile(
    at: DecisionContext, call: Call, occasion: str, *, believe_no: bool
) -> list[Command]:
    """Ask the tool's `reconcile`. Return nothing if its answer settles nothing."""
    if call.role != "tool" or not at.flow.tools[call.tool].has_reconcile:
        return []
    found = obtain(at, _companion(call, "reconcile", occasion))
    if not isinstance(found, Call):
        return found
    match found.result:
        case {"happened": bool(happened)} if happened or believe_no:
            return [ev.CallReconciled(call.id, happened, found.result.get("result"), found.next)]
    return []


def _companion(call: Call, role: ev.Role, occasion: str) -> ev.CallPlanned:
    return ev.CallPlanned(f"{call.id}#{role}.{occasion}", call.tool, call.effective, role, call.id)


def _out_of_retries(at: DecisionContext, call: Call) -> bool:
    retries = at.flow.steps[at.task.visit.step].retries if call.role in ("tool", "rule") else None
    if (end := retries_end(at.flow, call)) and max(at.now, _retry_at(at.task, call)) >= end:
        return True
    return call.failures > (tool_of(at.flow, call).retries if retries is None else retries)


def _retry_at(task: TaskState, call: Call) -> Instant:
    return call.ended_at + max(call.retry_after, backoff(task, call.id, call.failures))
