"""Builds the span for one piece of work on a worker: a model's turn, or an attempt at a call."""

from collections.abc import Awaitable, Callable

from handrail.core.model import events as ev
from handrail.core.model.commands import Invoke, Recall, Work
from handrail.core.model.state import Call, TaskState
from handrail.telemetry import content, logs, spans
from handrail.telemetry.spans import Span

_Job = Callable[[], Awaitable[ev.AnyEvent]]

_SEE_JOURNAL = "; `handrail show` has its message"


def traced(job: _Job, work: Work, task: TaskState) -> _Job:
    """Wraps a job so that it has a span, and so that what it logs is masked."""
    job = _with_masked_logs(job, task) if task.accepted.sensitive else job
    if (root := spans.current()) is None or isinstance(work, Recall):
        return job

    async def in_a_span() -> ev.AnyEvent:
        if isinstance(work, Invoke):
            span = call_span(root, task, work.call)
        else:
            span = _turn_span(root, task)
        with span:
            outcome = await job()
            _record_outcome(span, task, outcome)
        return outcome

    return in_a_span


def _with_masked_logs(job: _Job, task: TaskState) -> _Job:
    async def masked() -> ev.AnyEvent:
        with logs.masked_for(task):
            return await job()

    return masked


def call_span(root: Span, task: TaskState, call: Call) -> Span:
    attributes: spans.Attributes = {
        "handrail.step": task.visit.step,
        "handrail.call.role": call.role,
        "handrail.call.attempt": call.attempt,
    }
    if call.role in ("rule", "question"):
        return root.child(f"{call.role} {call.tool}", attributes)
    name = call.tool if call.role == "tool" else f"{call.tool}.{call.role}"
    attributes |= {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.id": call.id,
        "gen_ai.tool.type": "function",
        "handrail.call.writes": call.wrote,
    }
    span = root.child(f"execute_tool {name}", attributes)
    content.capture(span, task, {"gen_ai.tool.call.arguments": call.arguments})
    return span


def _turn_span(root: Span, task: TaskState) -> Span:
    step = task.visit.step
    return root.child(f"turn {step}", {"handrail.step": step, "handrail.turn": task.next_turn})


def _record_outcome(span: Span, task: TaskState, outcome: ev.AnyEvent) -> None:
    match outcome:
        case ev.CallSucceeded(result=result, next=route):
            value = route.updates if route else result
            content.capture(span, task, {"gen_ai.tool.call.result": value})
        case ev.CallFailed(error=error):
            span.attributes["handrail.retryable"] = outcome.retryable
            content.fail(span, task, error, "tool_error", f"it reported an error{_SEE_JOURNAL}")
        case ev.CallUnknown(error=error):
            span.attributes["handrail.call.outcome_unknown"] = True
            content.fail(span, task, error, "unknown_outcome", f"it gave no answer{_SEE_JOURNAL}")
        case ev.ModelFailed(error=error):
            span.attributes["handrail.retryable"] = outcome.retryable
            content.fail(span, task, error, "model_error", f"the model failed{_SEE_JOURNAL}")
