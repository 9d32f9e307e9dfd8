"""Finds the earlier writes that a call might repeat, so that a person can be asked first."""

from handrail.core.masking import Mask
from handrail.core.model import graph
from handrail.core.model.flow import AgentStep, Flow, ToolStep
from handrail.core.model.state import Call, TaskState
from handrail.util.json import as_text

_MAX_LISTED_WRITES = 5


def inherited(flow: Flow, task: TaskState, call: Call) -> list[Call]:
    """Returns the writes from before a fork that may have done what this call would do.

    Any write by the same tool counts, because a model may word the same payment differently. In a
    workflow, so does a write made in this call's place, by a fallback or on another branch.
    """
    writes = (task.calls[name] for name in (*task.inherited, *task.denied))
    return [w for w in writes if w.tool == call.tool or _are_alternatives(flow, w.step, call.step)]


def _are_alternatives(flow: Flow, write_step: str, call_step: str) -> bool:
    """Returns True if a write in `write_step` may have served the purpose of one in `call_step`.

    That is so if both are the same tool step, or if neither step leads to the other.
    """
    if write_step == call_step or write_step not in flow.steps:
        return isinstance(flow.steps[call_step], ToolStep)
    return not (
        write_step in graph.normally_after(flow, call_step)
        or call_step in graph.normally_after(flow, write_step)
    )


def own(flow: Flow, task: TaskState, call: Call) -> list[Call]:
    """Returns the writes of this task that the model would repeat by accident with this call.

    A repeat is deliberate if a workflow's loop or a person's edit causes it, or if the tool is
    `repeatable`.
    """
    by_model = isinstance(flow.steps[task.visit.step], AgentStep) and call.edit is None
    return identical_writes(task, call) if by_model and not flow.tools[call.tool].repeatable else []


def identical_writes(task: TaskState, call: Call) -> list[Call]:
    """Returns the task's other writes in effect that have the call's tool and arguments."""
    if call.tool not in task.effect_tools:
        return []
    others = (e for e in task.writes_in_effect if e.tool == call.tool and e.id != call.id)
    return [e for e in others if e.arguments == call.arguments or e.effective == call.effective]


def reusable_duplicate(task: TaskState, call: Call) -> Call | None:
    """Returns the latest write of the current visit, if it is identical to the call.

    Nothing has been written since, so that write's result can serve as the call's own.
    """
    latest = task.effects[task.visit.effects_before :][-1:]
    return next((write for write in identical_writes(task, call) if write.id in latest), None)


def warnings(flow: Flow, task: TaskState, call: Call) -> list[str]:
    """Returns lines for an approval request that describe the earlier, similar writes."""
    before_fork = f"Before this task was forked from {task.accepted.forked_from}"
    lines = [f"{before_fork}, {_describe(task, write)}" for write in inherited(flow, task, call)]
    if same := identical_writes(task, call):
        lines.append("This task has already made exactly this call.")
    others = [e for e in task.writes_in_effect if e.tool == call.tool and e not in same]
    lines += (f"In this task, {_describe(task, write)}" for write in others[-_MAX_LISTED_WRITES:])
    if (unlisted := len(others) - _MAX_LISTED_WRITES) > 0:
        lines.append(f"The same goes for {unlisted} earlier calls of {call.tool}.")
    return lines


def _describe(task: TaskState, write: Call) -> str:
    """Returns a sentence that names a write, with masked arguments, and says how it ended."""
    label = f"{write.tool} {as_text(Mask.of(task).hide_as('arguments', write.effective))}"
    if write.id in task.denied and write.denial:
        return f"{label} was sent with no known outcome. {write.denial.by} said it did not happen."
    outcome = "was done" if write.phase == "done" else "may have been done"
    return f"{label} {outcome} and was not undone."
