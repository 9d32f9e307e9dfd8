"""Drives a workflow: runs the current step, checks its result, and chooses the next step.

A tool step has one *member* for each tool that it calls in parallel. Other steps have one member.
An agent that runs by itself is a workflow of one step with no `to`.
"""

from collections.abc import Iterator
from typing import assert_never

from msgspec import Struct

from handrail.core import requests
from handrail.core.approvals import approval_steps
from handrail.core.approvals import policy as approvals
from handrail.core.calls import privilege, undo
from handrail.core.calls.machine import DecisionContext, plan_or_drive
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
    """Holds the state updates and the choice of next step from one member of a step.

    A member is one of a tool step's parallel calls, or the whole of any other step.
    """

    next: Next
    source: str  # Who produced the result, in the form of `StateValues.sources`.
    call: Call | None = None
    # The next step comes from `otherwise`, `if_empty` or `on_reject`, so it need not be in `to`.
    declared_route: bool = False


class StepFailure(Struct, frozen=True):
    """Says that a step, or one of its parallel calls, failed and that no fallback applies."""

    ending: ev.Ending
    call: Call | None = None


# How far a member of a step has got: the commands that it still needs, or how it ended.
Progress = list[Command] | StepResult | End | StepFailure


def decide(context: DecisionContext) -> list[Command]:
    """Returns the next commands for the task's current step."""
    name = context.task.visit.step
    step = context.flow.steps[name]
    if skip := context.task.skips.get(name):
        if reason := approval_steps.why_lapsed(context.flow, context.task, skip):
            return [ev.SkipLapsed(name, reason)]
        result = StepResult(skip.event.next, person(skip.event.by))
        return _finish_step(context, step, [result], skip.event.result)
    match step:
        case AgentStep():
            return _run_agent(context, step)
        case ToolStep():
            members = list(_run_tools(context, step))
        case RuleStep():
            members = [_run_rule(context, name)]
        case AskStep():
            members = [_run_question(context, step)]
        case SleepStep():
            until = context.task.visit.entered_at + step.duration
            if context.now < until:
                return [Wait(until, f"step {name}")]
            members = [StepResult(Next(), name)]
        case EndStep():
            members = [step.end]
        case _:
            assert_never(step)
    return _join(context, step, members)


def arguments(flow: Flow, task: TaskState, use: Use, changes: JsonObject) -> JsonObject:
    """Returns the arguments for a step's tool, taken from the state with `changes` applied.

    Pinned values take precedence over both.
    """
    data = task.values.data | changes
    trusted = privilege.pinned_values(flow.tools[use.tool], task.accepted)
    return {name: data[field] for name, field in use.args.items()} | trusted


def has_fallback(flow: Flow, task: TaskState, call: Call) -> bool:
    """Returns True if the current step has an `otherwise` that can take over if the call fails.

    No fallback can take over from a write that may already have happened.
    """
    uses = graph.uses(flow.steps[task.visit.step])
    return not call.outcome_in_doubt and any(
        use.tool == call.tool and use.otherwise for use in uses
    )


def answer_is_output(flow: Flow, task: TaskState) -> bool:
    """Returns True if the current agent's answer goes to the caller, with no step in between."""
    step = flow.steps[task.visit.step]
    following = flow.steps[step.to[0]] if step.to else None
    return not following or (isinstance(following, EndStep) and step.into in following.end.output)


def _run_agent(context: DecisionContext, step: AgentStep) -> list[Command]:
    """Returns the next commands for an agent step."""
    retries = step.agent.retries if step.retries is None else step.retries
    # Only a standalone agent may give a partial answer, because in a workflow the later steps would
    # act on it.
    may_wrap_up = step.agent.on_stop == "partial" and not step.to
    match progress := agent.decide(context, step.agent, retries, may_wrap_up):
        case agent.FinalAnswer(value, ev.Problem() as problem):
            return _end_task(context, ev.Ending("succeeded", value, error=problem), undoing=False)
        case agent.FinalAnswer(value):
            result = _result_from_value(step, value, f"agent:{step.agent.name}")
            return _finish_step(context, step, [result], value)
        case ev.Problem() if step.agent.on_stop == "handoff":
            return [requests.for_failure(context.task, progress.detail, None)]
        case ev.Problem():
            return _join(context, step, [_fall_back(step.otherwise, progress)])
    return progress


def _run_tools(context: DecisionContext, step: ToolStep) -> Iterator[Progress]:
    """Yields the progress of each tool in the step.

    Only reads can be declared as parallel. If a deploy has since made one of them a write, the
    tools run one at a time.
    """
    writes = any(context.flow.tools[use.tool].level != "read" for use in graph.uses(step))
    for number, use in enumerate(step.uses):
        yield (progress := _run_tool(context, step, use, f"/{number + 1}"))
        if writes and not isinstance(progress, StepResult):
            return


def _run_tool(context: DecisionContext, step: ToolStep, use: Use, suffix: str) -> Progress:
    """Returns the progress of one tool of the step, or of its fallback once the tool has failed."""
    flow, task = context.flow, context.task
    plan = ev.CallPlanned(task.visit.path + suffix, use.tool, arguments(flow, task, use, {}))
    call = plan_or_drive(context, plan)
    if not isinstance(call, Call):
        return call
    source = f"tool:{use.tool}"
    if call.next:
        return StepResult(call.next, source, call)
    needs_result = step.into or step.if_empty or len(step.to) > 1 or flow.tools[use.tool].steers
    if call.result_lost and needs_result:
        detail = f"{call.tool} was done, and step {task.visit.step} needs its result. {call.note}"
        return StepFailure(ev.Ending("failed", error=ev.Problem("result_lost", detail)), call)
    if call.phase == "skipped" or (call.phase == "done" and call.by and call.result is None):
        # There is no result at all. That differs from an empty result, so `if_empty` is not used.
        return StepResult(Next(step.to[0]), source, call)
    if call.phase == "done":
        result = _result_from_value(step, call.result, source, call)
        # A person who supplies a result cannot choose a step, so the first in `to` follows.
        if call.by and not result.next.step:
            return StepResult(Next(step.to[0], result.next.updates), source, call)
        return result
    problem = _call_problem(call)
    if call.cause == "rejected":
        approval = approvals.policy(flow, task, call)
        if approval and approval.on_reject:
            route = Next(approval.on_reject, why=call.error)
            return StepResult(route, source, call, declared_route=True)
        return StepFailure(ev.Ending("aborted", error=problem), call)
    if isinstance(use.otherwise, Use):
        return _run_tool(context, step, use.otherwise, f"{suffix}+")
    return _fall_back(use.otherwise, problem, call)


def _run_rule(context: DecisionContext, name: str) -> Progress:
    call = plan_or_drive(context, ev.CallPlanned(context.task.visit.path, name, role="rule"))
    if not isinstance(call, Call):
        return call
    if call.phase == "failed":
        return _fall_back(None, ev.Problem("rule_failed", f"{name}: {call.error}"), call)
    return StepResult(call.next or Next(), f"rule:{name}", call)


def _run_question(context: DecisionContext, step: AskStep) -> Progress:
    call = context.task.calls.get(context.task.visit.path)
    if call is None:
        return [ev.CallPlanned(context.task.visit.path, context.task.visit.step, role="question")]
    if call.phase == "failed":
        return _fall_back(step.otherwise, _call_problem(call), call)
    if call.by is None:
        question = fill(step.question, context.task)
        deadline = context.now + step.expires_in
        return [
            requests.for_answer(context.task, call, question, deadline, step.answerers, step.into)
        ]
    return _result_from_value(step, call.result, person(call.by), call)


def _result_from_value(
    step: Step, value: Json, source: str, call: Call | None = None
) -> StepResult:
    """Returns the step's result for a plain value, applying `if_empty` and `into`."""
    if step.if_empty and value in (None, "", [], {}):
        route = Next(step.if_empty, why="empty result")
        return StepResult(route, source, call, declared_route=True)
    return StepResult(Next(updates={step.into: value} if step.into else {}), source, call)


def _call_problem(call: Call) -> ev.Problem:
    return ev.Problem(call.cause or "tool_failed", f"{call.tool}: {call.error}")


def _fall_back(
    fallback: Next | End | None, problem: ev.Problem, call: Call | None = None
) -> Progress:
    """Returns where `otherwise` leads after a problem, or a failure if there is no `otherwise`."""
    if isinstance(fallback, Next):
        route = Next(fallback.step, fallback.updates, fallback.why or problem.detail)
        return StepResult(route, "fallback", call, declared_route=True)
    return fallback or StepFailure(ev.Ending("failed", error=problem), call)


def _join(context: DecisionContext, step: Step, members: list[Progress]) -> list[Command]:
    """Returns the members' commands or, once every member has ended, the step's own ending."""
    if commands := [command for m in members if isinstance(m, list) for command in m]:
        return commands
    for member in members:
        if isinstance(member, StepFailure):
            return [undo.fail(context, member.ending, member.call)]
        if isinstance(member, End):
            output = {field: context.task.values.data[field] for field in member.output} or None
            return _end_task(context, ev.Ending("succeeded", output, member.outcome), member.undo)
    results = [member for member in members if isinstance(member, StepResult)]
    return _finish_step(context, step, results, None)


def _finish_step(
    context: DecisionContext, step: Step, results: list[StepResult], output: Json
) -> list[Command]:
    """Checks and merges the members' results, and returns the event that moves the task on."""
    if not step.to:  # This is a standalone agent, so its answer is the task's output.
        return _end_task(context, ev.Ending("succeeded", output), undoing=False)
    name = context.task.visit.step
    updates: JsonObject = {}
    sources: dict[str, str] = {}
    for result in results:
        if problem := _result_problem(context, step, result, updates, alone=len(results) == 1):
            error = ev.Problem("bad_answer", f"step {name}: {problem}")
            return [undo.fail(context, ev.Ending("failed", error=error), result.call)]
        updates |= result.next.updates
        sources |= dict.fromkeys(result.next.updates, result.source)
    to = results[0].next.step or step.to[0]
    limit = context.flow.steps[to].max_visits
    if limit and context.task.visits_to.get(to, 0) + (to == name) >= limit:
        error = ev.Problem("visit_limit", f"step {to} has had its {limit} visits")
        return [undo.fail(context, ev.Ending("failed", error=error), results[0].call)]
    why = "; ".join(result.next.why for result in results if result.next.why)
    return [ev.StepFinished(name, to, updates, sources, why or None)]


def _result_problem(
    context: DecisionContext,
    step: Step,
    result: StepResult,
    earlier_updates: JsonObject,
    alone: bool,
) -> str | None:
    """Returns why a member's result is invalid, or None.

    `earlier_updates` holds the state updates of the members before it.
    """
    answer = result.next
    if answer.step and not alone and answer.step != step.to[0]:
        return f"{result.source} runs in parallel, so it cannot choose the next step"
    if answer.step is None and len(step.to) > 1:
        return f"{result.source} must choose one of {', '.join(step.to)}"
    if answer.step and not result.declared_route and answer.step not in step.to:
        return f"{result.source} chose {answer.step!r}, which is not one of {', '.join(step.to)}"
    if twice := sorted(earlier_updates.keys() & answer.updates.keys()):
        return f"two parallel tools set {', '.join(twice)}"
    if answer.updates and (problem := context.flow.state_schema.problem(answer.updates)):
        return f"{result.source} set invalid state: {problem}"
    return None


def _end_task(context: DecisionContext, ending: ev.Ending, undoing: bool) -> list[Command]:
    """Returns the event that finishes the task, or that begins to stop it if it must undo first."""
    stop = ev.Stopping(ending, undoing)
    return [stop if undoing else undo.finish(context.flow, context.task, stop)]
