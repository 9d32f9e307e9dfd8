"""Treats a flow as a graph, and finds the steps and tools that a step can lead to."""

from collections.abc import Container, Iterator

from handrail.core.model.flow import AgentStep, AnyStep, AskStep, End, Flow, Next, ToolStep, Use


def chain(use: Use) -> Iterator[Use]:
    """Yields a use of a tool, then each use that it falls back on."""
    yield use
    if isinstance(use.otherwise, Use):
        yield from chain(use.otherwise)


def uses(step: AnyStep) -> list[Use]:
    """Returns the tool uses of a tool step, fallbacks included. Other steps have none."""
    return [link for use in step.uses for link in chain(use)] if isinstance(step, ToolStep) else []


def tools(step: AnyStep) -> list[str]:
    """Returns the names of all the tools that a step can call."""
    return list(step.agent.tools) if isinstance(step, AgentStep) else [u.tool for u in uses(step)]


def fallbacks(step: AnyStep) -> list[Next | End]:
    """Returns the step's `otherwise` values that go to another step or end the task."""
    found = [use.otherwise for use in uses(step)]
    if isinstance(step, AgentStep | AskStep):
        found.append(step.otherwise)
    return [fallback for fallback in found if isinstance(fallback, Next | End)]


def edges(flow: Flow, name: str) -> list[str]:
    """Returns every step that can directly follow the named step, `on_reject` included."""
    step = flow.steps[name]
    approvals = [flow.tools[use.tool].approval for use in uses(step)]
    if isinstance(step, ToolStep) and step.approval:
        approvals = [step.approval]
    targets = [
        *step.to,
        step.if_empty,
        *(fallback.step for fallback in fallbacks(step) if isinstance(fallback, Next)),
        *(approval.on_reject for approval in approvals if approval),
    ]
    return [target for target in dict.fromkeys(targets) if target]


def successors(step: AnyStep) -> set[str]:
    """Returns the steps that can directly follow the step, leaving out `on_reject`."""
    fallback_steps = (fallback.step for fallback in fallbacks(step) if isinstance(fallback, Next))
    return {target for target in (*step.to, step.if_empty, *fallback_steps) if target}


def chooses(step: AnyStep) -> bool:
    """Returns True if the step can lead to more than one step, not counting `on_reject`."""
    return len(successors(step)) > 1


def normally_after(flow: Flow, start: str, avoiding: str | None = None) -> set[str]:
    """Returns the steps that can come after `start` along `to` edges alone.

    It follows no fallback, `if_empty` or `on_reject`, and never enters the step `avoiding`.
    """
    seen: set[str] = set()
    frontier = list(flow.steps[start].to)
    while frontier:
        if (name := frontier.pop()) not in seen and name != avoiding:
            seen.add(name)
            frontier += flow.steps[name].to
    return seen


def reachable(flow: Flow, start: str, avoiding: Container[str] = ()) -> set[str]:
    """Returns `start` and every step that can come after it, along edges of any kind.

    It never enters the steps in `avoiding`.
    """
    seen, frontier = {start}, [start]
    while frontier:
        for target in edges(flow, frontier.pop()):
            if target in flow.steps and target not in seen and target not in avoiding:
                seen.add(target)
                frontier.append(target)
    return seen
