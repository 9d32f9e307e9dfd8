"""The agent loop: ask the model, run what it calls, and go on until it answers."""

from msgspec import Struct
from msgspec.structs import replace

from handrail.core import events as ev
from handrail.core.call import Moment, backoff, drive, is_write
from handrail.core.commands import AskModel, Command, Wait
from handrail.core.flow import Agent, Flow
from handrail.core.state import TaskState, Turn
from handrail.core.values import Json, JsonObject, parse, shorten

PARALLEL_READS = 4


class Answer(Struct, frozen=True):
    value: Json


def decide(at: Moment, agent: Agent, retries: int) -> list[Command] | Answer | ev.Problem:
    task = at.task
    if task.turns:
        last = task.turns[-1]
        if commands := _run_calls(at, last):
            return commands
        if not last.calls and not last.problem:
            return Answer(parse(last.text) if agent.output else last.text)
    if len(task.turns) - task.turns_forgiven >= agent.max_steps:
        return ev.Problem("step_limit", f"{agent.name} had no answer after {agent.max_steps} steps")
    if failures := task.model_failures:
        failure = failures[-1]
        if not failure.retryable or len(failures) > retries:
            return ev.Problem("model_failed", f"model {agent.model}: {failure.error}")
        due = failure.at + max(failure.retry_after, backoff(task, failure.turn, len(failures)))
        if at.now < due:
            return [Wait(due, f"a retry of model {agent.model} after: {failure.error}")]
    return [AskModel(f"{task.next_turn} {len(failures)}", agent)]


def vet(flow: Flow, task: TaskState, agent: Agent, reply: ev.ModelReplied) -> ev.ModelReplied:
    """Hold a reply to what the agent may do, before it enters the journal."""
    if reply.problem:
        return replace(reply, calls=())
    if reply.calls:
        return replace(reply, calls=tuple(_vet_call(flow, task, agent, c) for c in reply.calls))
    if problem := _answer_fault(agent, reply.text):
        return replace(reply, problem=problem)
    return reply


def pinned(flow: Flow, agent: Agent, tool: str) -> list[str]:
    """The arguments of a tool that come from the state, and that the model never sees."""
    if not agent.pin or tool not in agent.tools:
        return []
    return [name for name in flow.tools[tool].parameters.get("properties", {}) if name in agent.pin]


def visible_parameters(flow: Flow, agent: Agent, tool: str) -> JsonObject:
    schema = flow.tools[tool].parameters
    if not (hidden := pinned(flow, agent, tool)):
        return schema
    return schema | {
        "properties": {k: v for k, v in schema["properties"].items() if k not in hidden},
        "required": [name for name in schema.get("required", ()) if name not in hidden],
    }


def _run_calls(at: Moment, turn: Turn) -> list[Command]:
    """Neighbouring reads run together; a write runs alone, in its place."""
    commands: list[Command] = []
    waiting = [call for name in turn.calls if not (call := at.task.calls[name]).settled]
    for call in waiting[:PARALLEL_READS]:
        if is_write(at.flow, call):
            return commands or drive(at, call)
        commands += drive(at, call)
    return commands


def _vet_call(flow: Flow, task: TaskState, agent: Agent, call: ev.ModelCall) -> ev.ModelCall:
    if call.tool not in agent.tools:
        known = ", ".join(agent.tools) or "none"
        problem = f"there is no tool {shorten(call.tool, 80)!r}; the tools are: {known}"
        return replace(call, problem=problem)
    trusted = {name: task.values.data[name] for name in pinned(flow, agent, call.tool)}
    return replace(call, arguments=call.arguments | trusted) if trusted else call


def _answer_fault(agent: Agent, text: str) -> str | None:
    if not text:
        return "it was empty"
    if agent.output is None:
        return None
    try:
        return agent.output_schema.fault(parse(text))
    except ValueError as error:
        return f"it must be JSON ({error})"
