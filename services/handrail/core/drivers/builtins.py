"""Defines the built-in tools, which need only the task's state and so run inside the core."""

from collections.abc import Iterator, Mapping

from handrail.core import requests
from handrail.core.calls.machine import DecisionContext
from handrail.core.model import events as ev
from handrail.core.model.flow import Agent, Flow, Tool
from handrail.core.model.state import Call, TaskState
from handrail.util.json import JsonObject, as_text

ASK_USER, TAKE_NOTE, READ_RESULT, OPEN_TOOLS = "ask_user", "take_note", "read_result", "open_tools"

MAX_UNGROUPED_TOOLS = 15  # With more tools than this on offer, models begin to confuse them.
PAGE_CHARS = 2000  # How much of a result one call of `read_result` returns.


def _builtin(name: str, description: str, **properties: JsonObject) -> Tool:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return Tool(name, description, parameters, "read", builtin=True)


TOOLS = {
    tool.name: tool
    for tool in (
        _builtin(
            ASK_USER,
            "Ask the user for something that you need and cannot find out.",
            question={"type": "string", "minLength": 1},
        ),
        _builtin(
            TAKE_NOTE,
            "Write down a fact or conclusion. You will still see it when older steps are gone.",
            note={"type": "string", "maxLength": 500},
        ),
        _builtin(
            READ_RESULT,
            "Read more of a result that was cut.",
            result={"type": "string", "pattern": r"^[0-9]{1,6}\.[0-9]{1,2}$"},
            offset={"type": "integer", "minimum": 0},
        ),
    )
}


def router(tools: Mapping[str, Tool]) -> Tool | None:
    """Returns the `open_tools` tool, with which the model opens one group of tools at a time.

    Returns None if the agent has few enough tools to be offered them all, or has no groups.
    """
    groups: dict[str, list[str]] = {}
    for tool in tools.values():
        if tool.group:
            groups.setdefault(tool.group, []).append(tool.name)
    if len(tools) <= MAX_UNGROUPED_TOOLS or not groups:
        return None
    listing = "; ".join(f"{group}: {', '.join(names)}" for group, names in groups.items())
    description = (
        f"Get the tools of one group, in place of the last group's. The groups are: {listing}."
    )
    return _builtin(OPEN_TOOLS, description, group={"type": "string", "enum": list(groups)})


def offered(flow: Flow, task: TaskState, agent: Agent) -> tuple[str, ...]:
    """Returns the tools to offer the model now, leaving out the groups that are not open."""
    if OPEN_TOOLS not in agent.tools or not flow.tools[OPEN_TOOLS].builtin:
        return agent.tools
    opened = next((call.arguments["group"] for call in latest(task, OPEN_TOOLS)), None)
    return tuple(name for name in agent.tools if flow.tools[name].group in (None, opened))


def is_read_result(flow: Flow, name: str) -> bool:
    """Returns True if the name is that of the built-in `read_result`, and the flow has it."""
    return name == READ_RESULT and name in flow.tools and flow.tools[name].builtin


def latest(task: TaskState, tool: str, before: int | None = None) -> Iterator[Call]:
    """Yields the current agent's successful calls of a tool, newest first.

    If `before` is given, only the turns before that index are searched.
    """
    for turn in reversed(task.loop.turns[:before]):
        calls = (task.calls[name] for name in reversed(turn.calls))
        yield from (call for call in calls if call.tool == tool and call.phase == "done")


def perform(context: DecisionContext, agent: Agent, call: Call) -> ev.AnyEvent:
    """Runs a built-in tool. Returns its outcome, or for `ask_user` the event that asks the user."""
    arguments = call.arguments
    if problem := context.flow.tools[call.tool].schema.problem(arguments):
        return ev.CallAbandoned(call.id, "invalid_arguments", problem)
    if call.tool == ASK_USER:
        return requests.for_answer(
            context.task, call, arguments["question"], context.now + agent.ask_expires_in
        )
    if call.tool == READ_RESULT:
        return _read_result(context.task, call)
    # `take_note` and `open_tools` have nothing to do: later prompts are built from their calls.
    return ev.CallSucceeded(call.id, 0, "Done.")


def _read_result(task: TaskState, call: Call) -> ev.AnyEvent:
    """Returns one page of an earlier result. The result `2.1` is that of turn 2's first call."""
    arguments = call.arguments
    turn, index = (int(part) - 1 for part in arguments["result"].split("."))
    turns = task.loop.turns
    if not (0 <= turn < len(turns) and 0 <= index < len(turns[turn].calls)):
        return ev.CallAbandoned(
            call.id, "invalid_arguments", f"there is no result {arguments['result']}"
        )
    text = as_text(task.calls[turns[turn].calls[index]].value)
    start = int(arguments["offset"])
    end = start + PAGE_CHARS
    rest = f"[Go on at offset {end} of {len(text)}.]" if end < len(text) else "[That is the end.]"
    return ev.CallSucceeded(call.id, 0, f"{text[start:end]}\n{rest}")
