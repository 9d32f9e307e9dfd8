"""Describes the HTTP requests that submit, read and intervene in tasks.

The functions that return an `Operation` become methods of `Client` and `AsyncClient`, and their
docstrings describe those methods. Each HTTP request that changes something carries an id, so a
client can safely send it again.
"""

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Generic, Literal, TypedDict, TypeVar, Unpack
from urllib.parse import quote

from pydantic_core import from_json, to_jsonable_python

from handrail.api.lenient_input import describe_unknown
from handrail.api.responses import Status, TaskPage, TaskView, Verdict
from handrail.core.model.events import Decision
from handrail.util.json import Json, JsonObject

T = TypeVar("T")


@dataclass(frozen=True)
class Operation(Generic[T]):
    """Describes one HTTP request, and how to parse its response. Without a body it is a GET."""

    path: str
    parse: Callable[[bytes], T]
    body: JsonObject | None = None
    query: JsonObject = field(default_factory=dict)
    service: Literal["intake", "intervention"] = "intake"


class Envelope(TypedDict, total=False):
    """Lists the optional arguments that every intervention takes."""

    request_id: str | None
    """The request that you looked at. Naming it keeps your decision from applying to a newer one.
    """
    comment: str | None
    intervention_id: str | None
    expires_at: datetime | None
    approver_id: str | None
    """The operator to act as, if the key belongs to a system or to `handrail dev`."""
    metadata: Mapping[str, Json] | None
    """Your own data, which is journalled with the message."""


class Search(TypedDict, total=False):
    """Lists the conditions by which tasks can be filtered."""

    agent: str | None
    labels: Mapping[str, str]
    since: datetime | None
    until: datetime | None
    needs_person: bool


def submit(
    agent: str,
    input: str | Mapping[str, Json],
    *,
    task_id: str | None = None,
    wait: float = 0,
    context: Mapping[str, Json] | None = None,
    requester: str | None = None,
    conversation_id: str | None = None,
    priority: int = 0,
    start_at: datetime | None = None,
    webhook: str | None = None,
    dry_run: bool = False,
    labels: Mapping[str, str] | None = None,
    metadata: Mapping[str, Json] | None = None,
    traceparent: str | None = None,
) -> Operation[TaskView]:
    """Submits a task, and waits up to `wait` seconds for it to end or need a person.

    `context` maps the name of each source of business data to its data. `metadata` is your own
    data, which comes back in the view and which neither the model nor a tool sees.
    """
    if task_id == "":  # The server would generate an id, and a different one for each retry.
        raise ValueError("task_id must not be empty; leave it out to have one made")
    body = {
        "task_id": uuid.uuid4().hex if task_id is None else task_id,
        "agent": agent,
        "input": input,
        "context": [{"source": source, "data": data} for source, data in (context or {}).items()],
        "requester": requester,
        "conversation_id": conversation_id,
        "priority": priority,
        "start_at": start_at,
        "webhook": webhook,
        "dry_run": dry_run,
        "labels": labels,
        "metadata": metadata,
        "traceparent": traceparent,
    }
    return Operation("/v1/tasks", TaskView.model_validate_json, body, {"wait": wait})


def get(task_id: str, *, wait: float = 0) -> Operation[TaskView]:
    """Returns a task, after waiting up to `wait` seconds for it to end or need a person."""
    return Operation(task_path(task_id), TaskView.model_validate_json, query={"wait": wait})


def tasks(
    status: Status | None = None,
    *,
    limit: int = 50,
    cursor: str | None = None,
    **search: Unpack[Search],
) -> Operation[TaskPage]:
    """Returns a page of the tasks that meet every condition, newest first."""
    query = query_for(status, search) | {"limit": limit, "cursor": cursor}
    return Operation("/v1/tasks", TaskPage.model_validate_json, query=query)


def events(task_id: str) -> Operation[list[JsonObject]]:
    """Returns the task's journal so far."""
    return Operation(f"{task_path(task_id)}/events", from_json)


def prompts(task_id: str) -> Operation[list[JsonObject]]:
    """Returns what the model saw at each turn."""
    return Operation(f"{task_path(task_id)}/prompts", from_json)


def answer(
    task_id: str,
    answer: Json,
    *,
    request_id: str | None = None,
    metadata: Mapping[str, Json] | None = None,
) -> Operation[Verdict]:
    """Answers the task's question."""
    body = {
        "answer": answer,
        "request_id": request_id,
        "intervention_id": uuid.uuid4().hex,
        "metadata": metadata,
    }
    return Operation(f"{task_path(task_id)}/answers", Verdict.model_validate_json, body)


def confirm(
    task_id: str, decision: Decision, *, result: Json = None, **envelope: Unpack[Envelope]
) -> Operation[Verdict]:
    """Decides a request. With the decision `happened`, `result` is what the write returned."""
    return _intervene(task_id, "confirm", envelope, decision=decision, result=result)


def approve(task_id: str, **envelope: Unpack[Envelope]) -> Operation[Verdict]:
    return confirm(task_id, "approve", **envelope)


def reject(task_id: str, **envelope: Unpack[Envelope]) -> Operation[Verdict]:
    return confirm(task_id, "reject", **envelope)


def modify(
    task_id: str,
    new_params: Mapping[str, Json],
    *,
    target_step: str | None = None,
    approve: bool = False,
    **envelope: Unpack[Envelope],
) -> Operation[Verdict]:
    """Changes a step's values and runs it again, after undoing the effects that followed it."""
    decision = "approve" if approve else None
    return _intervene(
        task_id,
        "modify",
        envelope,
        new_params=new_params,
        target_step=target_step,
        decision=decision,
    )


def override(
    task_id: str,
    result: Json = None,
    *,
    target_step: str | None = None,
    next_step: str | None = None,
    **envelope: Unpack[Envelope],
) -> Operation[Verdict]:
    """Skips a step, and uses `result` as its result."""
    return _intervene(
        task_id, "override", envelope, result=result, target_step=target_step, next_step=next_step
    )


def abort(task_id: str, *, undo: bool = True, **envelope: Unpack[Envelope]) -> Operation[Verdict]:
    """Stops the task and, unless `undo` is False, undoes its effects."""
    return _intervene(task_id, "abort", envelope, undo=undo)


def query_for(status: Status | None, search: Search) -> JsonObject:
    """Returns a search as query parameters. Raises TypeError for an unknown condition."""
    if unknown := [name for name in search if name not in Search.__annotations__]:
        raise TypeError(describe_unknown("argument", unknown, Search.__annotations__))
    query: JsonObject = to_jsonable_python(search)
    labels = [f"{key}={value}" for key, value in query.pop("labels", {}).items()]
    return query | {"status": status, "label": labels}


def task_path(task_id: str) -> str:
    return f"/v1/tasks/{quote(task_id, safe='')}"


def _intervene(task_id: str, kind: str, envelope: Envelope, **fields: Json) -> Operation[Verdict]:
    body = {"intervention_type": kind, **envelope, **fields}
    body["intervention_id"] = envelope.get("intervention_id") or uuid.uuid4().hex
    path = f"{task_path(task_id)}/interventions"
    return Operation(path, Verdict.model_validate_json, body, service="intervention")
