"""Generates the JSON Schema, OpenAPI and AsyncAPI files in `contracts/` from the API's types.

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
    admin.EraseOrder,
    admin.BulkOrder,
    admin.BulkAbort,
    admin.ForkOrder,
    admin.PauseOrder,
    admin.RejectedOrder,
    admin.Explanation,
    admin.Outcomes,
    admin.Pauses,
    admin.RejectedMessages,
    admin.AuditPage,
    admin.Erased,
    Overview,
]
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_INTERVENTION_SERVER = {
    "servers": [{"url": "http://127.0.0.1:7401", "description": "Intervention"}]
}
_PROBLEM_MEDIA_TYPE = "application/problem+json"
_WAIT_DESCRIPTION = "Seconds to wait for the task to end or need a person."


def generate() -> dict[str, str]:
    """Returns the text of each contract file, by its relative path."""
    documents = {_path(model): _DIALECT | _schema(model) for model in _MODELS}
    documents["schemas/event.json"] = _DIALECT | _event_schema()
    documents |= {"openapi.json": _openapi(), "asyncapi.json": _asyncapi()}
    return {path: json.dumps(document, indent=2) + "\n" for path, document in documents.items()}


def _schema(model: type[BaseModel]) -> JsonObject:
    mode: JsonSchemaMode = "validation" if issubclass(model, messages.Incoming) else "serialization"
    return model.model_json_schema(mode=mode, schema_generator=WithoutTitles)


def _event_schema() -> JsonObject:
    """Returns the schema of events as callers get them: with `seq`, and open to new fields."""
    schema = msgspec.json.schema(AnyEvent)
    for definition in schema["$defs"].values():
        definition.pop("additionalProperties", None)
    return schema | {"properties": {"seq": {"type": "integer", "minimum": 1}}}


def _path(model: type[BaseModel]) -> str:
    return f"schemas/{to_snake(model.__name__)}.json"


def _info() -> JsonObject:
    return {"title": "Handrail", "version": version("handrail")}


def _content(
    description: str, model: type[BaseModel], kind: str = "application/json"
) -> JsonObject:
    return {"description": description, "content": {kind: {"schema": {"$ref": _path(model)}}}}


def _parameter(name: str, location: str, description: str, **schema: object) -> JsonObject:
    required = location == "path"
    return {
        "name": name,
        "in": location,
        "description": description,
        "required": required,
        "schema": schema,
    }


def _operation(
    name: str,
    summary: str,
    parameters: list[JsonObject],
    replies: JsonObject,
    body: type[BaseModel] | None = None,
) -> JsonObject:
    problem = _content("Any other error.", responses.HttpProblem, _PROBLEM_MEDIA_TYPE)
    operation = {"operationId": name, "summary": summary, "parameters": parameters}
    request = {"requestBody": _content("At most 1 MiB.", body) | {"required": True}} if body else {}
    throttled = _content(
        "Too many wrong keys, or a full queue.", responses.HttpProblem, _PROBLEM_MEDIA_TYPE
    )
    throttled["headers"] = {"Retry-After": {"schema": {"type": "integer", "minimum": 1}}}
    return operation | request | {"responses": replies | {"429": throttled, "default": problem}}


def _openapi() -> JsonObject:
    task_id = _parameter("task_id", "path", "Percent-encoded.", type="string")
    wait = _parameter("wait", "query", _WAIT_DESCRIPTION, type="number", minimum=0, maximum=3600)
    key = _parameter("Idempotency-Key", "header", "Makes a resend harmless.", type="string")
    trace = _parameter("traceparent", "header", "The W3C trace to continue.", type="string")
    timestamp = {"type": "string", "format": "date-time"}
    search = [
        _parameter("status", "query", "Only tasks in this status.", enum=list(responses.STATUSES)),
        _parameter("agent", "query", "Only this agent's or workflow's.", type="string"),
        _parameter("label", "query", "Each is key=value.", type="array", items={"type": "string"}),
        _parameter("since", "query", "Accepted at this time or later.", **timestamp),
        _parameter("until", "query", "Accepted before this time.", **timestamp),
        _parameter("needs_person", "query", "Only tasks with an open request.", type="boolean"),
    ]
    cursor = _parameter("cursor", "query", "The previous page's `next`.", type="string")
    limit = _parameter("limit", "query", "50 by default.", type="integer", minimum=1, maximum=500)
    paging = [*search, limit, cursor]
    resume = [
        _parameter("after", "query", "Only events after this `seq`.", type="integer", minimum=0),
        _parameter("Last-Event-ID", "header", "The same as `after`.", type="integer", minimum=0),
    ]
    submitted = {
        "200": _content("With `wait`: the task has ended or needs a person.", responses.TaskView),
        "202": _content("The task is accepted.", responses.TaskView),
        "503": _content(
            "Redis is down or full. Send it again.", responses.HttpProblem, _PROBLEM_MEDIA_TYPE
        ),
    }
    refusal = _content("Refused.", responses.Verdict)
    refusal["content"] |= _content("", responses.HttpProblem, _PROBLEM_MEDIA_TYPE)["content"]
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
    prompts = {"description": "Per turn: its model, messages, tools and schema. For operators."}
    page = _content("Tasks.", responses.TaskPage)
    task = _content("The task.", responses.TaskView)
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
                "get": _operation("prompts", "Read what the model saw", [task_id], {"200": prompts})
            },
            "/v1/tasks/{task_id}/answers": {
                "post": _operation(
                    "answer", "Answer a question", [task_id, key], verdicts, messages.Answer
                )
            },
            "/v1/tasks/{task_id}/interventions": {
                **_INTERVENTION_SERVER,
                "post": _operation(
                    "intervene", "Intervene", [task_id, key], verdicts, messages.Intervention
                ),
            },
            "/v1/channels/{name}": _INTERVENTION_SERVER | _callback_operations(),
            **_admin_paths(task_id, [*search, cursor]),
        },
    }


def _admin_paths(task_id: JsonObject, search: list[JsonObject]) -> JsonObject:
    """Returns the paths of operators' commands. A command with a body is a POST, others a GET."""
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
        ("resend", "rejected/resend", "Resend messages", admin.RejectedOrder, admin.Outcomes),
        ("discard", "rejected/discard", "Delete messages", admin.RejectedOrder, admin.Outcomes),
        ("audit", "audit", "Read the audit log", None, admin.AuditPage),
    ]
    paths = {}
    for name, path, summary, body, answer in commands:
        parameters = [task_id] if path.startswith(task) else []
        if name == "audit":
            parameters = search
        replies = {"202" if name == "fork" else "200": _content("Done.", answer)}
        operation = _operation(name, summary, parameters, replies, body)
        paths[f"/v1/{path}"] = _INTERVENTION_SERVER | {"post" if body else "get": operation}
    return paths


def _callback_operations() -> JsonObject:
    """Returns the operations that chat services call."""
    name = _parameter("name", "path", "A channel of the configuration.", type="string")
    answer = {"200": {"description": "In the platform's own format."}}
    summaries = {
        "get": ("verifyChannel", "Answer a chat platform's check of the callback URL"),
        "post": ("channelCallback", "Take a chat platform's callback, which the platform signs"),
    }
    other = {"default": {"description": "No such channel, or the signature is not its own."}}
    return {
        method: _operation(*description, [name], {}) | {"responses": answer | other, "security": []}
        for method, description in summaries.items()
    }


def _channel(address: str | None, description: str, *models: type[BaseModel]) -> JsonObject:
    messages = {model.__name__: {"payload": {"$ref": _path(model)}} for model in models}
    channel: JsonObject = {"address": address, "description": description, "messages": messages}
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
    """Writes the files. With `check`, only returns an error message if any is out of date."""
    wanted = {directory / path: text for path, text in generate().items()}
    existing = {path: path.read_text() for path in directory.rglob("*.json")}
    outdated = sorted(path for path in wanted | existing if wanted.get(path) != existing.get(path))
    if check and outdated:
        return f"out of date: {', '.join(map(str, outdated))}; run this again without --check"
    for path in outdated:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if path in wanted:
            path.write_text(wanted[path])
    return None


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), "--check" in sys.argv[2:]))
