"""Defines and parses the messages that other systems send. `contracts/` is generated from it."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from handrail.api import lenient_input
from handrail.api.lenient_input import Id, OptionalId, Timestamp
from handrail.api.responses import Verdict
from handrail.core.model.events import Decision
from handrail.util.errors import describe_errors
from handrail.util.json import (
    MAX_PAYLOAD_BYTES,
    Json,
    JsonObject,
    RepeatedKey,
    as_text,
    parse,
    parse_unambiguous,
)
from handrail.util.text import normalize, shorten


class Refusal(Exception):
    """Refuses a message, with a `reason` code for programs and a `detail` for people."""

    def __init__(self, reason: str, detail: str) -> None:
        self.reason = reason
        self.detail = shorten(detail, 1000)  # The detail may quote a long message.
        super().__init__(f"{reason}: {self.detail}")

    def verdict(self) -> Verdict:
        return Verdict(applied=False, reason=self.reason, detail=self.detail)


BAD_HEADER = "header "  # The prefix of a refusal's detail if a header caused the refusal.

# A sender that uses one struct for all messages sends these defaults even in messages that have no
# such field. These values change nothing, so they are not refused as unknown fields.
_HARMLESS_DEFAULTS = (("dryrun", False), ("priority", 0), ("undo", True))
# These fields mean something only in some types of intervention.
_TYPES_BY_FIELD = {
    "new_params": ("modify",),
    "next_step": ("override",),
    "undo": ("abort",),
    "target_step": ("confirm", "modify", "override"),
}
_TRACEPARENT = re.compile(
    r"(?!ff)(?:00(?=.{53}$)|(?!00)[0-9a-f]{2})"
    r"-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?:-[!-~]{0,200})?"
)


def valid_traceparent(value: object) -> str | None:
    """Returns the traceparent, or None if it is malformed, as W3C Trace Context requires."""
    text = value.strip(" \t") if isinstance(value, str) else ""
    return text if _TRACEPARENT.fullmatch(text) else None


def _labels_as_text(labels: object) -> object:
    if not isinstance(labels, dict):
        return labels
    return {
        key: as_text(value) if isinstance(value, int | float) else value
        for key, value in labels.items()
        if value is not None
    }


def _require_usable_in_filter(key: str) -> str:
    if "=" in key:
        raise ValueError("must not contain '='")
    return key


Text = Annotated[
    Annotated[str, Field(max_length=2000)] | None, BeforeValidator(lenient_input.empty_as_none)
]
AnyCase = BeforeValidator(lenient_input.lower_case)
Labels = Annotated[
    dict[
        Annotated[
            str, Field(min_length=1, max_length=64), AfterValidator(_require_usable_in_filter)
        ],
        Annotated[str, Field(max_length=256)],
    ],
    Field(max_length=16),
    BeforeValidator(_labels_as_text),
]


def read_object(body: bytes) -> JsonObject:
    """Parses a message's body. Raises Refusal."""
    if len(body) > MAX_PAYLOAD_BYTES:
        raise Refusal("too_large", f"a message may have at most {MAX_PAYLOAD_BYTES} bytes")
    try:
        data = parse_unambiguous(body)
    except RepeatedKey as error:
        raise Refusal("invalid", str(error)) from None
    except ValueError as error:
        raise Refusal("invalid", f"the body is not JSON in UTF-8: {error}") from None
    if not isinstance(data, dict):
        raise Refusal("invalid", "the body must be a JSON object")
    return data


def require_no_dry_run_header(headers: Mapping[str, object]) -> None:
    """Refuses an HTTP or AMQP header about a dry run, since ignoring it would run the writes."""
    for name, value in headers.items():
        text = str(value) if name.lower() == "prefer" else name
        if value is not None and lenient_input.DRY_RUN.search(text):
            detail = f"{BAD_HEADER}{shorten(name, 60)!r}: dry_run is read only from the body"
            raise Refusal("invalid", detail)


class Incoming(BaseModel, frozen=True, use_attribute_docstrings=True):
    """Serves as the base class of every message that callers send, and reads it leniently.

    Null means absent, `dryRun` means `dry_run`, and an unknown field with a value is refused.
    """

    _harmless_defaults: ClassVar[Collection[tuple[str, Json]]] = ()

    @model_validator(mode="before")
    @classmethod
    def _normalize_fields(cls, data: Any, info: ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        fields = cls.model_fields
        data = lenient_input.normalize_keys(data, *_spellings(cls))
        if data.keys() <= fields.keys():
            return data
        ignored = set(map(normalize, info.context or ()))
        unknown = [
            key
            for key, value in data.items()
            if key not in fields
            and lenient_input.has_value(value)
            and normalize(key) not in ignored
            and (normalize(key), value) not in cls._harmless_defaults
        ]
        if unknown:
            hint = "; your own data goes under metadata" if "metadata" in fields else ""
            raise ValueError(lenient_input.describe_unknown("field", unknown, fields) + hint)
        return {key: value for key, value in data.items() if key in fields}

    @classmethod
    def read(cls, body: bytes, ignored: Iterable[str] = (), **defaults: str) -> Self:
        """Parses and validates a message, with `defaults` for unset fields. Raises Refusal."""
        message = cls.from_object(read_object(body), ignored)
        unset = {name: value for name, value in defaults.items() if not getattr(message, name)}
        return message.model_copy(update=unset) if unset else message

    @classmethod
    def from_object(cls, data: JsonObject, ignored: Iterable[str] = ()) -> Self:
        """Validates a message, dropping the unknown fields that `ignored` names. Raises Refusal."""
        try:
            return cls.model_validate(data, context=tuple(ignored))
        except ValidationError as error:
            raise Refusal("invalid", "; ".join(describe_errors(error))) from None


@cache
def _spellings(model: type[BaseModel]) -> tuple[dict[str, str], set[str]]:
    """Returns a map from each accepted spelling to its field, and the required fields' names."""
    names: dict[str, str] = {}
    for name, field in model.model_fields.items():
        aliases = getattr(field.validation_alias, "choices", [name])
        names |= dict.fromkeys([*aliases, *map(normalize, aliases)], name)
    return names, {name for name, field in model.model_fields.items() if field.is_required()}


class BusinessContext(Incoming, frozen=True):
    """Holds background data for a task, together with its source."""

    source: str
    """The system that the data came from."""
    data: Json


class TaskMessage(Incoming, frozen=True):
    """Submits a task to an agent or workflow."""

    _harmless_defaults = _HARMLESS_DEFAULTS

    task_id: Annotated[OptionalId, BeforeValidator(lenient_input.refuse_zero_id)] = None
    """The caller's idempotency key. If it is left out, Handrail generates an id."""
    tenant: OptionalId = None
    """May be left out over HTTP, or if there is only one tenant."""
    agent: Id
    """The name of an agent or workflow."""
    input: Annotated[Json, Field(json_schema_extra={"type": ["string", "object"]})]
    context: Annotated[list[BusinessContext], Field(fail_fast=True)] = []
    """Data that the model and tools are shown, with its source."""
    requester: OptionalId = None
    """The person the task is for, whom an approval can name as `requester`."""
    conversation_id: OptionalId = None
    """An agent's tasks with the same id run in order, and see the earlier inputs and answers."""
    priority: Annotated[int, Field(ge=-9, le=9)] = 0
    """Within a tenant, tasks with a higher priority run first."""
    start_at: Timestamp = None
    webhook: Text = None
    """A URL for the result, which the tenant's configuration must allow."""
    dry_run: bool = False
    """If true, writes are recorded but not performed."""
    labels: Labels = {}
    """Names and values to find the task by."""
    metadata: JsonObject = {}
    """The caller's own data. Handrail returns it in the task's view, and does not act on it."""
    traceparent: Annotated[str | None, BeforeValidator(valid_traceparent)] = None
    """The caller's W3C trace context. A malformed one is ignored."""

    @model_validator(mode="after")
    def _require_input(self) -> Self:
        if not isinstance(self.input, str | dict) or self.input == "":
            raise ValueError("input: must be text or an object, and not empty text")
        return self

    @model_validator(mode="after")
    def _refuse_misplaced_dry_run(self) -> Self:
        for name, data in (("labels", self.labels), ("metadata", self.metadata)):
            if not self.dry_run and (key := lenient_input.dry_run_key(data)):
                raise ValueError(
                    f"{name}.{key}: this does not make the task a dry run; set the task's dry_run"
                )
        return self


class MessageAboutTask(Incoming, frozen=True):
    """Holds the fields that all messages about a task have. Over HTTP the URL names the task."""

    _harmless_defaults = _HARMLESS_DEFAULTS

    task_id: OptionalId = Field(None, validation_alias=AliasChoices("task_id", "agent_id"))
    """The task's id. The name `agent_id` is accepted too."""
    request_id: OptionalId = None
    """May be left out if the task's open request was opened before this message was sent."""
    intervention_id: OptionalId = None
    """An idempotency key, which makes it safe to send the message again."""
    expires_at: Timestamp = None
    """This message's own deadline. By default five minutes after it was sent."""
    metadata: JsonObject = {}
    """The caller's own data. Handrail journals it with the message, and does not act on it."""

    @model_validator(mode="after")
    def _refuse_dry_run(self) -> Self:
        if key := lenient_input.dry_run_key(self.metadata):
            raise ValueError(f"metadata.{key}: this kind of message has no dry run")
        return self


class Intervention(MessageAboutTask, frozen=True):
    """Lets a person confirm, modify, override or abort a task."""

    intervention_type: Annotated[Literal["confirm", "modify", "override", "abort"], AnyCase]
    tenant: OptionalId = None
    approver_id: OptionalId = None
    """The person who intervenes. It may be left out if an operator's own API key is used."""
    decision: Annotated[Decision | None, AnyCase] = None
    target_step: OptionalId = None
    """A workflow's step, or an agent's tool or call. The default is the current step or call."""
    new_params: JsonObject = {}
    result: Json = None
    """The outcome of a skipped step or a write that happened, or the answer to a question."""
    next_step: OptionalId = None
    """Where a workflow continues after an override. The default is the first step in `to`."""
    undo: bool = True
    """Whether an abort undoes the task's effects."""
    comment: Text = None

    @model_validator(mode="after")
    def _check_fields_fit_type(self) -> Self:
        kind = self.intervention_type
        if kind == "confirm" and self.decision is None:
            raise ValueError("decision: is required in a confirm")
        if self.decision and kind != "confirm" and (kind, self.decision) != ("modify", "approve"):
            raise ValueError(f"decision: {self.decision!r} does not go with {kind}")
        if kind == "modify" and self.decision and not self.new_params:
            raise ValueError("new_params: is empty; to approve without changes, send a confirm")
        if self.decision == "answer" and self.result is None:
            raise ValueError("result: is required, and holds the answer")
        for name, kinds in _TYPES_BY_FIELD.items():
            if kind not in kinds and getattr(self, name) != Intervention.model_fields[name].default:
                raise ValueError(f"{name}: it is only for {', '.join(kinds)}, and this is {kind}")
        return self


class Answer(MessageAboutTask, frozen=True):
    """Carries the submitter's answer to a question."""

    answer: Json

    @model_validator(mode="after")
    def _require_answer(self) -> Self:
        if self.answer is None:
            raise ValueError("answer: must not be null")
        return self


def is_own_field(name: str) -> bool:
    """Returns True if the name, in any spelling, is a field of a task, intervention or answer."""
    models = (TaskMessage, BusinessContext, Intervention, Answer)
    return any(normalize(name) in _spellings(model)[0] for model in models)


def task_id_in(body: bytes) -> str | None:
    """Finds the task's id in a message that may be invalid."""
    with suppress(ValueError):
        if len(body) <= MAX_PAYLOAD_BYTES:
            return _id_in(parse(body), "taskid")
    return None


def tenant_in(data: Json) -> str | None:
    """Finds the tenant in a message that may be invalid."""
    return _id_in(data, "tenant")


_optional_id_adapter: TypeAdapter[str | None] = TypeAdapter(OptionalId)


def _id_in(data: Json, normalized_key: str) -> str | None:
    for key, value in data.items() if isinstance(data, dict) else ():
        with suppress(ValueError):
            if normalize(key) == normalized_key and (
                found := _optional_id_adapter.validate_python(value)
            ):
                return found
    return None
