"""What a model is told of its task so far, before any protocol gives that a shape."""

from collections.abc import Sequence

from msgspec import Struct

from handrail.core.agent import pinned
from handrail.core.flow import Agent, Example, Flow
from handrail.core.state import Call, TaskState
from handrail.core.templates import fill
from handrail.core.values import JsonObject, as_text

_ADVICE = {
    "invalid_arguments": "It was not run. Correct the call and try again.",
    "tool_failed": "Calling it again the same way will not help.",
    "guard": "It was not run, and must not be forced.",
    "rejected": "It was not run. Do not ask for it again.",
}


class Outcome(Struct, frozen=True):
    tool: str
    arguments: JsonObject
    result: str


class Round(Struct, frozen=True):
    """One reply of the model, and what came of it."""

    text: str
    outcomes: Sequence[Outcome] = ()
    complaint: str | None = None


class Transcript(Struct, frozen=True):
    request: str
    rounds: Sequence[Round]


def of_task(flow: Flow, task: TaskState, agent: Agent) -> Transcript:
    request = fill(agent.input, task)
    for fact in task.accepted.context:
        request += f"\n\nContext from {fact.source}: {as_text(fact.data)}"
    rounds = [
        Round(
            turn.text,
            [_outcome(flow, agent, task.calls[call_id]) for call_id in turn.calls],
            turn.problem and f"Your reply could not be used: {turn.problem}. Reply again.",
        )
        for turn in task.turns
    ]
    return Transcript(request, rounds)


def of_example(example: Example) -> Transcript:
    rounds = [Round("", [Outcome(c.tool, c.arguments, as_text(c.result))]) for c in example.calls]
    return Transcript(as_text(example.input), rounds)


def _outcome(flow: Flow, agent: Agent, call: Call) -> Outcome:
    hidden = pinned(flow, agent, call.tool)
    arguments = {name: value for name, value in call.arguments.items() if name not in hidden}
    lines = [_result(call), call.note]
    if call.edit and call.edit.params:
        lines.append(
            f"A person ({call.edit.by}) changed this call's arguments to "
            f"{as_text(call.edit.params)}. Their version stands; do not go back to yours."
        )
    return Outcome(call.tool, arguments, "\n".join(filter(None, lines)))


def _result(call: Call) -> str | None:
    if call.phase == "failed":
        return f"Error: {call.error}\n{_ADVICE[call.cause or 'tool_failed']}"
    result = call.next.updates if call.next else call.result
    if result not in (None, ""):
        return as_text(result)
    if call.phase == "skipped":
        return None
    return "Done." if call.wrote else "Nothing was found."
