"""Finds the writes that a call would repeat."""

from handrail.core.masking import Mask
from handrail.core.model import graph
from handrail.core.model.flow import AgentStep, Flow, ToolStep
from handrail.core.model.state import Call, TaskState
from handrail.util.json import as_text

_MOST_LISTED = 5


def inherited(flow: Flow, task: TaskState, call: Call) -> list[Call]:
    """Return the writes from before a fork that may have done what this call would do.

    That is any by the same tool, because a model may word the same payment differently. In a
    workflow it is also any that was made in this call's place, by a fallback or on another branch.
    """
    writes = (task.calls[name] for name in (*task.inherited, *task.denied))
    return [w for w in writes if w.tool == call.tool or _are_alternatives(flow, w.step, call.step)]


def _are_alternatives(flow: Flow, one: str, other: str) -> bool:
    if one == other or one not in flow.steps:
        return isinstance(flow.steps[other], ToolStep)
    return not (
        one in graph.normally_after(flow, other) or other in graph.normally_after(flow, one)
    )


def own(flow: Flow, task: TaskState, call: Call) -> list[Call]:
    """Only a model repeats itself by accident. A workflow's loop and a person's edit are meant."""
    by_model = isinstance(flow.steps[task.visit.step], AgentStep) and call.edit is None
    return twins(task, call) if by_model and not flow.tools[call.tool].repeatable else []


def twins(task: TaskState, call: Call) -> list[Call]:
    if call.tool not in task.effect_tools:
        return []
    others = (e for e in task.standing if e.tool == call.tool and e.id != call.id)
    return [e for e in others if e.arguments == call.arguments or e.effective == call.effective]


def just_made(task: TaskState, call: Call) -> Call | None:
    """The twin whose result is still true, because this agent has written nothing since."""
    latest = task.effects[task.visit.effects_before :][-1:]
    return next((twin for twin in twins(task, call) if twin.id in latest), None)


def warnings(flow: Flow, task: TaskState, call: Call) -> list[str]:
    """What an approver must know."""
    before = f"Before this task was forked from {task.accepted.forked_from}"
    lines = [f"{before}, {_fate(task, write)}" for write in inherited(flow, task, call)]
    if same := twins(task, call):
        lines.append("This task has already made exactly this call.")
    others = [e for e in task.standing if e.tool == call.tool and e not in same]
    lines += (f"In this task, {_fate(task, write)}" for write in others[-_MOST_LISTED:])
    if len(others) > _MOST_LISTED:
        lines.append(f"So it is with {len(others) - _MOST_LISTED} earlier calls of {call.tool}.")
    return lines


def _fate(task: TaskState, write: Call) -> str:
    made = f"{write.tool} {as_text(Mask.of(task).hide_as('arguments', write.effective))}"
    if write.id in task.denied and write.denial:
        return f"{made} was sent with no known outcome. {write.denial.by} said it did not happen."
    fate = "was done" if write.phase == "done" else "may have been done"
    return f"{made} {fate} and was not undone."
