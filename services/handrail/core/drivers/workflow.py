"""Runs the present step of a flow, and routes its answer."""

from collections.abc import Iterator

from msgspec import Struct

from handrail.core import requests
from handrail.core.approvals import approval_steps
from handrail.core.approvals import policy as approvals
from handrail.core.calls import privilege, undo
from handrail.core.calls.machine import DecisionContext, obtain
from handrail.core.drivers import agent
from handrail.core.drivers.interpolation import fill
from handrail.core.model import events as ev
from handrail.core.model import graph
from handrail.core.model.commands import Command, Wait
from handrail.core.model.flow import (
    AgentStep,
    AskStep,
    End,
    EndStep,
    Flow,
    Next,
    RuleStep,
    SleepStep,
    Step,
    ToolStep,
    Use,
)
from handrail.core.model.state import Call, TaskState, person
from handrail.util.json import Json, JsonObject


class StepResult(Struct, frozen=True):
    """A step's answer, or one member's share of it."""

    next: Next
    source: str
    call: Call | None = None
    chosen: bool = False  # Its step comes from the flow's own definition, so needs no edge in `to`.


class StepFailure(Struct, frozen=True):
    ending: ev.Ending
    call: Call | None = None


Progress = list[Command] | StepResult | End | StepFailure


def decide(at: DecisionContext) -> list[Command]:
    name = at.task.visit.step
    step = at.flow.steps[name]
    if skip := at.task.skips.get(name):
        if why := approval_steps.why_lapsed(at.flow, at.task, skip):
            return [ev.SkipLapsed(name, why)]
        return _leave(
            at, step, [StepResult(skip.event.next, person(skip.event.by))], skip.event.result
        )
    match step:
        case AgentStep():
            return _agent(at, step)
        case ToolStep():
            members = list(_uses(at, step))
        case RuleStep():
            members = [_rule(at, name)]
        case AskStep():
            members = [_ask(at, step)]
        case SleepStep():
            until = at.task.visit.entered_at + step.duration
            members = [
                [Wait(until, f"step {name}")] if at.now < until else StepResult(Next(), name)
            ]
        case EndStep():
            members = [step.end]
    return _join(at, step, members)


def arguments(flow: Flow, task: TaskState, use: Use, changes: JsonObject) -> JsonObject:
    data = task.values.data | changes
    trusted = privilege.trusted(flow.tools[use.tool], task.accepted)
    return {name: data[field] for name, field in use.args.items()} | trusted


def has_fallback(flow: Flow, task: TaskState, call: Call) -> bool:
    uses = graph.uses(flow.steps[task.visit.step])
    return not call.outcome_in_doubt and any(
        use.tool == call.tool and use.otherwise for use in uses
    )


def answer_is_output(flow: Flow, task: TaskState) -> bool:
    """Say whether the present agent's answer goes to the caller, with no step to withhold it."""
    step = flow.steps[task.visit.step]
    following = flow.steps[step.to[0]] if step.to else None
    return not following or (isinstance(following, EndStep) and step.into in following.end.output)


def _agent(at: DecisionContext, step: AgentStep) -> list[Command]:
    retries = step.agent.retries if step.retries is None else step.retries
    # A workflow acts on an answer, so it takes no partial one.
    may_wrap_up = step.agent.on_stop == "partial" and not step.to
    match progress := agent.decide(at, step.agent, retries, may_wrap_up):
        case agent.FinalAnswer(value, ev.Problem() as why):
            return _end(at, ev.Ending("succeeded", value, error=why), undoing=False)
        case agent.FinalAnswer(value):
            return _leave(at, step, [_plain(step, value, f"agent:{step.agent.name}")], value)
        case ev.Problem() if step.agent.on_stop == "handoff":
            return [requests.for_failure(at.task, progress.detail, None)]
        case ev.Problem():
            return _join(at, step, [_fall_back(step.otherwise, progress)])
    return progress


def _uses(at: DecisionContext, step: ToolStep) -> Iterator[Progress]:
    """Reads run together. If a deploy has made any of them a write, all run one at a time."""
    writes = any(at.flow.tools[use.tool].level != "read" for use in graph.uses(step))
    for number, use in enumerate(step.uses):
        yield (progress := _use(at, step, use, f"/{number + 1}"))
        if writes and not isinstance(progress, StepResult):
            return


def _use(at: DecisionContext, step: ToolStep, use: Use, place: str) -> Progress:
    plan = ev.CallPlanned(
        at.task.visit.path + place, use.tool, arguments(at.flow, at.task, use, {})
    )
    call = obtain(at, plan)
    if not isinstance(call, Call):
        return call
    source = f"tool:{use.tool}"
    if call.next:
        return StepResult(call.next, source, call)
    needs_result = step.into or step.if_empty or len(step.to) > 1 or at.flow.tools[use.tool].steers
    if call.result_lost and needs_result:
        why = f"{call.tool} was done, and step {at.task.visit.step} needs its result. {call.note}"
        return StepFailure(ev.Ending("failed", error=ev.Problem("result_lost", why)), call)
    if call.phase == "skipped" or (call.phase == "done" and call.by and call.result is None):
        # It gave no answer, which is not an empty one.
        return StepResult(Next(step.to[0]), source, call)
    if call.phase == "done":
        reply = _plain(step, call.result, source, call)
        if call.by and not reply.next.step:  # A person's word names no next step.
            return StepResult(Next(step.to[0], reply.next.updates), source, call)
        return reply
    problem = _problem(call)
    if call.cause == "rejected":
        approval = approvals.policy(at.flow, at.task, call)
        if approval and approval.on_reject:
            return StepResult(Next(approval.on_reject, why=call.error), source, call, chosen=True)
        return StepFailure(ev.Ending("aborted", error=problem), call)
    if isinstance(use.otherwise, Use):
        return _use(at, step, use.otherwise, f"{place}+")
    return _fall_back(use.otherwise, problem, call)


def _rule(at: DecisionContext, name: str) -> Progress:
    call = obtain(at, ev.CallPlanned(at.task.visit.path, name, role="rule"))
    if not isinstance(call, Call):
        return call
    if call.phase == "failed":
        return _fall_back(None, ev.Problem("rule_failed", f"{name}: {call.error}"), call)
    return StepResult(call.next or Next(), f"rule:{name}", call)


def _ask(at: DecisionContext, step: AskStep) -> Progress:
    call = at.task.calls.get(at.task.visit.path)
    if call is None:
        return [ev.CallPlanned(at.task.visit.path, at.task.visit.step, role="question")]
    if call.phase == "failed":
        return _fall_back(step.otherwise, _problem(call), call)
    if call.by is None:
        question = fill(step.question, at.task)
        deadline = at.now + step.expires_in
        return [requests.for_answer(at.task, call, question, deadline, step.answerers, step.into)]
    return _plain(step, call.result, person(call.by), call)


def _plain(step: Step, value: Json, source: str, call: Call | None = None) -> StepResult:
    if step.if_empty and value in (None, "", [], {}):
        return StepResult(Next(step.if_empty, why="empty result"), source, call, chosen=True)
    return StepResult(Next(updates={step.into: value} if step.into else {}), source, call)


def _problem(call: Call) -> ev.Problem:
    return ev.Problem(call.cause or "tool_failed", f"{call.tool}: {call.error}")


def _fall_back(fallback: Next | End | None, why: ev.Problem, call: Call | None = None) -> Progress:
    if isinstance(fallback, Next):
        answer = Next(fallback.step, fallback.updates, fallback.why or why.detail)
        return StepResult(answer, "fallback", call, chosen=True)
    return fallback or StepFailure(ev.Ending("failed", error=why), call)


def _join(at: DecisionContext, step: Step, members: list[Progress]) -> list[Command]:
    if commands := [command for m in members if isinstance(m, list) for command in m]:
        return commands
    for member in members:
        if isinstance(member, StepFailure):
            return [undo.fail(at, member.ending, member.call)]
        if isinstance(member, End):
            output = {field: at.task.values.data[field] for field in member.output} or None
            return _end(at, ev.Ending("succeeded", output, member.outcome), member.undo)
    return _leave(at, step, [member for member in members if isinstance(member, StepResult)], None)


def _leave(
    at: DecisionContext, step: Step, replies: list[StepResult], output: Json
) -> list[Command]:
    if not step.to:  # A free agent: its answer is the task's.
        return _end(at, ev.Ending("succeeded", output), undoing=False)
    name = at.task.visit.step
    updates: JsonObject = {}
    sources: dict[str, str] = {}
    for reply in replies:
        if fault := _fault(at, step, reply, updates, alone=len(replies) == 1):
            error = ev.Problem("bad_answer", f"step {name}: {fault}")
            return [undo.fail(at, ev.Ending("failed", error=error), reply.call)]
        updates |= reply.next.updates
        sources |= dict.fromkeys(reply.next.updates, reply.source)
    to = replies[0].next.step or step.to[0]
    limit = at.flow.steps[to].max_visits
    if limit and at.task.visits_to.get(to, 0) + (to == name) >= limit:
        error = ev.Problem("visit_limit", f"step {to} has had its {limit} visits")
        return [undo.fail(at, ev.Ending("failed", error=error), replies[0].call)]
    why = "; ".join(reply.next.why for reply in replies if reply.next.why)
    return [ev.StepFinished(name, to, updates, sources, why or None)]


def _fault(
    at: DecisionContext, step: Step, reply: StepResult, taken: JsonObject, alone: bool
) -> str | None:
    answer = reply.next
    if answer.step and not alone and answer.step != step.to[0]:
        return f"{reply.source} runs in parallel, so it cannot choose the next step"
    if answer.step is None and len(step.to) > 1:
        return f"{reply.source} must choose one of {', '.join(step.to)}"
    if answer.step and not reply.chosen and answer.step not in step.to:
        return f"{reply.source} chose {answer.step!r}, which is not one of {', '.join(step.to)}"
    if twice := sorted(taken.keys() & answer.updates.keys()):
        return f"two parallel tools set {', '.join(twice)}"
    if answer.updates and (fault := at.flow.state_schema.fault(answer.updates)):
        return f"{reply.source} set invalid state: {fault}"
    return None


def _end(at: DecisionContext, ending: ev.Ending, undoing: bool) -> list[Command]:
    stop = ev.Stopping(ending, undoing)
    return [stop if undoing else undo.finish(at.flow, at.task, stop)]
