"""Compiles agents and workflows into flows, which are data."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from handrail.core.drivers import builtins
from handrail.core.model import flow as data
from handrail.core.model import graph
from handrail.sdk import Agent, Ask, End, Next, Sleep, Tool, Workflow
from handrail.sdk.agents import AgentUse
from handrail.sdk.fields import millis
from handrail.sdk.functions import WithoutTitles
from handrail.sdk.tools import Use
from handrail.sdk.workflows import Step
from handrail.util.errors import suggest
from handrail.util.json import JsonObject
from handrail.util.json_schema import closed

Tools = Mapping[str, data.Tool]


def tools_within(part: object) -> Iterator[Tool]:
    """The tools that a definition holds as objects rather than by name."""
    inner: Sequence[object] = ()
    match part:
        case Tool():
            yield part
        case Workflow():
            inner = [step.does for step in part.steps.values()]
        case Agent():
            inner = part.tools
        case AgentUse():
            inner = [part.agent]
        case Use():
            inner = [part.tool, part.fallback]
        case list() | tuple():
            inner = part
    for item in inner:
        yield from tools_within(item)


def agent_flow(agent: Agent, tools: Tools) -> data.Flow:
    """Raises ValueError."""
    if agent.input or agent.pin:
        raise ValueError("input and pin are for an agent that is a step of a workflow")
    steps: dict[str, data.AnyStep] = {agent.name: data.AgentStep(_agent(agent, None, tools))}
    return data.Flow(agent.name, agent.name, steps, _used(steps, tools))


def workflow_flow(workflow: Workflow[Any], tools: Tools) -> data.Flow:
    """Raises ValueError."""
    if not workflow.steps:
        raise ValueError("it has no steps")
    if faults := workflow.schema.storage_problems():
        raise ValueError("; ".join(f"state: {fault}" for fault in faults))
    state = workflow.state.model_json_schema(by_alias=False, schema_generator=WithoutTitles)
    state.pop("required", None)
    names = list(workflow.steps)
    steps: dict[str, data.AnyStep] = {}
    for n, (name, step) in enumerate(workflow.steps.items()):
        try:
            steps[name] = _step(step, tuple(names[n + 1 : n + 2]), state, tools)
        except ValueError as error:
            raise ValueError(f"step {name}: {error}") from None
    used = _used(steps, tools)
    return data.Flow(
        name=workflow.name,
        start=names[0],
        steps=steps,
        tools=used,
        version=workflow.version,
        state=state,
        modifiable=workflow.modifiable,
    )


def _step(
    step: Step[Any], following: tuple[str, ...], state: JsonObject, tools: Tools
) -> data.AnyStep:
    does = AgentUse(step.does, None) if isinstance(step.does, Agent) else step.does
    common: dict[str, Any] = {
        "to": following if step.to is None else step.to,
        "into": step.into,
        "if_empty": step.if_empty,
        "max_visits": step.max_visits,
        "retries": step.retries,
    }
    if isinstance(does, Tool | Use | Sequence):
        members = [does] if isinstance(does, Tool | Use | str) else does
        uses = tuple(_use(member, step.args, state, tools) for member in members)
        compiled = data.ToolStep(uses, step.approval.compile() if step.approval else None, **common)
        if spare := step.args.keys() - {name for use in graph.uses(compiled) for name in use.args}:
            raise ValueError(f"args names {min(spare)!r}, which is not an argument")
        return compiled
    if step.approval or step.args:
        raise ValueError("approval and args are for a step that calls a tool; is @tool missing?")
    match does:
        case AgentUse(agent, fallback):
            if agent.input is None:
                raise ValueError("an agent in a workflow needs `input`, to say what it is shown")
            output = _output(state, step.into)
            return data.AgentStep(_agent(agent, output, tools), _fallback(fallback), **common)
        case Ask():
            expires_in = millis(does.expires_in)
            otherwise, answerers = _fallback(does.fallback), tuple(does.answerers)
            return data.AskStep(does.question, expires_in, otherwise, answerers, **common)
        case Sleep(duration):
            return data.SleepStep(millis(duration), **common)
        case End():
            common["to"] = step.to or ()
            return data.EndStep(does.compile(), **common)
    if not callable(does) or isinstance(does, type):
        raise ValueError(f"{does!r} is not a tool, a rule, an agent, Ask, Sleep or End")
    try:
        inspect.signature(does).bind("state")
    except TypeError:
        raise ValueError("a rule takes only the state; is @tool missing from it?") from None
    return data.RuleStep(**common)


def _agent(agent: Agent, output: JsonObject | None, tools: Tools) -> data.Agent:
    compiled = agent.compile(output)
    if builtins.router({name: _tool(name, tools) for name in compiled.tools}):
        return replace(compiled, tools=(*compiled.tools, builtins.OPEN_TOOLS))
    return compiled


def _use(member: object, args: Mapping[str, str], state: JsonObject, tools: Tools) -> data.Use:
    source, fallback = (member.tool, member.fallback) if isinstance(member, Use) else (member, None)
    if not isinstance(source, Tool | str):
        raise ValueError(f"{source!r} is not a tool")
    tool = _tool(source if isinstance(source, str) else source.name, tools)
    if tool.builtin:
        raise ValueError(f"{tool.name} is for agents")
    fields = {
        name: args.get(name, name)
        for name in tool.parameters.get("properties", ())
        if name not in tool.pin
    }
    for name, field in fields.items():
        if field not in state["properties"] and name in (
            *tool.parameters.get("required", ()),
            *args,
        ):
            hint = suggest(field, state["properties"])
            raise ValueError(f"{tool.name} needs {field!r}, which the state lacks; {hint}")
    known = {name: field for name, field in fields.items() if field in state["properties"]}
    if fallback is None or isinstance(fallback, Next | End):
        return data.Use(tool.name, known, _fallback(fallback))
    return data.Use(tool.name, known, _use(fallback, args, state, tools))


def _fallback(fallback: Next | End | None) -> data.Next | data.End | None:
    if not isinstance(fallback, Next | End | None):
        raise ValueError("the fallback of an agent or a question is Next or End")
    return fallback.compile() if fallback else None


def _output(state: JsonObject, into: str | None) -> JsonObject | None:
    """The type of `into` is the agent's output schema, unless that is plain text."""
    schema: JsonObject = state["properties"].get(into, {"type": "string"})
    schema = {key: value for key, value in schema.items() if key != "default"}
    if schema.get("type") == "string" and schema.keys() <= {"type", "description"}:
        return None
    return schema | {"$defs": state["$defs"]} if "$defs" in state else schema


def _tool(name: str, tools: Tools) -> data.Tool:
    if name not in tools:
        own = [known for known, tool in tools.items() if not tool.builtin]
        raise ValueError(f"there is no tool {name!r}; {suggest(name, own)}")
    return tools[name]


def _used(steps: Mapping[str, data.AnyStep], tools: Tools) -> dict[str, data.Tool]:
    used: dict[str, data.Tool] = {}
    for step in steps.values():
        used |= {use.tool: tools[use.tool] for use in graph.uses(step)}
        if isinstance(step, data.AgentStep) and step.agent.tools:
            own = {name: tools[name] for name in step.agent.tools if name in tools}
            used |= own | {builtins.READ_RESULT: tools[builtins.READ_RESULT]}
            if (router := builtins.router(own)) and used.setdefault(router.name, router) != router:
                raise ValueError("only one agent of a workflow can have its tools routed by group")
    pins = {pin for s in steps.values() if isinstance(s, data.AgentStep) for pin in s.agent.pin}
    return {
        name: replace(tool, parameters=closed(tool.parameters))
        if pins.intersection(tool.parameters.get("properties", ()))
        else tool
        for name, tool in used.items()
    }
