"""Drives an agent: asks the model, runs the calls that it wants, and repeats until it answers."""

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
    """Holds the answer with which an agent ends."""

    value: Json
    partial: ev.Problem | None = None  # The limit that cut the agent short, if one did.


def decide(
    context: DecisionContext, agent: Agent, retries: int, may_wrap_up: bool
) -> list[Command] | FinalAnswer | ev.Problem:
    """Returns the agent's next commands, its final answer, or the problem that ends it.

    `retries` is how often a failed model request is retried. With `may_wrap_up`, an agent that
    reaches a limit gets one more turn in which to give a partial answer.
    """
    task, loop = context.task, context.task.loop
    if loop.turns:
        last = loop.turns[-1]
        if commands := _run_calls(context, agent, last):
            return commands
        if not last.calls and not last.problem:
            return FinalAnswer(parse(last.text) if agent.output else last.text, loop.stopped)
        if loop.stopped and len(loop.turns) > loop.stopped_at:
            return loop.stopped  # The agent has had its extra turn, and gave no answer.
        if not last.repeat and limits.is_repeat(task):
            return [ev.RepeatNoticed()]
        if not loop.stopped and (limit := limits.reached(context.flow, task, agent, may_wrap_up)):
            has_a_turn_left = len(loop.turns) - loop.limits_reset_at < agent.limits.steps
            return [ev.AgentStopped(limit)] if may_wrap_up and has_a_turn_left else limit
    if task.accepted.conversation and task.history is None:
        return [Recall("recall", agent.conversation.keep)]
    return _ask_model(context, agent, retries)


def check_model_call(
    flow: Flow, task: TaskState, agent: Agent, reply: ev.ModelReplied
) -> ev.ModelReplied:
    """Returns the reply as it is to be recorded, with pinned arguments filled in.

    Whatever the agent may not do is marked with a `problem`, on the reply or on a single call.
    """
    if len(reply.calls) > limits.MAX_CALLS_PER_REPLY:
        reply = replace(reply, problem=f"make at most {limits.CALLS_PER_TURN} calls at a time")
    if reply.calls and task.loop.stopped:
        reply = replace(reply, problem="no more tools may be called")
    if reply.problem:
        return replace(reply, calls=())
    if not reply.calls:
        return replace(reply, problem=_answer_problem(agent, reply.text))
    calls = [_validate_call(flow, task, agent, call) for call in reply.calls]
    allowed = limits.calls_left(task, agent)
    calls[allowed:] = (replace(call, problem="that is too many calls") for call in calls[allowed:])
    return replace(reply, calls=tuple(calls))


def pinned(flow: Flow, agent: Agent, tool: str) -> list[str]:
    """Returns the names of a tool's pinned arguments, whether the agent or the tool pins them."""
    if tool not in agent.tools or not (names := (*agent.pin, *flow.tools[tool].pin)):
        return []
    return [name for name in flow.tools[tool].parameters.get("properties", {}) if name in names]


def visible_parameters(flow: Flow, agent: Agent, tool: str) -> JsonObject:
    """Returns the tool's schema as the model sees it, without the pinned arguments."""
    schema = flow.tools[tool].parameters
    if not (hidden := pinned(flow, agent, tool)):
        return schema
    return schema | {
        "properties": {k: v for k, v in schema["properties"].items() if k not in hidden},
        "required": [name for name in schema.get("required", ()) if name not in hidden],
    }


def _ask_model(context: DecisionContext, agent: Agent, retries: int) -> list[Command] | ev.Problem:
    """Returns the next model request, a wait before its retry, or the error that ends retries."""
    task, loop = context.task, context.task.loop
    if loop.failures:
        failure = loop.failures[-1]
        if not failure.retryable or sum(f.charged for f in loop.failures) > retries:
            return ev.Problem(failure.reason, failure.error)
        due = failure.at + max(failure.retry_after, backoff(task, failure.turn, len(loop.failures)))
        if context.now < due:
            return [Wait(due, f"a retry after: {failure.error}")]
    for_intent = agent.intent is not None and loop.intent is None
    condensed = loop.condensed
    # The id must differ for each model request of a turn, or the worker would not start the next.
    attempt = (
        len(loop.failures),
        for_intent,
        condensed.briefed,
        condensed.dropped,
        condensed.forgotten,
    )
    return [AskModel(f"{task.next_turn} {attempt}", agent, for_intent)]


def _run_calls(context: DecisionContext, agent: Agent, turn: Turn) -> list[Command]:
    """Returns the commands for a turn's unsettled calls, in the order that the model gave.

    Consecutive reads run in parallel. A write or a built-in tool runs alone.
    """
    commands: list[Command] = []
    unsettled = [call for name in turn.calls if not (call := context.task.calls[name]).settled]
    for call in unsettled[: agent.parallel_reads]:
        if context.flow.tools[call.tool].builtin:
            return commands or [builtins.perform(context, agent, call)]
        if is_write(context.flow, call):
            return commands or drive(context, call)
        commands += drive(context, call)
    return commands


def _validate_call(flow: Flow, task: TaskState, agent: Agent, call: ev.ModelCall) -> ev.ModelCall:
    """Returns the call with its pinned arguments set, or with a `problem` for an unknown tool."""
    if call.tool not in agent.tools and not builtins.is_read_result(flow, call.tool):
        known = ", ".join(builtins.offered(flow, task, agent)) or "none"
        problem = f"there is no tool {shorten(call.tool, 80)!r}; the tools are: {known}"
        return replace(call, problem=problem)
    if not (hidden := pinned(flow, agent, call.tool)):
        return call
    trusted = {name: task.values.data[name] for name in hidden if name in agent.pin}
    trusted |= privilege.pinned_values(flow.tools[call.tool], task.accepted)
    from_model = {name: value for name, value in call.arguments.items() if name not in hidden}
    return replace(call, arguments=from_model | trusted)


def _answer_problem(agent: Agent, text: str) -> str | None:
    """Returns why the text is not a valid final answer, or None if it is valid."""
    if not text:
        return "it was empty"
    if agent.output is None:
        return None
    try:
        return agent.output_schema.problem(parse(text))
    except ValueError as error:
        return f"it must be JSON ({error})"
