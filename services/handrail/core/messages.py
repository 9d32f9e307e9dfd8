"""What other systems send and receive. `contracts/` is generated from these models."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, Self, TypeAlias, get_args

from pydantic import (
    AfterValidator,
    AliasChoices,
    AwareDatetime,
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    model_validator,
)

from handrail.core.events import Decision, FinalStatus, RequestKind
from handrail.core.values import MAX_PAYLOAD_BYTES, Json, JsonObject, as_text, explain, parse

Status: TypeAlias = Literal["queued", "running", "waiting", "undoing", FinalStatus]
STATUSES: tuple[Status, ...] = get_args(Status)
FINAL_STATUSES: tuple[Status, ...] = get_args(FinalStatus)


class Refusal(Exception):
    """A message that is turned down, with a word for programs and a sentence for people."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(f"{reason}: {detail}")
        self.reason, self.detail = reason, detail

    def verdict(self) -> "Verdict":
        return Verdict(applied=False, reason=self.reason, detail=self.detail)


def _whole_number_as_text(value: object) -> object:
    return str(value) if type(value) is int else value


def _squashed(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()


def _usable_in_a_url(text: str) -> str:
    if not text.isprintable() or text in (".", ".."):
        raise ValueError("must be printable text other than '.' and '..'")
    return text


Id = Annotated[
    str,
    Field(min_length=1, max_length=200),
    BeforeValidator(_whole_number_as_text, json_schema_input_type=str | int),
    AfterValidator(_usable_in_a_url),
]


_TRACEPARENT = re.compile(
    r"(?!ff)(?:00(?=.{53}$)|(?!00)[0-9a-f]{2})"
    r"-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(?:-[!-~]{0,200})?"
)


def valid_traceparent(value: object) -> str | None:
    """W3C Trace Context has a malformed one ignored."""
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


def _usable_in_a_filter(key: str) -> str:
    if "=" in key:
        raise ValueError("must not contain '='")
    return key


Labels = Annotated[
    dict[
        Annotated[str, Field(min_length=1, max_length=64), AfterValidator(_usable_in_a_filter)],
        Annotated[str, Field(max_length=256)],
    ],
    Field(max_length=16),
    BeforeValidator(_labels_as_text),
]


class Incoming(BaseModel, frozen=True, use_attribute_docstrings=True):
    """Unknown fields are ignored, null means absent, and `dryRun` is `dry_run`."""

    @model_validator(mode="before")
    @classmethod
    def _as_meant(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        if others := given.keys() - cls.model_fields.keys():
            # To ignore another spelling of `dry_run` would perform the writes.
            fields = {_squashed(name): name for name in cls.model_fields}
            for key in sorted(others):
                given.setdefault(fields.get(_squashed(key), key), given[key])
        return given

    @classmethod
    def read(cls, body: bytes, **defaults: str) -> Self:
        """Raises Refusal."""
        if len(body) > MAX_PAYLOAD_BYTES:
            raise Refusal("too_large", f"a message may have at most {MAX_PAYLOAD_BYTES} bytes")
        try:
            data = parse(body)
        except ValueError as error:
            raise Refusal("invalid", f"the body is not JSON in UTF-8: {error}") from None
        if not isinstance(data, dict):
            raise Refusal("invalid", "the body must be a JSON object")
        try:
            return cls.model_validate(data | {k: v for k, v in defaults.items() if not data.get(k)})
        except ValidationError as error:
            raise Refusal("invalid", "; ".join(explain(error))) from None


class BusinessContext(Incoming, frozen=True):
    source: str
    """The system that the data came from."""
    data: Json


class TaskMessage(Incoming, frozen=True):
    """A task for an agent or workflow."""

    task_id: Id | None = None
    """The caller's idempotency key. Without one, an id is made."""
    tenant: Id | None = None
    """May be left out over HTTP, and where there is only one."""
    agent: Id
    """The name of an agent or workflow."""
    input: Annotated[Json, Field(json_schema_extra={"type": ["string", "object"]})]
    context: list[BusinessContext] = []
    """Shown to the model and to tools, with its source."""
    requester: Id | None = None
    """The person the task is for, whom an approval can name as `requester`."""
    conversation_id: Id | None = None
    """An agent's tasks that share it run in order, and see each other's inputs and answers."""
    priority: Annotated[int, Field(ge=-9, le=9)] = 0
    """Within a tenant, higher goes first."""
    start_at: AwareDatetime | None = None
    webhook: Annotated[str, Field(max_length=2000)] | None = None
    """A URL for the result, which the tenant's configuration must allow."""
    dry_run: bool = False
    """Record writes and do not perform them."""
    labels: Labels = {}
    """Names and values to find the task by."""
    traceparent: Annotated[str | None, BeforeValidator(valid_traceparent)] = None
    """The caller's W3C trace context. A malformed one is ignored."""

    @model_validator(mode="after")
    def _has_input(self) -> Self:
        if not isinstance(self.input, str | dict) or self.input == "":
            raise ValueError("input: must be text or an object, and not empty text")
        return self


class Addressed(Incoming, frozen=True):
    """A message about a task. Over HTTP the URL names the task."""

    task_id: Id | None = Field(None, validation_alias=AliasChoices("task_id", "agent_id"))
    """`agent_id` is accepted too."""
    request_id: Id | None = None
    """May be left out when the one open request is older than the message."""
    intervention_id: Id | None = None
    """Makes a resend harmless."""


class Intervention(Addressed, frozen=True):
    """A person's say in a task."""

    intervention_type: Literal["confirm", "modify", "override", "abort"]
    tenant: Id | None = None
    approver_id: Id | None = None
    """The person. Over HTTP the key says who that is."""
    expires_at: AwareDatetime | None = None
    """This message's own deadline. By default five minutes after it was sent."""
    decision: Decision | None = None
    target_step: Id | None = None
    """A workflow's step, or an agent's tool or call. By default the present one."""
    new_params: JsonObject = {}
    result: Json = None
    """The outcome of a skipped step or a write that happened, or the answer to a question."""
    next_step: Id | None = None
    """Where a workflow goes on after an override. By default the step's first edge."""
    undo: bool = True
    """Whether an abort undoes the task's effects."""
    comment: Annotated[str, Field(max_length=2000)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_its_params(cls, data: Any) -> Any:
        """A modify whose changes went by another name would run the step again without them."""
        given = {_squashed(k): v for k, v in data.items()} if isinstance(data, dict) else {}
        bare = given.get("interventiontype") == "modify" and given.get("newparams") is None
        if bare and any(isinstance(value, dict) for value in given.values()):
            raise ValueError("new_params: the changes of a modify must go by this name")
        return data

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        kind = self.intervention_type
        if kind == "confirm" and self.decision is None:
            raise ValueError("decision: a confirm needs one")
        if self.decision and kind != "confirm" and (kind, self.decision) != ("modify", "approve"):
            raise ValueError(f"decision: {self.decision!r} does not go with {kind}")
        if kind == "modify" and self.decision and not self.new_params:
            raise ValueError("new_params: there are none to approve; use confirm")
        if self.new_params and kind != "modify":
            raise ValueError(f"new_params: only a modify changes anything, and this is {kind}")
        return self


class Answer(Addressed, frozen=True):
    """The submitter's answer to a question."""

    answer: Json


class Outgoing(BaseModel, frozen=True, use_attribute_docstrings=True):
    pass


def _absent(value: object) -> bool:
    return value is None


class Verdict(Outgoing, frozen=True):
    """The one answer that an intervention gets."""

    applied: bool
    reason: str | None = Field(None, exclude_if=_absent)
    detail: str | None = Field(None, exclude_if=_absent)

    def __bool__(self) -> bool:
        return self.applied


class Error(Outgoing, frozen=True):
    reason: str
    detail: str


class RejectedTask(Outgoing, frozen=True):
    """The answer on `reply_to` to a task message that was not accepted."""

    task_id: str | None
    status: Literal["rejected"]
    error: Error


class HttpProblem(Outgoing, frozen=True):
    """An RFC 9457 problem."""

    type: str
    title: str
    status: int
    detail: str
    reason: str


class RequestView(Outgoing, frozen=True):
    """What a task needs from a person."""

    request_id: str
    kind: RequestKind
    tool: str | None
    arguments: JsonObject | None
    expires_at: datetime | None
    step: str
    text: str | None
    """The approval's card, the question, or what went wrong."""
    decisions: list[Decision]
    approvers: list[str]
    """Empty: any operator."""
    required: int
    approved_by: list[str]
    undelivered: str | None = None
    """Why its card has not reached everyone."""


class WaitingFor(Outgoing, frozen=True):
    """What a task waits for, other than a person."""

    reason: str
    until: datetime | None


class NotUndone(Outgoing, frozen=True):
    call: str
    tool: str
    arguments: JsonObject
    why: str


class TaskView(Outgoing, frozen=True):
    """A task as it stands, and in the end its result."""

    task_id: str
    tenant: str
    agent: str
    status: Status
    step: str
    output: Json
    outcome: str | None
    """The business outcome that a workflow ended with."""
    partial: bool
    """The agent stopped early, as `error` says, and `output` is the best that it had."""
    discarded: str | None = None
    """Text that watchers were shown of an answer that was never finished."""
    error: Error | None
    requests: list[RequestView]
    waiting_for: WaitingFor | None
    not_undone: list[NotUndone]
    """The effects that still stand although the task was meant to take them back."""
    dry_run: bool
    labels: dict[str, str] = {}
    trace_id: str | None = None
    created_at: datetime
    finished_at: datetime | None

    @property
    def final(self) -> bool:
        return self.status in FINAL_STATUSES

    @property
    def at_rest(self) -> bool:
        """The task has ended or needs a person."""
        return self.final or bool(self.requests)


class TaskPage(Outgoing, frozen=True):
    """Tasks, newest first."""

    tasks: list[TaskView]
    next: str | None
    """The `cursor` of the next page."""
