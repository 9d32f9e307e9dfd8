"""The journal's vocabulary.

This is a stored format. New fields need defaults, and existing defaults never change.
"""

from functools import cached_property
from typing import Literal, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from pydantic.alias_generators import to_snake

from handrail.core.model.flow import Next, OnExpiry
from handrail.util.json import Json, JsonObject
from handrail.util.time import Instant, Millis

Role: TypeAlias = Literal["tool", "undo", "guard", "reconcile", "rule", "question"]
RequestKind: TypeAlias = Literal["approval", "question", "unknown_outcome", "failure"]
Decision: TypeAlias = Literal["approve", "reject", "escalate", "happened", "retry", "answer"]
FinalStatus: TypeAlias = Literal["succeeded", "failed", "aborted"]
Cause: TypeAlias = Literal[
    "tool_failed", "invalid_arguments", "forbidden", "guard", "rejected", "unanswered"
]
Standing: TypeAlias = Literal[
    "submitter",  # Holds a key that submits and reads.
    "outsider",  # Named by a trusted system, but not an operator; may be a task's requester.
    "system",  # May publish interventions, and names nobody.
    "operator",
    "developer",  # Holds the key of `handrail dev`, and stands in for any approver.
]
ApprovalStep: TypeAlias = tuple[str, str]  # A step, and a tool that needs approval there.


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A field that this release does not know may be a safety one, so it is never ignored."""


class Problem(Record, frozen=True):
    reason: str
    detail: str


class ReplyAddress(Record, frozen=True):
    queue: str
    correlation_id: str | None = None


class Fact(Record, frozen=True):
    """Business context, and where it came from."""

    source: str
    data: Json


class Exchange(Record, frozen=True):
    input: Json
    output: Json
    secrets: tuple[str, ...] = ()  # The sensitive values in it, for the later task to mask.


class Person(Record, frozen=True):
    """Someone who intervened, with the rights that they had at the time."""

    name: str
    standing: Standing = "operator"
    groups: tuple[str, ...] = ()


class Request(Record, frozen=True, kw_only=True):
    """Something that a task needs from a person."""

    id: str
    kind: RequestKind
    decisions: tuple[Decision, ...]
    call: str | None = None
    tool: str | None = None
    arguments: JsonObject | None = None
    text: str | None = None
    approvers: tuple[str, ...] = ()
    required: int = 1
    expires_at: Instant | None = None
    remind_at: Instant | None = None
    via: str | None = None
    buttons: dict[str, str] = {}
    approval_step: ApprovalStep | None = None  # Set if it asks the approvers of an earlier step.
    into: str | None = None  # The state field that takes a question's answer.


class ModelCall(Record, frozen=True):
    tool: str
    arguments: JsonObject
    problem: str | None = None  # Why it cannot run.


class Leftover(Record, frozen=True):
    """An effect that was not undone."""

    call: str
    tool: str
    arguments: JsonObject
    why: str


class Ending(Record, frozen=True):
    status: FinalStatus
    output: Json = None
    outcome: str | None = None
    error: Problem | None = None  # With `succeeded`: why the output is only partial.


class Event(Record, frozen=True, kw_only=True, tag_field="type", tag=to_snake):
    at: Instant = 0


class Act(Event, frozen=True, kw_only=True):
    """Something that a person did. Later decisions depend on the rights that they had."""

    standing: Standing = "operator"
    groups: tuple[str, ...] = ()


class TaskAccepted(Event, frozen=True, kw_only=True):
    """Intake stored the task and pinned its flow."""

    tenant: str
    task_id: str
    agent: str
    run_id: str
    flow: str
    step: str
    state: JsonObject
    inputs: tuple[str, ...] = ()
    context: tuple[Fact, ...] = ()
    requester: str | None = None
    dry_run: bool = False
    reply_to: ReplyAddress | None = None
    conversation: str | None = None
    role: str | None = None
    start_at: Instant | None = None
    sensitive: tuple[str, ...] = ()
    webhook: str | None = None
    labels: dict[str, str] = {}
    traceparent: str | None = None
    forked_from: str | None = None
    submitted_by: str | None = None  # The operator, if it was one and not a system.
    submitted_with: str | None = None  # The name of the API key.
    metadata: JsonObject = {}


class ReplyRequested(Event, frozen=True):
    """The task was sent again by someone who wants the result at another address."""

    reply_to: ReplyAddress


class ModelReplied(Event, frozen=True, kw_only=True):
    """The model answered, or asked for tools."""

    turn: str
    text: str = ""
    calls: tuple[ModelCall, ...] = ()
    problem: str | None = None  # Why the reply is of no use; the model is told.
    prompt_tokens: int = 0
    completion_tokens: int = 0
    took: Millis = 0
    model: str = ""
    style: str = ""  # The protocol, which with the journal is enough to build the prompt again.
    prompt: str = ""  # Its hash.
    cost: float = 0
    fallback_for: str | None = None  # The agent's own model, if another answered.


class ModelFailed(Event, frozen=True):
    """The model server gave no reply."""

    turn: str
    error: str
    retryable: bool = False
    retry_after: Millis = 0
    charged: bool = True  # False for overload, which is a wait and costs no retry.
    reason: str = "model_failed"  # The task's, if it ends on this.


class Recalled(Event, frozen=True):
    """The earlier exchanges of the task's conversation, oldest first."""

    exchanges: tuple[Exchange, ...]


class IntentFound(Event, frozen=True):
    """The request, reduced to the agent's intent schema. Null if the model could not."""

    turn: str
    intent: Json = None


class Condensed(Event, frozen=True, dict=True):
    """The prompt had outgrown the model's context. Turns are counted from the first."""

    turn: str = ""
    briefed: int = 0  # These turns are one line per call,
    dropped: int = 0  # and these are left out, or summarised.
    summary: str | None = None
    forgotten: int = 0  # Exchanges of the conversation that are left out.

    @cached_property
    def texts(self) -> dict[object, list[str]]:
        """What prompts have made of it. This is not stored."""
        return {}


class RepeatNoticed(Event, frozen=True):
    """The last turn told the model nothing new, and it is reminded of that."""


class AgentStopped(Event, frozen=True):
    """The agent has met a limit, and has one more turn for its best partial answer."""

    why: Problem


class CallPlanned(Event, frozen=True):
    """A call that no model asked for: a step's tool, rule or question, or a tool's companion."""

    call: str
    tool: str
    arguments: JsonObject = {}
    role: Role = "tool"
    of: str | None = None


class CallResolved(Event, frozen=True):
    """The tool's defaults and validators turn the call's arguments into these, which will run."""

    call: str
    arguments: JsonObject


class CallStarted(Event, frozen=True):
    """The intent to make one attempt. Only writes have a key and deadlines."""

    call: str
    tool: str
    attempt: int
    key: str | None = None
    send_by: Instant = 0
    settles_at: Instant = 0
    process: str | None = None  # Lets a later owner find out whether the attempt has stopped.


class CallSucceeded(Event, frozen=True):
    """An attempt returned."""

    call: str
    attempt: int
    result: Json = None
    next: Next | None = None
    cleaned: str | None = None  # What a model is shown in place of the result.
    stale_for: Millis | None = None  # The age of a cached result that is no longer fresh.
    result_lost: str | None = None  # Why the result of a write could not be recorded.
    read: tuple[str, ...] | None = None  # The state fields that a rule read. None: perhaps all.


class CallFailed(Event, frozen=True):
    """An attempt certainly had no effect."""

    call: str
    attempt: int
    error: str
    retryable: bool = False
    retry_after: Millis = 0
    charged: bool = True  # False where the fault is ours, so that it costs no retry.


class CallUnknown(Event, frozen=True):
    """A write may or may not have happened."""

    call: str
    attempt: int
    error: str
    charged: bool = True
    may_land_later: bool = False  # Nobody has seen the attempt stop.


class CallReconciled(Event, frozen=True):
    """The tool's own records settled an unknown outcome."""

    call: str
    happened: bool
    result: Json = None
    next: Next | None = None


class CallAssumed(Event, frozen=True):
    """The task went on without settling a write whose tool allows that."""

    call: str


class CallSimulated(Event, frozen=True):
    """A dry run recorded a write and did not perform it."""

    call: str
    tool: str
    arguments: JsonObject
    needs_approval: bool = False


class CallReused(Event, frozen=True):
    """The model asked again for the write that it had just made, and got that one's result."""

    call: str
    of: str


class CallAbandoned(Event, frozen=True):
    """The call will not be tried, or not again."""

    call: str
    cause: Cause
    error: str


class RequestOpened(Event, frozen=True):
    """The task waits for a person."""

    request: Request


class RequestReminded(Event, frozen=True):
    """The request is about to expire."""

    request_id: str


class CardSent(Event, frozen=True):
    """How far a request's card got. `problem` says who has not got it, and why."""

    request_id: str
    channel: str
    reminder: bool = False
    handle: Json = None  # The channel's own, for updating the card.
    problem: str | None = None
    will_retry: bool = False


class RequestExpired(Event, frozen=True):
    """Nobody answered in time."""

    request_id: str
    then: OnExpiry


class RequestDecided(Act, frozen=True):
    """A person answered. An approval stays open until enough people have."""

    request_id: str
    decision: Decision
    by: str
    result: Json = None
    comment: str | None = None


class Intervened(Event, frozen=True):
    """The verdict on an intervention. What an applied one changed follows it."""

    intervention_id: str
    fingerprint: str
    by: str
    channel: str
    message: JsonObject
    applied: bool
    reason: str | None = None
    detail: str | None = None


class Modified(Act, frozen=True, kw_only=True):
    """A person changed an agent's call, or the state at a step."""

    by: str
    step: str
    params: JsonObject
    call: str | None = None
    visit: int | None = None  # None: the step is still ahead.
    undo: tuple[str, ...] = ()
    approves: ModelCall | None = None
    still_skipped: tuple[str, ...] = ()  # Later writes that people may have made by hand.
    shown: JsonObject | None = None  # What that approval covers, with defaults filled in.
    approval_step: ApprovalStep | None = None  # As in the request that it answers.


class Rewound(Event, frozen=True):
    """What followed the modified step is undone, and the step starts again."""


class SkipProposed(Act, frozen=True):
    """An approver voted to skip a step or call, and more of its approvers must do the same."""

    by: str
    target: str
    next_step: str | None = None
    result: Json = None


class SkipLapsed(Event, frozen=True):
    """A skip that was asked for ahead of its step no longer counts, so the step runs."""

    step: str
    why: str


class CallOverridden(Act, frozen=True):
    """A person skipped an agent's call, or an undo."""

    by: str
    call: str
    result: Json = None


class StepOverridden(Act, frozen=True):
    """A person skipped a step, which may still be ahead."""

    by: str
    step: str
    next: Next
    result: Json = None
    seconded_by: tuple[Person, ...] = ()


class StepFinished(Event, frozen=True):
    """A workflow updated its state and moved on."""

    step: str
    to: str
    updates: JsonObject = {}
    sources: dict[str, str] = {}
    why: str | None = None


class Forked(Event, frozen=True):
    """The task takes over its parent's history, and goes back to a step or an agent's turn."""

    by: str
    parent: str
    visit: int
    turn: int = 0
    comment: str | None = None
    history: "tuple[AnyEvent, ...]" = ()


class ForkMade(Event, frozen=True):
    """A person had this task's work go on under another id."""

    by: str
    task_id: str
    order_id: str | None = None


class Stopping(Event, frozen=True):
    """The task takes no further step, and ends this way once it has wound down."""

    ending: Ending
    undo: bool


class TaskFinished(Event, frozen=True):
    """The result. Only refusals, late outcomes and news of cards can follow it."""

    ending: Ending
    not_undone: tuple[Leftover, ...] = ()


CallOutcome: TypeAlias = CallSucceeded | CallFailed | CallUnknown
AnyEvent: TypeAlias = (
    TaskAccepted
    | ReplyRequested
    | ModelReplied
    | ModelFailed
    | Recalled
    | IntentFound
    | Condensed
    | RepeatNoticed
    | AgentStopped
    | CallPlanned
    | CallResolved
    | CallStarted
    | CallOutcome
    | CallReconciled
    | CallAssumed
    | CallSimulated
    | CallReused
    | CallAbandoned
    | RequestOpened
    | RequestReminded
    | CardSent
    | RequestExpired
    | RequestDecided
    | Intervened
    | Modified
    | Rewound
    | SkipProposed
    | SkipLapsed
    | CallOverridden
    | StepOverridden
    | StepFinished
    | Forked
    | ForkMade
    | Stopping
    | TaskFinished
)

E = TypeVar("E", bound=Event)


def author(
    act: RequestDecided | Modified | SkipProposed | CallOverridden | StepOverridden,
) -> Person:
    return Person(act.by, act.standing, act.groups)


def stamp(event: E, now: Instant) -> E:
    return replace(event, at=now)
