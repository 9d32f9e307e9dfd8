"""Generates `contracts/` from the models.

Usage: python -m handrail.contracts DIRECTORY [--check]
"""

import json
import sys
from importlib.metadata import version
from pathlib import Path

import msgspec
from pydantic import BaseModel
from pydantic.alias_generators import to_snake
from pydantic.json_schema import JsonSchemaMode

from handrail.api import admin, messages, responses
from handrail.api.overview import Overview
from handrail.core.model.events import AnyEvent
from handrail.sdk.functions import WithoutTitles
from handrail.util.json import JsonObject

_MODELS: list[type[BaseModel]] = [
    messages.TaskMessage,
    messages.Intervention,
    messages.Answer,
    responses.TaskView,
    responses.TaskPage,
    responses.Verdict,
    responses.RejectedTask,
    responses.HttpProblem,
    *(
        admin.EraseOrder,
        admin.BulkOrder,
        admin.BulkAbort,
        admin.ForkOrder,
        admin.PauseOrder,
        admin.RejectedOrder,
    ),
    *(
        admin.Explanation,
        admin.Outcomes,
        admin.Pauses,
        admin.RejectedMessages,
        admin.AuditPage,
        admin.Erased,
    ),
    Overview,
]
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_INTERVENTION = {"servers": [{"url": "http://127.0.0.1:7401", "description": "Intervention"}]}
_PROBLEM = "application/problem+json"
_WAIT = "Seconds to wait for the task to end or need a person."


def generate() -> dict[str, str]:
    """File contents by path."""
    documents = {_path(model): _DIALECT | _schema(model) for model in _MODELS}
    documents["schemas/event.json"] = _DIALECT | _event_schema()
    documents |= {"openapi.json": _openapi(), "asyncapi.json": _asyncapi()}
    return {path: json.dumps(document, indent=2) + "\n" for path, document in documents.items()}


def _schema(model: type[BaseModel]) -> JsonObject:
    mode: JsonSchemaMode = "validation" if issubclass(model, messages.Incoming) else "serialization"
    return model.model_json_schema(mode=mode, schema_generator=WithoutTitles)


def _event_schema() -> JsonObject:
    """As callers get them: numbered, and open to the fields of later releases."""
    schema = msgspec.json.schema(AnyEvent)
    for definition in schema["$defs"].values():
        definition.pop("additionalProperties", None)
    return schema | {"properties": {"seq": {"type": "integer", "minimum": 1}}}


def _path(model: type[BaseModel]) -> str:
    return f"schemas/{to_snake(model.__name__)}.json"


def _info() -> JsonObject:
    return {"title": "Handrail", "version": version("handrail")}


def _content(about: str, model: type[BaseModel], kind: str = "application/json") -> JsonObject:
    return {"description": about, "content": {kind: {"schema": {"$ref": _path(model)}}}}


def _parameter(name: str, place: str, about: str, **schema: object) -> JsonObject:
    required = place == "path"
    return {"name": name, "in": place, "description": about, "required": required, "schema": schema}


def _operation(
    name: str,
    summary: str,
    parameters: list[JsonObject],
    replies: JsonObject,
    body: type[BaseModel] | None = None,
) -> JsonObject:
    problem = _content("Any other error.", responses.HttpProblem, _PROBLEM)
    operation = {"operationId": name, "summary": summary, "parameters": parameters}
    request = {"requestBody": _content("At most 1 MiB.", body) | {"required": True}} if body else {}
    throttled = _content("Too many wrong keys, or a full queue.", responses.HttpProblem, _PROBLEM)
    throttled["headers"] = {"Retry-After": {"schema": {"type": "integer", "minimum": 1}}}
    return operation | request | {"responses": replies | {"429": throttled, "default": problem}}


def _openapi() -> JsonObject:
    task_id = _parameter("task_id", "path", "Percent-encoded.", type="string")
    wait = _parameter("wait", "query", _WAIT, type="number", minimum=0, maximum=3600)
    key = _parameter("Idempotency-Key", "header", "Makes a resend harmless.", type="string")
    trace = _parameter("traceparent", "header", "The W3C trace to continue.", type="string")
    moment = {"type": "string", "format": "date-time"}
    search = [
        _parameter("status", "query", "Only tasks in this status.", enum=list(responses.STATUSES)),
        _parameter("agent", "query", "Only this agent's or workflow's.", type="string"),
        _parameter("label", "query", "Each is key=value.", type="array", items={"type": "string"}),
        _parameter("since", "query", "Accepted at this time or later.", **moment),
        _parameter("until", "query", "Accepted before this time.", **moment),
        _parameter("needs_person", "query", "Only tasks with an open request.", type="boolean"),
    ]
    cursor = _parameter("cursor", "query", "`next` of the page before.", type="string")
    limit = _parameter("limit", "query", "50 by default.", type="integer", minimum=1, maximum=500)
    paging = [*search, limit, cursor]
    resume = [
        _parameter("after", "query", "Only events after this `seq`.", type="integer", minimum=0),
        _parameter("Last-Event-ID", "header", "The same as `after`.", type="integer", minimum=0),
    ]
    submitted = {
        "200": _content("With `wait`: the task has ended or needs a person.", responses.TaskView),
        "202": _content("The task is accepted.", responses.TaskView),
        "503": _content("Redis is down or full. Send it again.", responses.HttpProblem, _PROBLEM),
    }
    refusal = _content("Refused.", responses.Verdict)
    refusal["content"] |= _content("", responses.HttpProblem, _PROBLEM)["content"]
    refused = dict.fromkeys(("403", "404", "409", "410", "422"), refusal)
    verdicts = {"200": _content("Applied.", responses.Verdict)} | refused
    journal = {
        "description": "The events, each with its `seq`. A stream ends with `task_finished`.",
        "content": {
            "application/json": {
                "schema": {"type": "array", "items": {"$ref": "schemas/event.json"}}
            },
            "text/event-stream": {"schema": {"type": "string"}},
        },
    }
    seen = {"description": "Per turn: its model, messages, tools and schema. For operators."}
    page, task = _content("Tasks.", responses.TaskPage), _content("The task.", responses.TaskView)
    return {
        "openapi": "3.1.0",
        "info": _info(),
        "servers": [{"url": "http://127.0.0.1:7400", "description": "Intake"}],
        "security": [{"key": []}],
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "paths": {
            "/v1/tasks": {
                "post": _operation(
                    "submit", "Submit a task", [wait, key, trace], submitted, messages.TaskMessage
                ),
                "get": _operation("list", "List tasks, newest first", paging, {"200": page}),
            },
            "/v1/tasks/{task_id}": {
                "get": _operation("show", "Read a task", [task_id, wait], {"200": task})
            },
            "/v1/tasks/{task_id}/events": {
                "get": _operation(
                    "events", "Read the journal", [task_id, *resume], {"200": journal}
                )
            },
            "/v1/tasks/{task_id}/prompts": {
                "get": _operation("prompts", "Read what the model saw", [task_id], {"200": seen})
            },
            "/v1/tasks/{task_id}/answers": {
                "post": _operation(
                    "answer", "Answer a question", [task_id, key], verdicts, messages.Answer
                )
            },
            "/v1/tasks/{task_id}/interventions": {
                **_INTERVENTION,
                "post": _operation(
                    "intervene", "Steer a task", [task_id, key], verdicts, messages.Intervention
                ),
            },
            "/v1/channels/{name}": _INTERVENTION | _callbacks(),
            **_commands(task_id, [*search, cursor]),
        },
    }


def _commands(task_id: JsonObject, search: list[JsonObject]) -> JsonObject:
    """Operators' commands. Those with a body are posted."""
    task = "tasks/{task_id}"
    commands: list[tuple[str, str, str, type[BaseModel] | None, type[BaseModel]]] = [
        ("overview", "overview", "Read the fleet's figures", None, Overview),
        ("explain", f"{task}/explanation", "Say why a task is not moving", None, admin.Explanation),
        (
            "fork",
            f"{task}/forks",
            "Run a task again from a step",
            admin.ForkOrder,
            responses.TaskView,
        ),
        (
            "erase",
            f"{task}/erasure",
            "Delete a task that has ended",
            admin.EraseOrder,
            admin.Erased,
        ),
        ("retry", "bulk/retry", "Try failed tasks again", admin.BulkOrder, admin.Outcomes),
        ("abortAll", "bulk/abort", "Stop tasks", admin.BulkAbort, admin.Outcomes),
        ("pauses", "pauses", "List what is paused", None, admin.Pauses),
        ("pause", "pause", "Pause an agent or the tenant", admin.PauseOrder, admin.Pauses),
        ("resume", "resume", "Lift a pause", admin.PauseOrder, admin.Pauses),
        ("rejected", "rejected", "List rejected messages", None, admin.RejectedMessages),
        ("resend", "rejected/resend", "Judge them again", admin.RejectedOrder, admin.Outcomes),
        ("discard", "rejected/discard", "Delete them", admin.RejectedOrder, admin.Outcomes),
        ("audit", "audit", "Read the audit trail", None, admin.AuditPage),
    ]
    paths = {}
    for name, path, summary, body, answer in commands:
        parameters = [task_id] if path.startswith(task) else search if name == "audit" else []
        replies = {"202" if name == "fork" else "200": _content("Done.", answer)}
        operation = _operation(name, summary, parameters, replies, body)
        paths[f"/v1/{path}"] = _INTERVENTION | {"post" if body else "get": operation}
    return paths


def _callbacks() -> JsonObject:
    name = _parameter("name", "path", "A channel of the configuration.", type="string")
    answer = {"200": {"description": "In the platform's own format."}}
    summaries = {
        "get": ("verifyChannel", "Answer a chat platform's check of the callback URL"),
        "post": ("channelCallback", "Take a chat platform's callback, which the platform signs"),
    }
    other = {"default": {"description": "No such channel, or the signature is not its own."}}
    return {
        method: _operation(*about, [name], {}) | {"responses": answer | other, "security": []}
        for method, about in summaries.items()
    }


def _channel(address: str | None, about: str, *models: type[BaseModel]) -> JsonObject:
    messages = {model.__name__: {"payload": {"$ref": _path(model)}} for model in models}
    channel: JsonObject = {"address": address, "description": about, "messages": messages}
    if address:
        exchange = {"name": address, "type": "topic", "durable": True}
        channel["bindings"] = {"amqp": {"is": "routingKey", "exchange": exchange}}
    return channel


def _asyncapi() -> JsonObject:
    def channel(name: str) -> JsonObject:
        return {"channel": {"$ref": f"#/channels/{name}"}}

    replies = "The queue named by the message's `reply_to`. Replies echo `correlation_id`."
    events = (
        "A task's view when it ends or needs a person, under `<tenant>.<agent>.<status>`. "
        "A message may come again, under the same `message_id`."
    )
    return {
        "asyncapi": "3.0.0",
        "info": _info() | {"description": "`handrail` in a name stands for the namespace."},
        "defaultContentType": "application/json",
        "channels": {
            "tasks": _channel("handrail.tasks", "Takes any routing key.", messages.TaskMessage),
            "interventions": _channel(
                "handrail.interventions", "Takes any routing key.", messages.Intervention
            ),
            "events": _channel("handrail.events", events, responses.TaskView),
            "results": _channel(None, replies, responses.TaskView, responses.RejectedTask),
            "verdicts": _channel(None, replies, responses.Verdict),
        },
        "operations": {
            "takeTask": {"action": "receive", **channel("tasks"), "reply": channel("results")},
            "judge": {
                "action": "receive",
                **channel("interventions"),
                "reply": channel("verdicts"),
            },
            "announce": {"action": "send", **channel("events")},
        },
    }


def main(directory: Path, check: bool) -> str | None:
    """Writes the files, or with `check` says which of them have drifted."""
    wanted = {directory / path: text for path, text in generate().items()}
    present = {path: path.read_text() for path in directory.rglob("*.json")}
    drifted = sorted(path for path in wanted | present if wanted.get(path) != present.get(path))
    if check and drifted:
        return f"out of date: {', '.join(map(str, drifted))}; run this again without --check"
    for path in drifted:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if path in wanted:
            path.write_text(wanted[path])
    return None


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), "--check" in sys.argv[2:]))
