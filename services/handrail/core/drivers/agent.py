"""The agent loop: ask the model, run what it calls, and go on until it answers."""

from msgspec import Struct
from msgspec.structs import replace

from handrail.core.calls import privilege
from handrail.core.calls.machine import DecisionContext, backoff, drive, is_write
from handrail.core.drivers import builtins, limits
from handrail.core.model import events as ev
from handrail.core.model.commands import AskModel, Command, Recall, Wait
from handrail.core.model.flow import Agent, Flow
from handrail.core.model.state import TaskState, Turn
from handrail.util.json import Json, JsonObject, parse
from handrail.util.text import shorten


class FinalAnswer(Struct, frozen=True):
    value: Json
    partial: ev.Problem | None = None


def decide(
    at: DecisionContext, agent: Agent, retries: int, may_wrap_up: bool
) -> list[Command] | FinalAnswer | ev.Problem:
    task, loop = at.task, at.task.loop
    if loop.turns:
        last = loop.turns[-1]
        if commands := _run_calls(at, agent, last):
            return commands
        if not last.calls and not last.problem:
            return FinalAnswer(parse(last.text) if agent.output else last.text, loop.stopped)
        if loop.stopped and len(loop.turns) > loop.stopped_at:
            return loop.stopped
        if not last.repeat and limits.is_repeat(task):
            return [ev.RepeatNoticed()]
        if not loop.stopped and (why := limits.reached(at.flow, task, agent, may_wrap_up)):
            has_a_turn_left = len(loop.turns) - loop.limits_reset_at < agent.limits.steps
            return [ev.AgentStopped(why)] if may_wrap_up and has_a_turn_left else why
    if task.accepted.conversation and task.history is None:
        return [Recall("recall", agent.conversation.keep)]
    return _ask(at, agent, retries)


def vet(flow: Flow, task: TaskState, agent: Agent, reply: ev.ModelReplied) -> ev.ModelReplied:
    """Hold a reply to what the agent may do, before it enters the journal."""
    if len(reply.calls) > limits.CALLS_PER_REPLY:
        reply = replace(reply, problem=f"make at most {limits.CALLS_PER_TURN} calls at a time")
    if reply.calls and task.loop.stopped:
        reply = replace(reply, problem="no more tools may be called")
    if reply.problem:
        return replace(reply, calls=())
    if not reply.calls:
        return replace(reply, problem=_answer_fault(agent, reply.text))
    calls = [_vet_call(flow, task, agent, call) for call in reply.calls]
    allowed = limits.calls_left(task, agent)
    calls[allowed:] = (replace(call, problem="that is too many calls") for call in calls[allowed:])
    return replace(reply, calls=tuple(calls))


def pinned(flow: Flow, agent: Agent, tool: str) -> list[str]:
    """The arguments of a tool that come from the task or its state, and the model never sees."""
    if tool not in agent.tools or not (names := (*agent.pin, *flow.tools[tool].pin)):
        return []
    return [name for name in flow.tools[tool].parameters.get("properties", {}) if name in names]


def visible_parameters(flow: Flow, agent: Agent, tool: str) -> JsonObject:
    schema = flow.tools[tool].parameters
    if not (hidden := pinned(flow, agent, tool)):
        return schema
    return schema | {
        "properties": {k: v for k, v in schema["properties"].items() if k not in hidden},
        "required": [name for name in schema.get("required", ()) if name not in hidden],
    }


def _ask(at: DecisionContext, agent: Agent, retries: int) -> list[Command] | ev.Problem:
    task, loop = at.task, at.task.loop
    if loop.failures:
        failure = loop.failures[-1]
        if not failure.retryable or sum(f.charged for f in loop.failures) > retries:
            return ev.Problem(failure.reason, failure.error)
        due = failure.at + max(failure.retry_after, backoff(task, failure.turn, len(loop.failures)))
        if at.now < due:
            return [Wait(due, f"a retry after: {failure.error}")]
    for_intent, layout = agent.intent is not None and loop.intent is None, loop.layout
    attempt = (len(loop.failures), for_intent, layout.briefed, layout.dropped, layout.forgotten)
    return [AskModel(f"{task.next_turn} {attempt}", agent, for_intent)]


def _run_calls(at: DecisionContext, agent: Agent, turn: Turn) -> list[Command]:
    """Neighbouring reads run together. Anything else runs alone, in its place."""
    commands: list[Command] = []
    waiting = [call for name in turn.calls if not (call := at.task.calls[name]).settled]
    for call in waiting[: agent.parallel_reads]:
        if at.flow.tools[call.tool].builtin:
            return commands or [builtins.perform(at, agent, call)]
        if is_write(at.flow, call):
            return commands or drive(at, call)
        commands += drive(at, call)
    return commands


def _vet_call(flow: Flow, task: TaskState, agent: Agent, call: ev.ModelCall) -> ev.ModelCall:
    if call.tool not in agent.tools and not builtins.is_pager(flow, call.tool):
        known = ", ".join(builtins.offered(flow, task, agent)) or "none"
        problem = f"there is no tool {shorten(call.tool, 80)!r}; the tools are: {known}"
        return replace(call, problem=problem)
    if not (hidden := pinned(flow, agent, call.tool)):
        return call
    trusted = {name: task.values.data[name] for name in hidden if name in agent.pin}
    trusted |= privilege.trusted(flow.tools[call.tool], task.accepted)
    own = {name: value for name, value in call.arguments.items() if name not in hidden}
    return replace(call, arguments=own | trusted)


def _answer_fault(agent: Agent, text: str) -> str | None:
    if not text:
        return "it was empty"
    if agent.output is None:
        return None
    try:
        return agent.output_schema.fault(parse(text))
    except ValueError as error:
        return f"it must be JSON ({error})"
