"""Builds the view of a task, which is the masked summary that callers get."""

from collections.abc import Callable
from datetime import datetime

from msgspec.structs import asdict

from handrail.api.responses import Error, NotUndone, RequestView, Status, TaskView, WaitingFor
from handrail.api.typed_input import result_schema
from handrail.core.approvals import changes
from handrail.core.masking import Mask
from handrail.core.model import events as ev
from handrail.core.model.commands import Wait
from handrail.core.model.flow import Flow
from handrail.core.model.state import TaskState
from handrail.core.traces import trace_id
from handrail.util.time import Instant, to_datetime

_MASKED_PARTS = {"output", "error", "requests", "waiting_for", "not_undone", "labels", "metadata"}


def view(
    task: TaskState,
    status: Status,
    wait: Wait | None = None,
    flow: Flow | None = None,
    mask_of: Callable[[TaskState], Mask] = Mask.of,
) -> TaskView:
    """Builds a task's masked view. If `flow` is given, a request includes its result's schema."""
    accepted = task.accepted
    finished = task.finished
    ending = finished.ending if finished else None
    waiting_for = None
    if wait and wait.reason:
        waiting_for = WaitingFor(reason=wait.reason, until=_optional_datetime(wait.until))
    unmasked = TaskView(
        task_id=accepted.task_id,
        tenant=accepted.tenant,
        agent=accepted.agent,
        status=status,
        step=task.visit.step,
        output=ending.output if ending else None,
        outcome=ending.outcome if ending else None,
        partial=bool(ending and ending.error and ending.status == "succeeded"),
        error=Error(**asdict(ending.error)) if ending and ending.error else None,
        requests=[_request_view(task, task.request, flow)] if task.request else [],
        waiting_for=waiting_for,
        not_undone=[NotUndone(**asdict(left)) for left in finished.not_undone] if finished else [],
        dry_run=accepted.dry_run,
        labels=accepted.labels,
        metadata=accepted.metadata,
        trace_id=trace_id(accepted),
        created_at=to_datetime(accepted.at),
        finished_at=_optional_datetime(finished.at if finished else None),
    )
    # A mask takes time to build, so it is skipped if the parts to be masked are all empty, as they
    # are in most views of a running task.
    needs_mask = accepted.sensitive and any(getattr(unmasked, part) for part in _MASKED_PARTS)
    return masked_view(unmasked, mask_of(task)) if needs_mask else unmasked


def masked_view(unmasked: TaskView, mask: Mask) -> TaskView:
    parts = unmasked.model_dump(include=_MASKED_PARTS)
    return TaskView.model_validate(dict(unmasked) | mask.hide(parts))


def _request_view(task: TaskState, request: ev.Request, flow: Flow | None) -> RequestView:
    takes_result = request.kind != "approval"
    return RequestView(
        request_id=request.id,
        kind=request.kind,
        tool=request.tool,
        arguments=request.arguments,
        expires_at=_optional_datetime(request.expires_at),
        step=task.visit.step,
        text="\n".join(filter(None, [*changes.votes_to_skip(task, request), request.text])) or None,
        decisions=list(request.decisions),
        approvers=list(request.approvers),
        required=request.required,
        approved_by=list(task.calls[request.call].approved_by) if request.call else [],
        undelivered=task.undelivered,
        result_schema=result_schema(flow, task, request) if flow and takes_result else None,
    )


def _optional_datetime(instant: Instant | None) -> datetime | None:
    return None if instant is None else to_datetime(instant)
