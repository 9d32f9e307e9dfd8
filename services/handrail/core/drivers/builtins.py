"""The tools that need nothing but the task itself."""

from collections.abc import Iterator, Mapping

from handrail.core import requests
from handrail.core.calls.machine import DecisionContext
from handrail.core.model import events as ev
from handrail.core.model.flow import Agent, Flow, Tool
from handrail.core.model.state import Call, TaskState
from handrail.util.json import JsonObject, as_text

ASK_USER, TAKE_NOTE, READ_RESULT, OPEN_TOOLS = "ask_user", "take_note", "read_result", "open_tools"

ROUTE_ABOVE = 15  # With more tools than this on offer, models begin to confuse them.
PAGE = 2000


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
    """The tool that opens one group of an agent's tools at a time, if it has too many."""
    groups: dict[str, list[str]] = {}
    for tool in tools.values():
        if tool.group:
            groups.setdefault(tool.group, []).append(tool.name)
    if len(tools) <= ROUTE_ABOVE or not groups:
        return None
    listing = "; ".join(f"{group}: {', '.join(names)}" for group, names in groups.items())
    about = f"Get the tools of one group, in place of the last group's. The groups are: {listing}."
    return _builtin(OPEN_TOOLS, about, group={"type": "string", "enum": list(groups)})


def offered(flow: Flow, task: TaskState, agent: Agent) -> tuple[str, ...]:
    if OPEN_TOOLS not in agent.tools or not flow.tools[OPEN_TOOLS].builtin:
        return agent.tools
    opened = next((call.arguments["group"] for call in latest(task, OPEN_TOOLS)), None)
    return tuple(name for name in agent.tools if flow.tools[name].group in (None, opened))


def is_pager(flow: Flow, name: str) -> bool:
    return name == READ_RESULT and name in flow.tools and flow.tools[name].builtin


def latest(task: TaskState, tool: str, before: int | None = None) -> Iterator[Call]:
    """The present agent's successful calls of a tool, newest first."""
    for turn in reversed(task.loop.turns[:before]):
        calls = (task.calls[name] for name in reversed(turn.calls))
        yield from (call for call in calls if call.tool == tool and call.phase == "done")


def perform(at: DecisionContext, agent: Agent, call: Call) -> ev.AnyEvent:
    given = call.arguments
    if fault := at.flow.tools[call.tool].schema.fault(given):
        return ev.CallAbandoned(call.id, "invalid_arguments", fault)
    if call.tool == ASK_USER:
        return requests.for_answer(at.task, call, given["question"], at.now + agent.ask_expires_in)
    if call.tool != READ_RESULT:
        return ev.CallSucceeded(call.id, 0, "Done.")
    turn, index = (int(part) - 1 for part in given["result"].split("."))
    turns = at.task.loop.turns
    if not (0 <= turn < len(turns) and 0 <= index < len(turns[turn].calls)):
        return ev.CallAbandoned(
            call.id, "invalid_arguments", f"there is no result {given['result']}"
        )
    text, start = as_text(at.task.calls[turns[turn].calls[index]].value), int(given["offset"])
    end = start + PAGE
    rest = f"[Go on at offset {end} of {len(text)}.]" if end < len(text) else "[That is the end.]"
    return ev.CallSucceeded(call.id, 0, f"{text[start:end]}\n{rest}")
