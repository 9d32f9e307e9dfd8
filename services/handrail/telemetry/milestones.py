"""Builds spans from journal events, for stretches of a task that no single process sees whole.

Such a span is sent by the replica that sees it end, with a start time taken from the journal.
"""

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

_NANOS_PER_MILLI = 1_000_000
_NOT_RUN_MESSAGES = {
    "invalid_arguments": "not run: its arguments do not fit its schema",
    "forbidden": "not run: its own rules forbid these arguments",
    "guard": "not run: its guard did not allow it",
    "rejected": "not run: a person rejected it",
    "unanswered": "nobody answered",
}


def accepted(task: ev.TaskAccepted, exchange: str | None = None) -> None:
    """Sends the span for accepting a task. `exchange` is given if the task came over AMQP."""
    if (root := spans.root(task)) is None:
        return
    span = root.child("accept", {})
    if exchange:
        reply_to = task.reply_to
        attributes: spans.Attributes = {
            "messaging.system": "rabbitmq",
            "messaging.operation.type": "process",
            "messaging.operation.name": "process",
            "messaging.destination.name": exchange,
            "messaging.message.conversation_id": reply_to.correlation_id if reply_to else None,
        }
        span = root.child(f"process {exchange}", attributes, "CONSUMER")
    _backdate_and_end(span, task.at)


def claimed(task: TaskState, since: Instant, expired_leases: int) -> None:
    """Sends the span for a task's wait before its claim, and spans for calls that lost a worker.

    `since` is the time of the task's last event, so the wait covers back-off, quotas and queueing.
    """
    if (root := spans.current()) is None:
        return
    if not task.request_event:
        _backdate_and_end(root.child("wait", {"handrail.lapsed_leases": expired_leases}), since)
    if not expired_leases:
        return
    for call in task.calls.values():
        if call.phase == "running" and call.started:  # The lost worker never sent the call's span.
            span = steps.call_span(root, task, call)
            span.fail("worker_lost", "its worker was lost")
            _backdate_and_end(span, call.started.at)


def committed(
    flow: Flow, before: TaskState, after: TaskState, events: Sequence[ev.AnyEvent]
) -> None:
    """Sends each span that ends with one of `events`, and logs the task's failure if it failed."""
    finished = None if before.finished else after.finished
    if finished and finished.ending.error and finished.ending.status == "failed":
        _log_failure(after.accepted, finished.ending.error)
    if (root := spans.root(after.accepted)) is None:
        return
    for event in events:
        if isinstance(event, ev.Intervened):
            _send_intervention_span(root, event)
        elif isinstance(event, ev.CallAbandoned) and event.cause in _NOT_RUN_MESSAGES:
            span = steps.call_span(root, after, after.calls[event.call])
            content.fail(span, after, event.error, event.cause, _NOT_RUN_MESSAGES[event.cause])
            _backdate_and_end(span, event.at)
    if before.request_event and before.request_event != after.request_event:
        _send_request_span(root, before.request_event, events)
    if finished:
        _send_root_span(root, flow, after, finished)


def _send_intervention_span(root: Span, event: ev.Intervened) -> None:
    attributes: spans.Attributes = {
        "handrail.intervention.channel": event.channel,
        "handrail.intervention.decision": event.message.get("decision"),
        "handrail.intervention.by": event.by if event.applied else None,
    }
    span = root.child(f"intervention {event.message.get('intervention_type')}", attributes)
    if not event.applied:
        span.fail(event.reason or "refused", f"refused: {event.reason}")
    _backdate_and_end(span, event.at)


def _send_request_span(root: Span, opened: ev.RequestOpened, events: Sequence[ev.AnyEvent]) -> None:
    request = opened.request
    span = root.child(f"wait for {request.kind}", {"handrail.request.tool": request.tool})
    if any(isinstance(event, ev.RequestExpired) for event in events):
        span.fail("expired", "nobody answered in time")
    _backdate_and_end(span, opened.at)


def _send_root_span(root: Span, flow: Flow, task: TaskState, finished: ev.TaskFinished) -> None:
    accepted_event = task.accepted
    ending = finished.ending
    operation = "invoke_workflow" if flow.version else "invoke_agent"
    root.name = f"{operation} {accepted_event.agent}"
    root.attributes = {
        "gen_ai.operation.name": operation,
        f"gen_ai.{operation.removeprefix('invoke_')}.name": accepted_event.agent,
        "gen_ai.conversation.id": accepted_event.conversation,
        "handrail.status": ending.status,
        "handrail.outcome": ending.outcome,
        "handrail.step": task.visit.step,
        "handrail.not_undone": len(finished.not_undone),
    }
    if ending.error:
        message = f"{ending.error.reason} in step {task.visit.step}"
        root.fail(ending.error.reason, message)
    if content.shows_text(task):
        content.capture(
            root, task, {"handrail.input": accepted_event.state, "handrail.output": ending.output}
        )
    _backdate_and_end(root, accepted_event.at)


def _backdate_and_end(span: Span, start: Instant) -> None:
    # Redis's clock may be ahead of this machine's, and a span must not start after it ends.
    span.start_ns = min(span.start_ns, start * _NANOS_PER_MILLI)
    span.end()


def _log_failure(task: ev.TaskAccepted, error: ev.Problem) -> None:
    ids = {"tenant": task.tenant, "task_id": task.task_id, "trace_id": trace_id(task)}
    log.warning("a task failed: %s", error.reason, extra={"event": "task_failed", **ids})
