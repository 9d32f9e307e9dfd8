"""The spans that follow from the journal. Whoever commits their last event sends them."""

import logging
from collections.abc import Sequence

from handrail.core.model import events as ev
from handrail.core.model.flow import Flow
from handrail.core.model.state import TaskState
from handrail.core.traces import trace_id
from handrail.telemetry import content, spans, steps
from handrail.telemetry.spans import Span
from handrail.util.time import Instant

log = logging.getLogger(__name__)

_NANOS = 1_000_000
_NOT_RUN = {
    "invalid_arguments": "not run: its arguments do not fit its schema",
    "forbidden": "not run: its own rules forbid these arguments",
    "guard": "not run: its guard did not allow it",
    "rejected": "not run: a person rejected it",
    "unanswered": "nobody answered",
}


def accepted(task: ev.TaskAccepted, exchange: str | None = None) -> None:
    """`exchange` is where the message came from, if that was the broker."""
    if (root := spans.root(task)) is None:
        return
    span, reply_to = root.child("accept", {}), task.reply_to
    if exchange:
        attributes: spans.Attributes = {
            "messaging.system": "rabbitmq",
            "messaging.operation.type": "process",
            "messaging.operation.name": "process",
            "messaging.destination.name": exchange,
            "messaging.message.conversation_id": reply_to.correlation_id if reply_to else None,
        }
        span = root.child(f"process {exchange}", attributes, "CONSUMER")
    _end(span, task.at)


def claimed(task: TaskState, since: Instant, lapses: int) -> None:
    """`since` is the time of the last event, so this covers back-off, quotas and the queue."""
    if (root := spans.current()) is None:
        return
    if not task.asking:
        _end(root.child("wait", {"handrail.lapsed_leases": lapses}), since)
    for call in task.calls.values() if lapses else ():
        if call.phase == "running" and call.started:  # Its span went with its worker.
            span = steps.of_call(root, task, call)
            span.fail("worker_lost", "its worker was lost")
            _end(span, call.started.at)


def committed(
    flow: Flow, before: TaskState, after: TaskState, events: Sequence[ev.AnyEvent]
) -> None:
    finished = None if before.finished else after.finished
    if finished and finished.ending.error and finished.ending.status == "failed":
        _log_failure(after.accepted, finished.ending.error)
    if (root := spans.root(after.accepted)) is None:
        return
    for event in events:
        if isinstance(event, ev.Intervened):
            _intervention(root, event)
        elif isinstance(event, ev.CallAbandoned) and event.cause in _NOT_RUN:
            span = steps.of_call(root, after, after.calls[event.call])
            content.fail(span, after, event.error, event.cause, _NOT_RUN[event.cause])
            _end(span, event.at)
    if before.asking and before.asking != after.asking:
        _request(root, before.asking, events)
    if finished:
        _task(root, flow, after, finished)


def _intervention(root: Span, event: ev.Intervened) -> None:
    attributes: spans.Attributes = {
        "handrail.intervention.channel": event.channel,
        "handrail.intervention.decision": event.message.get("decision"),
        "handrail.intervention.by": event.by if event.applied else None,
    }
    span = root.child(f"intervention {event.message.get('intervention_type')}", attributes)
    if not event.applied:
        span.fail(event.reason or "refused", f"refused: {event.reason}")
    _end(span, event.at)


def _request(root: Span, opened: ev.RequestOpened, events: Sequence[ev.AnyEvent]) -> None:
    request = opened.request
    span = root.child(f"wait for {request.kind}", {"handrail.request.tool": request.tool})
    if any(isinstance(event, ev.RequestExpired) for event in events):
        span.fail("expired", "nobody answered in time")
    _end(span, opened.at)


def _task(root: Span, flow: Flow, task: TaskState, finished: ev.TaskFinished) -> None:
    first, ending = task.accepted, finished.ending
    operation = "invoke_workflow" if flow.version else "invoke_agent"
    root.name = f"{operation} {first.agent}"
    root.attributes = {
        "gen_ai.operation.name": operation,
        f"gen_ai.{operation.removeprefix('invoke_')}.name": first.agent,
        "gen_ai.conversation.id": first.conversation,
        "handrail.status": ending.status,
        "handrail.outcome": ending.outcome,
        "handrail.step": task.visit.step,
        "handrail.not_undone": len(finished.not_undone),
    }
    if ending.error:
        why = f"{ending.error.reason} in step {task.visit.step}"
        root.fail(ending.error.reason, why)
    if content.shows_text(task):
        content.capture(
            root, task, {"handrail.input": first.state, "handrail.output": ending.output}
        )
    _end(root, first.at)


def _end(span: Span, began: Instant) -> None:
    # The journal has Redis's time, which may be ahead of this machine's.
    span.began = min(span.began, began * _NANOS)
    span.end()


def _log_failure(task: ev.TaskAccepted, error: ev.Problem) -> None:
    ids = {"tenant": task.tenant, "task_id": task.task_id, "trace_id": trace_id(task)}
    log.warning("a task failed: %s", error.reason, extra={"event": "task_failed", **ids})
