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

from handrail.core import messages as m
from handrail.core.events import AnyEvent
from handrail.core.values import JsonObject
from handrail.sdk.functions import WithoutTitles

_MODELS: list[type[BaseModel]] = [
    m.TaskMessage,
    m.Intervention,
    m.Answer,
    m.TaskView,
    m.TaskPage,
    m.Verdict,
    m.RejectedTask,
    m.HttpProblem,
]
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
_WAIT = "Seconds to wait for the task to end or need a person."


def generate() -> dict[str, str]:
    """File contents by path."""
    documents = {_path(model): _DIALECT | _schema(model) for model in _MODELS}
    documents["schemas/event.json"] = _DIALECT | msgspec.json.schema(AnyEvent)
    documents |= {"openapi.json": _openapi(), "asyncapi.json": _asyncapi()}
    return {path: json.dumps(document, indent=2) + "\n" for path, document in documents.items()}


def _schema(model: type[BaseModel]) -> JsonObject:
    mode: JsonSchemaMode = "validation" if issubclass(model, m.Incoming) else "serialization"
    return model.model_json_schema(mode=mode, schema_generator=WithoutTitles)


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
    responses: JsonObject,
    body: type[BaseModel] | None = None,
) -> JsonObject:
    problem = _content("Any other error.", m.HttpProblem, "application/problem+json")
    operation = {"operationId": name, "summary": summary, "parameters": parameters}
    request = {"requestBody": _content("At most 1 MiB.", body) | {"required": True}} if body else {}
    return operation | request | {"responses": responses | {"default": problem}}


def _openapi() -> JsonObject:
    task_id = _parameter("task_id", "path", "Percent-encoded.", type="string")
    wait = _parameter("wait", "query", _WAIT, type="number", minimum=0, maximum=3600)
    key = _parameter("Idempotency-Key", "header", "Makes a resend harmless.", type="string")
    paging = [
        _parameter("status", "query", "Only tasks in this status.", enum=list(m.STATUSES)),
        _parameter("limit", "query", "50 by default.", type="integer", minimum=1, maximum=500),
        _parameter("cursor", "query", "`next` of the page before.", type="string"),
    ]
    resume = [
        _parameter("after", "query", "Only events after this `seq`.", type="integer", minimum=0),
        _parameter("Last-Event-ID", "header", "The same as `after`.", type="integer", minimum=0),
    ]
    submitted = {
        "200": _content("With `wait`: the task has ended or needs a person.", m.TaskView),
        "202": _content("The task is accepted.", m.TaskView),
    }
    refused = dict.fromkeys(("403", "404", "409", "410", "422"), _content("Refused.", m.Verdict))
    verdicts = {"200": _content("Applied.", m.Verdict)} | refused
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
    page, task = _content("Tasks.", m.TaskPage), _content("The task.", m.TaskView)
    return {
        "openapi": "3.1.0",
        "info": _info(),
        "servers": [{"url": "http://127.0.0.1:7400", "description": "Intake"}],
        "security": [{"key": []}],
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "paths": {
            "/v1/tasks": {
                "post": _operation(
                    "submit", "Submit a task", [wait, key], submitted, m.TaskMessage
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
                    "answer", "Answer a question", [task_id, key], verdicts, m.Answer
                )
            },
            "/v1/tasks/{task_id}/interventions": {
                "servers": [{"url": "http://127.0.0.1:7401", "description": "Intervention"}],
                "post": _operation(
                    "intervene", "Steer a task", [task_id, key], verdicts, m.Intervention
                ),
            },
        },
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
            "tasks": _channel("handrail.tasks", "Takes any routing key.", m.TaskMessage),
            "interventions": _channel(
                "handrail.interventions", "Takes any routing key.", m.Intervention
            ),
            "events": _channel("handrail.events", events, m.TaskView),
            "results": _channel(None, replies, m.TaskView, m.RejectedTask),
            "verdicts": _channel(None, replies, m.Verdict),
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
