"""Finds the writes that a call would repeat."""

from handrail.core.flow import AgentStep, Flow
from handrail.core.state import Call, TaskState
from handrail.core.values import as_text


def inherited(task: TaskState, call: Call) -> list[Call]:
    """Any by the same tool, because a fork's model may word the same payment differently."""
    return [write for name in task.inherited if (write := task.calls[name]).tool == call.tool]


def own(flow: Flow, task: TaskState, call: Call) -> list[Call]:
    """Only a model repeats itself by accident. A workflow's loop and a person's edit are meant."""
    by_model = isinstance(flow.steps[task.visit.step], AgentStep) and call.edit is None
    return twins(task, call) if by_model and not flow.tools[call.tool].repeatable else []


def twins(task: TaskState, call: Call) -> list[Call]:
    same = (e for e in task.standing if (e.tool, e.arguments) == (call.tool, call.arguments))
    return [effect for effect in same if effect.id != call.id]


def just_made(task: TaskState, call: Call) -> Call | None:
    """The twin whose result is still true, because this agent has written nothing since."""
    latest = task.effects[task.visit.effects_before :][-1:]
    return next((twin for twin in twins(task, call) if twin.id in latest), None)


def warnings(task: TaskState, call: Call) -> list[str]:
    """What an approver must know."""
    lines = []
    for write in inherited(task, call):
        fate = "was done" if write.phase == "done" else "may have been done"
        made = f"{write.tool} {as_text(write.arguments)} {fate} and was not undone."
        lines.append(f"Before this task was forked from {task.accepted.forked_from}, {made}")
    if twins(task, call):
        lines.append("This task has already made exactly this call.")
    return lines
