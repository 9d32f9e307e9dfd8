"""Decides what a call needs next. Tools, their companions and rules all go through this machine.

A call is in one of seven phases. The last three are *settled*: the step or agent can go on.

    planned    The call is waiting for its checks, its guard or its approval.
    running    A start record is stored, and a worker is making the attempt.
    retrying   The last attempt had no effect. The next one follows after a back-off.
    unknown    A write was sent, and nobody knows whether it took place.
    done       The call succeeded.
    skipped    The task goes on without running the call, or without learning its outcome.
    failed     The call had no effect, and is tried again only if a person asks.

A write in `unknown` is never treated as failed, because a model or a fallback would then repeat
it. It is resent if the tool is idempotent, or skipped if `on_unknown` is `continue`. Otherwise the
tool's `reconcile` is asked what happened, and as a last resort a person is.

Five fields of `Call` remember what earlier attempts mean for the current one:

    outcome_in_doubt   The write was resent or skipped while its outcome was unknown. If a resend
                       fails, the call returns to `unknown`: the first attempt may have worked.
    late_success       An earlier attempt reported success while a later one was running. The
                       call becomes `done` when the later attempt ends, however it ends.
    may_still_run      An attempt was never seen to stop, so its write may yet take place.
                       `reconcile` is then believed only if it says that the write happened.
    denial             A person said that the write did not happen. If `may_still_run` is set
                       too, `reconcile` is asked once more before the write is resent.
    manual_retries     How often a person has asked for a retry. Each time, the guard runs again
                       and the automatic retries start afresh.

This module changes no state. It returns events, and the call moves when they are folded:

    Who produces the event      For what                                 Where it is folded
    `drivers`, `calls.undo`     planning a call                          `fold.calls`
    this module                 starting, abandoning, reconciling        `fold.calls`
    the worker                  the model's reply, which plans calls     `fold.turns`
    the worker                  an attempt's outcome                     `fold.calls`
    `decide.recover`            a write whose worker was lost            `fold.calls`
    `judge`, `requests`         a person's decision, or an expiry        `fold.people`

`model.phases.CALL_TRANSITIONS` lists every move.
"""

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

# A write is sent within this time of its start record, or not at all. That puts a limit on how late
# the write can take place.
SEND_WINDOW: Millis = 3_000
GUARD_LIFETIME: Millis = 10_000  # How long a guard's permission is valid.
INITIAL_BACKOFF: Millis = 500
MAX_BACKOFF: Millis = 30_000  # Jitter is added on top of this.

# A rule has no tool, so it runs with these settings.
_RULE_SETTINGS = Tool("rule", level="read", retries=0)


class DecisionContext(Struct, frozen=True):
    """Holds everything that a decision may depend on."""

    flow: Flow
    task: TaskState
    now: Instant
    environment: Environment = NO_CODE


def tool_of(flow: Flow, call: Call) -> Tool:
    """Returns the tool whose settings, such as retries and timeout, apply to the call."""
    return _RULE_SETTINGS if call.role == "rule" else flow.tools[call.tool]


def is_write(flow: Flow, call: Call) -> bool:
    """Returns True if the call is a write or an undo. Guards and `reconcile` count as reads."""
    return call.role in ("tool", "undo") and flow.tools[call.tool].level != "read"


def drive(context: DecisionContext, call: Call) -> list[Command]:
    """Returns the commands that the call needs next, or an empty list if it is settled."""
    match call.phase:
        case "running":
            return [Invoke(f"{call.id} {call.attempt}", call)]
        case "unknown":
            return _settle_unknown(context, call)
        case "retrying" if _out_of_retries(context, call):
            return [ev.CallAbandoned(call.id, "tool_failed", call.error or "")]
        case "planned" if call.denial and (pending := _reconcile_after_denial(context, call)):
            return pending
        case "planned" | "retrying":
            if call.role == "tool" and (pending := _check_before_attempt(context, call)):
                return pending
            return _attempt(context, call)
    return []


def plan_or_drive(context: DecisionContext, plan: ev.CallPlanned) -> Call | list[Command]:
    """Returns the call if it is settled, and otherwise the commands that plan or advance it."""
    call = context.task.calls.get(plan.call)
    if call is None:
        return [plan]
    return drive(context, call) or call


def backoff(task: TaskState, name: str, failures: int) -> Millis:
    """Returns the delay before a retry. It doubles with each failure, up to `MAX_BACKOFF`.

    Up to a quarter is added as jitter. The jitter is a hash of the task and `name`, so that every
    worker computes the same delay.
    """
    if not failures:
        return 0
    delay: int = min(INITIAL_BACKOFF << min(failures - 1, 16), MAX_BACKOFF)
    return delay + int(digest(task.accepted.run_id, name, failures), 16) % (delay // 4)


def retries_end(flow: Flow, call: Call) -> Instant | None:
    """Returns when the tool's `deadline` ends retries, if it has one and an attempt has failed."""
    deadline = tool_of(flow, call).deadline
    return call.began_at + deadline if deadline and call.failures else None


def _check_before_attempt(context: DecisionContext, call: Call) -> list[Command]:
    """Returns what must happen before a tool call may start, or an empty list if nothing must.

    The checks also run before every retry, but not before a write of unknown outcome is resent.
    """
    tool = context.flow.tools[call.tool]
    if violation := privilege.violation(tool, context.task.accepted, call.arguments):
        return [ev.CallAbandoned(call.id, "forbidden", violation)]
    problem = tool.schema.problem(call.arguments)
    if problem := problem or privilege.unlisted_argument(tool, call.arguments):
        return [ev.CallAbandoned(call.id, "invalid_arguments", problem)]
    need = approvals.outstanding(context.flow, context.task, call)
    if pending := _resolve_arguments(context, call, for_approvers=bool(need or call.votes)):
        return pending
    if call.resolved and (violation := privilege.value_violation(tool, call.resolved)):
        return [ev.CallAbandoned(call.id, "forbidden", violation)]
    is_repeat = need and need.approval is approvals.FOR_A_REPEAT
    if is_repeat and (first := repeats.reusable_duplicate(context.task, call)):
        return [ev.CallReused(call.id, first.id)]
    # The guard runs before approvers are asked, so that nobody is asked about a call that it would
    # refuse. It runs again after they have approved.
    if tool.has_guard and (pending := _run_guard(context, call, "before" if need else "after")):
        return pending
    if context.task.accepted.dry_run and tool.level != "read":
        return [ev.CallSimulated(call.id, call.tool, call.effective, need is not None)]
    if need:
        return [requests.for_approval(context.flow, context.task, call, need, context.now)]
    return []


def _resolve_arguments(context: DecisionContext, call: Call, for_approvers: bool) -> list[Command]:
    """Applies the tool's defaults and validators, and records the arguments if they changed.

    `for_approvers` means that people are shown the arguments. The call then fails if the validators
    give different arguments each time that they run.
    """
    try:
        arguments = context.environment.resolve(context.flow.tools[call.tool], call)
    except ValueError as error:
        return [ev.CallAbandoned(call.id, "invalid_arguments", shorten(str(error), 500))]
    except Unrepeatable:
        reason = "its validators give other arguments each time, so they cannot be approved"
        return [ev.CallAbandoned(call.id, "forbidden", reason)] if for_approvers else []
    # Hashes are compared because 50.0 == 50 in Python, while the tool's server may tell them apart.
    is_same = arguments is call.effective or digest(arguments) == digest(call.effective)
    return [] if is_same else [ev.CallResolved(call.id, arguments)]


def _run_guard(context: DecisionContext, call: Call, stage: str) -> list[Command]:
    """Runs the tool's guard. Returns an empty list once the guard has allowed the call.

    `stage` says whether this is before or after the approval. It becomes part of the guard's id.
    """
    # Each run of the guard is a call of its own. Find the first run that has not expired, which may
    # be one that has yet to be planned.
    for run in count():
        plan = _companion(call, "guard", f"{stage}.{call.manual_retries}.{run}")
        if not _guard_has_expired(context, call, context.task.calls.get(plan.call)):
            break
    guard = plan_or_drive(context, plan)
    if not isinstance(guard, Call):
        return guard
    if guard.result is True:
        return []
    reason = guard.result if isinstance(guard.result, str) else guard.error
    return [ev.CallAbandoned(call.id, "guard", reason or "its guard does not allow it now")]


def _guard_has_expired(context: DecisionContext, call: Call, guard: Call | None) -> bool:
    """Returns True if the guard allowed the call, but too long ago or with other arguments.

    That happens when a quota or a back-off keeps the call waiting after its guard has run.
    """
    if guard is None or guard.result is not True:
        return False
    return context.now > guard.ended_at + GUARD_LIFETIME or guard.arguments != call.effective


def _attempt(context: DecisionContext, call: Call) -> list[Command]:
    """Returns the start record of the next attempt, or a wait if the back-off is not over."""
    if call.phase != "planned" and context.now < (due := _retry_at(context.task, call)):
        return [Wait(due, f"a retry of {call.tool} after: {call.error}")]
    if not is_write(context.flow, call):
        return [ev.CallStarted(call.id, call.tool, call.attempt + 1)]
    tool = context.flow.tools[call.tool]
    send_by = context.now + SEND_WINDOW
    started = ev.CallStarted(
        call.id,
        call.tool,
        call.attempt + 1,
        key=context.task.key(call),
        send_by=send_by,
        settles_at=send_by + max(tool.timeout, tool.settles_within or 0) + CLOCK_ERROR,
        process=context.environment.process(tool) if tool.has_reconcile else None,
    )
    return [started]


def _settle_unknown(context: DecisionContext, call: Call) -> list[Command]:
    """Returns the next commands for a write of unknown outcome."""
    assert call.started
    tool = context.flow.tools[call.tool]
    is_undo = call.role != "tool"
    may_send = is_undo or not context.task.stop  # A task that is stopping sends only undos.
    if tool.idempotent and may_send and not _out_of_retries(context, call):
        return _attempt(context, call)
    if not is_undo and tool.on_unknown == "continue":
        return [ev.CallAssumed(call.id)]
    if context.now < call.started.settles_at:
        return [Wait(call.started.settles_at, f"{call.tool} to settle after: {call.error}")]
    pending = _reconcile(context, call, str(call.attempt), believe_no=not call.may_still_run)
    return pending or [requests.for_unknown_outcome(context.flow, context.task, call)]


def _reconcile_after_denial(context: DecisionContext, call: Call) -> list[Command]:
    """Asks `reconcile` once more, after a person has said that the write did not happen.

    An attempt that was still running may have completed after the person checked.
    """
    if not call.may_still_run:
        return []
    return _reconcile(context, call, f"{call.attempt}.again", believe_no=False)


def _reconcile(
    context: DecisionContext, call: Call, suffix: str, *, believe_no: bool
) -> list[Command]:
    """Asks the tool's `reconcile` whether the write happened, and records the answer.

    Returns an empty list if the tool has no `reconcile`, if it fails, or if it says no and
    `believe_no` is false.
    """
    if call.role != "tool" or not context.flow.tools[call.tool].has_reconcile:
        return []
    answer = plan_or_drive(context, _companion(call, "reconcile", suffix))
    if not isinstance(answer, Call):
        return answer
    match answer.result:
        case {"happened": bool(happened)} if happened or believe_no:
            return [ev.CallReconciled(call.id, happened, answer.result.get("result"), answer.next)]
    return []


def _companion(call: Call, role: ev.Role, suffix: str) -> ev.CallPlanned:
    """Returns the plan for a companion of the call. Each distinct `suffix` runs it once more."""
    return ev.CallPlanned(f"{call.id}#{role}.{suffix}", call.tool, call.effective, role, call.id)


def _out_of_retries(context: DecisionContext, call: Call) -> bool:
    """Returns True if no retry is left, or the next one would miss the tool's `deadline`."""
    deadline = retries_end(context.flow, call)
    if deadline and max(context.now, _retry_at(context.task, call)) >= deadline:
        return True
    # A step's `retries` overrides the tool's, but not for the tool's companions.
    if call.role in ("tool", "rule"):
        step = context.flow.steps[context.task.visit.step]
        if step.retries is not None:
            return call.failures > step.retries
    return call.failures > tool_of(context.flow, call).retries


def _retry_at(task: TaskState, call: Call) -> Instant:
    """Returns when the next attempt is due: after the back-off, or later if the tool asked."""
    return call.ended_at + max(call.retry_after, backoff(task, call.id, call.failures))
