"""Compiles agents and workflows into flows, which are plain data."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from handrail.core.drivers import builtins
from handrail.core.model import flow as stored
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

Tools = Mapping[str, stored.Tool]


def tools_within(part: object) -> Iterator[Tool]:
    """Yields the tools that a definition holds as objects rather than by name."""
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


def agent_flow(agent: Agent, tools: Tools) -> stored.Flow:
    """Compiles an agent into a flow of one step. Raises ValueError."""
    if agent.input or agent.pin:
        raise ValueError("input and pin are for an agent that is a step of a workflow")
    steps: dict[str, stored.AnyStep] = {
        agent.name: stored.AgentStep(_compile_agent(agent, None, tools))
    }
    return stored.Flow(agent.name, agent.name, steps, _used_tools(steps, tools))


def workflow_flow(workflow: Workflow[Any], tools: Tools) -> stored.Flow:
    """Compiles a workflow into a flow. Raises ValueError."""
    if not workflow.steps:
        raise ValueError("it has no steps")
    if problems := workflow.schema.storage_problems():
        raise ValueError("; ".join(f"state: {problem}" for problem in problems))
    state = workflow.state.model_json_schema(by_alias=False, schema_generator=WithoutTitles)
    state.pop("required", None)
    names = list(workflow.steps)
    steps: dict[str, stored.AnyStep] = {}
    for n, (name, step) in enumerate(workflow.steps.items()):
        try:
            steps[name] = _compile_step(step, tuple(names[n + 1 : n + 2]), state, tools)
        except ValueError as error:
            raise ValueError(f"step {name}: {error}") from None
    used = _used_tools(steps, tools)
    return stored.Flow(
        name=workflow.name,
        start=names[0],
        steps=steps,
        tools=used,
        version=workflow.version,
        state=state,
        modifiable=workflow.modifiable,
    )


def _compile_step(
    step: Step[Any], default_next: tuple[str, ...], state: JsonObject, tools: Tools
) -> stored.AnyStep:
    does = AgentUse(step.does, None) if isinstance(step.does, Agent) else step.does
    common: dict[str, Any] = {
        "to": default_next if step.to is None else step.to,
        "into": step.into,
        "if_empty": step.if_empty,
        "max_visits": step.max_visits,
        "retries": step.retries,
    }
    if isinstance(does, Tool | Use | Sequence):
        members = [does] if isinstance(does, Tool | Use | str) else does
        uses = tuple(_compile_use(member, step.args, state, tools) for member in members)
        compiled = stored.ToolStep(
            uses, step.approval.compile() if step.approval else None, **common
        )
        if unused := step.args.keys() - {name for use in graph.uses(compiled) for name in use.args}:
            raise ValueError(f"args names {min(unused)!r}, which is not an argument")
        return compiled
    if step.approval or step.args:
        raise ValueError("approval and args are for a step that calls a tool; is @tool missing?")
    match does:
        case AgentUse(agent, fallback):
            if agent.input is None:
                raise ValueError("an agent in a workflow needs `input`, to say what it is shown")
            output = _output_schema(state, step.into)
            return stored.AgentStep(
                _compile_agent(agent, output, tools), _compile_fallback(fallback), **common
            )
        case Ask():
            expires_in = millis(does.expires_in)
            otherwise = _compile_fallback(does.fallback)
            answerers = tuple(does.answerers)
            return stored.AskStep(does.question, expires_in, otherwise, answerers, **common)
        case Sleep(duration):
            return stored.SleepStep(millis(duration), **common)
        case End():
            common["to"] = step.to or ()
            return stored.EndStep(does.compile(), **common)
    if not callable(does) or isinstance(does, type):
        raise ValueError(f"{does!r} is not a tool, a rule, an agent, Ask, Sleep or End")
    try:
        inspect.signature(does).bind("state")
    except TypeError:
        raise ValueError("a rule takes only the state; is @tool missing from it?") from None
    return stored.RuleStep(**common)


def _compile_agent(agent: Agent, output: JsonObject | None, tools: Tools) -> stored.Agent:
    """Compiles an agent. One with many tools in groups also gets the built-in `open_tools`."""
    compiled = agent.compile(output)
    if builtins.router({name: _find_tool(name, tools) for name in compiled.tools}):
        return replace(compiled, tools=(*compiled.tools, builtins.OPEN_TOOLS))
    return compiled


def _compile_use(
    member: object, args: Mapping[str, str], state: JsonObject, tools: Tools
) -> stored.Use:
    """Compiles a step's use of a tool, mapping each argument to the state field that fills it."""
    source, fallback = (member.tool, member.fallback) if isinstance(member, Use) else (member, None)
    if not isinstance(source, Tool | str):
        raise ValueError(f"{source!r} is not a tool")
    tool = _find_tool(source if isinstance(source, str) else source.name, tools)
    if tool.builtin:
        raise ValueError(f"{tool.name} is for agents")
    fields = {
        name: args.get(name, name)
        for name in tool.parameters.get("properties", ())
        if name not in tool.pin
    }
    needed = {*tool.parameters.get("required", ()), *args}
    for name, field in fields.items():
        if name in needed and field not in state["properties"]:
            hint = suggest(field, state["properties"])
            raise ValueError(f"{tool.name} needs {field!r}, which the state lacks; {hint}")
    known = {name: field for name, field in fields.items() if field in state["properties"]}
    if fallback is None or isinstance(fallback, Next | End):
        return stored.Use(tool.name, known, _compile_fallback(fallback))
    return stored.Use(tool.name, known, _compile_use(fallback, args, state, tools))


def _compile_fallback(fallback: Next | End | None) -> stored.Next | stored.End | None:
    if not isinstance(fallback, Next | End | None):
        raise ValueError("the fallback of an agent or a question is Next or End")
    return fallback.compile() if fallback else None


def _output_schema(state: JsonObject, into: str | None) -> JsonObject | None:
    """Returns the schema of the field `into` as an agent's output schema, or None for text."""
    schema: JsonObject = state["properties"].get(into, {"type": "string"})
    schema = {key: value for key, value in schema.items() if key != "default"}
    if schema.get("type") == "string" and schema.keys() <= {"type", "description"}:
        return None
    return schema | {"$defs": state["$defs"]} if "$defs" in state else schema


def _find_tool(name: str, tools: Tools) -> stored.Tool:
    if name not in tools:
        declared = [known for known, tool in tools.items() if not tool.builtin]
        raise ValueError(f"there is no tool {name!r}; {suggest(name, declared)}")
    return tools[name]


def _used_tools(steps: Mapping[str, stored.AnyStep], tools: Tools) -> dict[str, stored.Tool]:
    """Returns every tool that the steps may call, including built-in tools."""
    used: dict[str, stored.Tool] = {}
    for step in steps.values():
        used |= {use.tool: tools[use.tool] for use in graph.uses(step)}
        if isinstance(step, stored.AgentStep) and step.agent.tools:
            agent_tools = {name: tools[name] for name in step.agent.tools if name in tools}
            used |= agent_tools | {builtins.READ_RESULT: tools[builtins.READ_RESULT]}
            if (router := builtins.router(agent_tools)) and used.setdefault(
                router.name, router
            ) != router:
                raise ValueError("only one agent of a workflow can have its tools routed by group")
    # If a tool has a pinned argument, forbid arguments that its schema does not list, because a
    # model could use one to get round the pin.
    pins = {pin for s in steps.values() if isinstance(s, stored.AgentStep) for pin in s.agent.pin}
    return {
        name: replace(tool, parameters=closed(tool.parameters))
        if pins.intersection(tool.parameters.get("properties", ()))
        else tool
        for name, tool in used.items()
    }
