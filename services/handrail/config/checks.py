"""Finds the problems in a flow when it is loaded, before any task runs it."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from types import NoneType

from handrail.core.drivers.interpolation import PLACEHOLDER
from handrail.core.model import graph
from handrail.core.model.flow import (
    AgentStep,
    AnyStep,
    Approval,
    AskStep,
    End,
    EndStep,
    Flow,
    RuleStep,
    SleepStep,
    ToolStep,
)
from handrail.sdk import Tool
from handrail.util.errors import suggest

log = logging.getLogger(__name__)


def problems(flow: Flow, models: Collection[str]) -> Iterator[str]:
    """Yields a message for each problem in a flow. `models` names the models that exist."""
    for name, step in flow.steps.items():
        place = f"step {name}: " if flow.version else ""
        if isinstance(step, AgentStep):
            yield from (place + problem for problem in _agent_problems(flow, step, models))
        if flow.version:
            yield from (place + problem for problem in _edge_problems(flow, name))
            yield from (place + problem for problem in _field_problems(flow, step))
        if isinstance(step, ToolStep):
            yield from (place + problem for problem in _tool_problems(flow, step))
    yield from unknown("modifiable", flow.modifiable, flow.fields)
    yield from _unreachable_steps(flow)
    yield from _unbounded_loops(flow)


def serial_key_problems(flow: Flow, key: str, inputs: Collection[str]) -> Iterator[str]:
    """Yields a message for each problem with a workflow's `one_at_a_time` key."""
    fields = [match["field"] or match[0] for match in PLACEHOLDER.finditer(key)]
    if key in flow.fields:  # Without braces the key is a constant, which all tasks would share.
        yield f"one_at_a_time needs braces around a field: '{{{key}}}'"
    yield from unknown("one_at_a_time may use only input fields, not", fields, inputs)
    for field in set(fields) & set(flow.modifiable):
        yield f"{field!r} is in one_at_a_time, so it cannot be modifiable"


def warn_of_lost_results(flow: Flow, tools: Mapping[str, Tool]) -> None:
    """Logs a warning for each read whose result is not used.

    This is not an error, because a read may serve as a check that only has to succeed.
    """
    for name, step in flow.steps.items():
        for tool in (tools[use.tool] for use in graph.uses(step)):
            uses_result = step.into or step.if_empty
            if tool.level == "read" and not uses_result and _returns_plain_value(tool):
                text = "workflows.%s: step %s: the result of %s is not kept; give the step `into`"
                log.warning(text, flow.name, name, tool.name, extra={"event": "result_unused"})


def _returns_plain_value(tool: Tool) -> bool:
    """Returns True if the tool is known to return a value that is not a `Next`."""
    return not (tool.untyped or tool.steers or tool.returns is NoneType)


def approvals(flow: Flow) -> list[Approval]:
    """Returns the approvals of a flow's steps and tools."""
    on_steps = [step.approval for step in flow.steps.values() if isinstance(step, ToolStep)]
    return [found for found in (*on_steps, *(t.approval for t in flow.tools.values())) if found]


def _agent_problems(flow: Flow, step: AgentStep, models: Collection[str]) -> Iterator[str]:
    agent = step.agent
    used_models = [agent.model, agent.intent.model if agent.intent else None, agent.summarize_with]
    yield from unknown("there is no model", filter(None, used_models), models)
    example_tools = [call.tool for example in agent.examples for call in example.calls]
    yield from unknown("an example calls the unknown tool", example_tools, agent.tools)
    arguments = {
        a for name in agent.tools for a in flow.tools[name].parameters.get("properties", ())
    }
    yield from unknown("no tool takes the pinned argument", agent.pin, arguments)
    for name in agent.tools:
        yield from _card_problems(flow, name, flow.tools[name].approval)
        yield from _waiver_problems(flow, name, flow.tools[name].approval)


def _waiver_problems(flow: Flow, tool: str, approval: Approval | None) -> Iterator[str]:
    flag = approval.unless if approval else None
    if flag and not flow.version:
        yield f"the approval of {tool} has `unless`, and only a workflow's rule can set that flag"
    elif flag and flow.fields.get(flag, {}).get("default") is not False:
        yield f"unless={flag!r} must name a state field that is False by default"


def _card_problems(flow: Flow, tool: str, approval: Approval | None) -> Iterator[str]:
    known = {*flow.fields, *flow.tools[tool].parameters.get("properties", ())}
    card = approval.card if approval else None
    return _placeholder_problems(flow, card, f"the card of {tool} has no field or argument", known)


def _placeholder_problems(
    flow: Flow, text: str | None, prefix: str, known: Collection[str]
) -> Iterator[str]:
    for match in PLACEHOLDER.finditer(text or ""):
        if match["field"]:
            yield from unknown(prefix, [match["field"]], known)
        else:
            yield from unknown("there is no step", [match["step"]], flow.steps)


def _edge_problems(flow: Flow, name: str) -> Iterator[str]:
    step = flow.steps[name]
    yield from unknown("there is no step", graph.edges(flow, name), flow.steps)
    if isinstance(step, EndStep) == bool(step.to):
        yield "nothing can follow an End" if step.to else "it leads nowhere; add an End after it"
    chooses = isinstance(step, RuleStep) or (isinstance(step, ToolStep) and len(step.uses) == 1)
    if len(step.to) > 1 and not chooses:
        yield "only a rule or a single tool can choose among several steps"
    for fallback in graph.fallbacks(step):
        if len(step.to) > 1 and not isinstance(fallback, End) and not fallback.step:
            yield "its fallback must name the next step"
    if (step.into or step.if_empty) and isinstance(step, RuleStep | SleepStep | EndStep):
        yield "into and if_empty are for a tool, an agent or a question"


def _field_problems(flow: Flow, step: AnyStep) -> Iterator[str]:
    fields = [step.into] if step.into else []
    template = None
    for fallback in graph.fallbacks(step):
        if isinstance(fallback, End):
            fields += fallback.output
        elif problem := flow.state_schema.problem(fallback.updates):
            yield f"its fallback sets invalid state: {problem}"
    match step:
        case EndStep(end):
            fields += end.output
        case AgentStep(agent):
            fields += agent.pin
            template = agent.input
        case AskStep(question):
            template = question
        case ToolStep():
            for use in graph.uses(step):
                approval = step.approval or flow.tools[use.tool].approval
                yield from _card_problems(flow, use.tool, approval)
                yield from _waiver_problems(flow, use.tool, approval)
    yield from _placeholder_problems(flow, template, "the state has no field", flow.fields)
    yield from unknown("the state has no field", fields, flow.fields)


def _tool_problems(flow: Flow, step: ToolStep) -> Iterator[str]:
    levels = {use.tool: flow.tools[use.tool].level for use in graph.uses(step)}
    if not step.uses:
        yield "its list of tools is empty"
    if step.approval and "read" in levels.values():
        yield "approval is for writes, and this step reads"
    if len(step.uses) > 1:
        yield from (
            f"{t} writes, so it cannot run in parallel" for t in levels if levels[t] != "read"
        )
        if step.if_empty or any(getattr(f, "step", None) for f in graph.fallbacks(step)):
            yield "tools that run in parallel cannot choose the next step"


def _unreachable_steps(flow: Flow) -> Iterator[str]:
    """Yields a message for the first step of each group of steps that cannot be reached.

    Nothing is yielded if a reachable step has a missing or broken edge. That edge is the likely
    cause, and `_edge_problems` reports it.
    """
    reached = graph.reachable(flow, flow.start)
    for name in flow.steps:
        if name not in reached:
            if not any(_is_dead_end(flow, step) for step in reached):
                yield f"step {name}: nothing leads to it"
            reached |= graph.reachable(flow, name)


def _is_dead_end(flow: Flow, name: str) -> bool:
    """Returns True if a step needs a next step and has none, or names one that does not exist."""
    step = flow.steps[name]
    is_stuck = not step.to and not isinstance(step, EndStep)
    return is_stuck or not flow.steps.keys() >= set(graph.edges(flow, name))


def _unbounded_loops(flow: Flow) -> Iterator[str]:
    unlimited = {name for name, step in flow.steps.items() if not step.max_visits}
    try:
        TopologicalSorter(
            {name: unlimited.intersection(graph.edges(flow, name)) for name in sorted(unlimited)}
        ).prepare()
    except CycleError as error:
        yield f"the loop {' -> '.join(error.args[1][::-1])} needs max_visits on one of its steps"


def unknown(prefix: str, names: Iterable[str], known: Collection[str]) -> Iterator[str]:
    """Yields a message, with a suggestion, for each name that is not among the known names."""
    return (f"{prefix} {name!r}; {suggest(name, known)}" for name in names if name not in known)
