"""Defines the events that a task's journal holds.

This is a stored format. Fields keep their names, new fields need defaults, and existing defaults
never change. A new event must be added to `AnyEvent` and to `fold.TRANSITIONS`.
"""

from functools import cached_property
from typing import Literal, TypeAlias, TypeVar

from msgspec import Struct
from msgspec.structs import replace
from pydantic.alias_generators import to_snake

from handrail.core.model.flow import Next, OnExpiry
from handrail.util.json import Json, JsonObject
from handrail.util.time import Instant, Millis

# What a call runs: a tool, one of the tool's companions, a rule, or a question to a person.
Role: TypeAlias = Literal["tool", "undo", "guard", "reconcile", "rule", "question"]
RequestKind: TypeAlias = Literal["approval", "question", "unknown_outcome", "failure"]
Decision: TypeAlias = Literal["approve", "reject", "escalate", "happened", "retry", "answer"]
FinalStatus: TypeAlias = Literal["succeeded", "failed", "aborted"]
# Why a call failed.
Cause: TypeAlias = Literal[
    "tool_failed", "invalid_arguments", "forbidden", "guard", "rejected", "unanswered"
]
# What kind of sender an intervention came from. It determines what the sender may do.
Standing: TypeAlias = Literal[
    "submitter",  # An API key that may submit and read tasks.
    "outsider",  # A non-operator whom a trusted system speaks for. Often the requester.
    "system",  # A system that may send interventions, and is not speaking for a person.
    "operator",
    "developer",  # The holder of the `handrail dev` key, who may act as any approver.
]
# The name of a step, and the name of a tool that needs approval in that step.
ApprovalStep: TypeAlias = tuple[str, str]


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Serves as the base of everything that is stored in a journal.

    Decoding fails on an unknown field, because a newer release may rely on that field for safety.
    """


class Problem(Record, frozen=True):
    """Describes an error with a code for programs (`reason`) and a text for people (`detail`)."""

    reason: str
    detail: str


class ReplyAddress(Record, frozen=True):
    """Names an AMQP queue to which the task's result is sent."""

    queue: str
    correlation_id: str | None = None


class Fact(Record, frozen=True):
    """Holds one piece of the task's business context, and names where it came from."""

    source: str
    data: Json


class Exchange(Record, frozen=True):
    """Holds the input and the output of an earlier task in the same conversation."""

    input: Json
    output: Json
    secrets: tuple[str, ...] = ()  # Sensitive values in the exchange, which later tasks must mask.


class Person(Record, frozen=True):
    """Identifies someone who intervened, with the rights that they had at the time."""

    name: str
    standing: Standing = "operator"
    groups: tuple[str, ...] = ()


class Request(Record, frozen=True, kw_only=True):
    """Describes something that a task waits for a person to decide."""

    id: str
    kind: RequestKind
    decisions: tuple[Decision, ...]  # The decisions from which the person can choose.
    call: str | None = None
    tool: str | None = None
    arguments: JsonObject | None = None
    text: str | None = None
    approvers: tuple[str, ...] = ()
    required: int = 1  # How many different people must approve.
    expires_at: Instant | None = None
    remind_at: Instant | None = None
    via: str | None = None  # The channel that gets the request's card.
    buttons: dict[str, str] = {}
    # This is set if the request goes to an earlier step's approvers instead of the call's own.
    approval_step: ApprovalStep | None = None
    into: str | None = None  # The state field that takes a question's answer.


class ModelCall(Record, frozen=True):
    """Holds a tool call as the model asked for it."""

    tool: str
    arguments: JsonObject
    problem: str | None = None  # Why the call cannot run, such as an unknown tool.


class Leftover(Record, frozen=True):
    """Describes a write that took place, or may have, and was not undone."""

    call: str
    tool: str
    arguments: JsonObject
    why: str


class Ending(Record, frozen=True):
    """Describes how a task ends."""

    status: FinalStatus
    output: Json = None
    outcome: str | None = None  # The name of the workflow's `End` that was reached.
    error: Problem | None = None  # If the task succeeded, this says why its output is partial.


class Event(Record, frozen=True, kw_only=True, tag_field="type", tag=to_snake):
    """Records one fact about a task."""

    at: Instant = 0


class Act(Event, frozen=True, kw_only=True):
    """Records something that a person did.

    It includes the person's rights at the time, because later decisions depend on those rights.
    """

    standing: Standing = "operator"
    groups: tuple[str, ...] = ()


class TaskAccepted(Event, frozen=True, kw_only=True):
    """Intake accepted the task and took a snapshot of its flow. Every journal begins with this."""

    tenant: str
    task_id: str
    agent: str
    run_id: str  # A random value, so that a task id that is used again gets new idempotency keys.
    flow: str  # The hash of the flow snapshot.
    step: str  # The first step.
    state: JsonObject
    inputs: tuple[str, ...] = ()  # The state fields that the submitter set.
    context: tuple[Fact, ...] = ()
    requester: str | None = None
    dry_run: bool = False
    reply_to: ReplyAddress | None = None
    conversation: str | None = None
    role: str | None = None  # The tenant's role that limits which agents and tools may be used.
    start_at: Instant | None = None
    sensitive: tuple[str, ...] = ()
    webhook: str | None = None
    labels: dict[str, str] = {}
    traceparent: str | None = None
    forked_from: str | None = None
    submitted_by: str | None = None  # The submitter's name, if the submitter is an operator.
    submitted_with: str | None = None  # The name of the API key.
    metadata: JsonObject = {}


class ReplyRequested(Event, frozen=True):
    """The task was submitted again, by a sender who wants the result at another address."""

    reply_to: ReplyAddress


class ModelReplied(Event, frozen=True, kw_only=True):
    """The model gave its answer, or asked for tool calls."""

    turn: str
    text: str = ""
    calls: tuple[ModelCall, ...] = ()
    problem: str | None = None  # Why the reply is unusable. The next prompt tells the model.
    prompt_tokens: int = 0
    completion_tokens: int = 0
    took: Millis = 0
    model: str = ""
    style: str = ""  # The tool-calling protocol. It is needed to rebuild the prompt later.
    prompt: str = ""  # The hash of the prompt.
    cost: float = 0
    fallback_for: str | None = None  # The agent's own model, if a fallback model answered.


class ModelFailed(Event, frozen=True):
    """A model request failed, so the turn has no reply yet."""

    turn: str
    error: str
    retryable: bool = False
    retry_after: Millis = 0
    # Whether the failure uses up a retry. It is false if the model server was overloaded.
    charged: bool = True
    reason: str = "model_failed"  # The task's error reason, if this failure ends the task.


class Recalled(Event, frozen=True):
    """The earlier exchanges of the task's conversation were loaded, oldest first."""

    exchanges: tuple[Exchange, ...]


class IntentFound(Event, frozen=True):
    """A model classified the input by the agent's intent schema. `intent` is null if it failed."""

    turn: str
    intent: Json = None


class Condensed(Event, frozen=True, dict=True):
    """The prompt outgrew the model's context, so later prompts shorten or omit the oldest turns."""

    turn: str = ""
    briefed: int = 0  # The first `briefed` turns are shortened to one line for each call.
    dropped: int = 0  # How many of the `briefed` turns, oldest first, are left out altogether.
    summary: str | None = None  # A model's summary of the dropped turns.
    forgotten: int = 0  # How many of the conversation's oldest exchanges are left out.

    @cached_property
    def texts(self) -> dict[object, list[str]]:
        """Returns a cache for the prompt text of the shortened turns. The cache is not stored."""
        return {}


class RepeatNoticed(Event, frozen=True):
    """The last turn was empty or repeated an earlier one. The next prompt tells the model so."""


class AgentStopped(Event, frozen=True):
    """The agent reached a limit. It gets one more turn, in which to give a partial answer."""

    why: Problem


class CallPlanned(Event, frozen=True):
    """Handrail planned a call for a step's tool, rule or question, or for a tool's companion.

    The calls that a model asks for are in the `model_replied` event instead.
    """

    call: str
    tool: str
    arguments: JsonObject = {}
    role: Role = "tool"
    of: str | None = None  # The id of the call that this one undoes, guards or reconciles.


class CallResolved(Event, frozen=True):
    """The tool's defaults and validators changed the call's arguments. The tool will get these."""

    call: str
    arguments: JsonObject


class CallStarted(Event, frozen=True):
    """An attempt at a call is about to start. This start record is stored before a write is sent.

    Only a write has a `key`, a `send_by` and a `settles_at`.
    """

    call: str
    tool: str
    attempt: int
    key: str | None = None  # The idempotency key.
    send_by: Instant = 0  # The worker must not send the write after this time.
    settles_at: Instant = 0  # By this time the write should have taken place, if it ever will.
    # The process that runs the attempt. The next worker can check whether that process is dead.
    process: str | None = None


class CallSucceeded(Event, frozen=True):
    """An attempt at a call returned a result."""

    call: str
    attempt: int
    result: Json = None
    next: Next | None = None  # The next step and the state updates, if the call returned them.
    cleaned: str | None = None  # The text that a model is shown in place of the result.
    stale_for: Millis | None = None  # The age of a cached result that is no longer fresh.
    result_lost: str | None = None  # Why the result of a write could not be recorded.
    read: tuple[str, ...] | None = None  # The state fields that a rule read, or None if unknown.


class CallFailed(Event, frozen=True):
    """An attempt at a call failed, and certainly had no effect."""

    call: str
    attempt: int
    error: str
    retryable: bool = False
    retry_after: Millis = 0
    # Whether the failure uses up a retry. It is false if Handrail caused the failure.
    charged: bool = True


class CallUnknown(Event, frozen=True):
    """An attempt at a write ended, and nobody knows whether the write took place."""

    call: str
    attempt: int
    error: str
    charged: bool = True  # Whether the attempt uses up a retry. It is false if the worker was lost.
    may_land_later: bool = False  # The attempt may still be running, even after its `settles_at`.


class CallReconciled(Event, frozen=True):
    """The tool's `reconcile` established whether a write of unknown outcome took place."""

    call: str
    happened: bool
    result: Json = None
    next: Next | None = None


class CallAssumed(Event, frozen=True):
    """The task went on despite a write's unknown outcome, as `on_unknown: continue` allows."""

    call: str


class CallSimulated(Event, frozen=True):
    """A dry run recorded a write and did not perform it."""

    call: str
    tool: str
    arguments: JsonObject
    needs_approval: bool = False


class CallReused(Event, frozen=True):
    """The model asked again for the write that it had just made, and got the first result."""

    call: str
    of: str  # The id of the first call.


class CallAbandoned(Event, frozen=True):
    """The call failed for good, because a check refused it or its retries ran out."""

    call: str
    cause: Cause
    error: str


class RequestOpened(Event, frozen=True):
    """The task began to wait for a person's decision."""

    request: Request


class RequestReminded(Event, frozen=True):
    """The open request is about to expire, so a reminder became due."""

    request_id: str


class CardSent(Event, frozen=True):
    """Handrail sent a request's card, or tried to. `problem` says who did not get it, and why."""

    request_id: str
    channel: str
    reminder: bool = False
    handle: Json = None  # The channel's reference to the card, which is needed to update it.
    problem: str | None = None
    will_retry: bool = False


class RequestExpired(Event, frozen=True):
    """Nobody decided the request in time. `then` says what the task does about that."""

    request_id: str
    then: OnExpiry


class RequestDecided(Act, frozen=True):
    """A person decided the open request. An approval stays open until enough people approve."""

    request_id: str
    decision: Decision
    by: str
    result: Json = None
    comment: str | None = None


class Intervened(Event, frozen=True):
    """An intervention was applied or refused. If applied, the events that it caused come next."""

    intervention_id: str
    fingerprint: str  # A hash of the message, which tells a resend from a reused id.
    by: str
    channel: str
    message: JsonObject
    applied: bool
    reason: str | None = None
    detail: str | None = None


class Modified(Act, frozen=True, kw_only=True):
    """A person changed the arguments of an agent's call, or a workflow's state at a step."""

    by: str
    step: str
    params: JsonObject
    call: str | None = None
    visit: int | None = None  # The index of the visit to rewind to, or None if the step is ahead.
    undo: tuple[str, ...] = ()  # The ids of the writes to undo before the rewind, oldest first.
    approves: ModelCall | None = None  # The edited call, if the person also approved it.
    # The skipped steps that stay skipped after the rewind, because people may have made those
    # steps' writes by hand.
    still_skipped: tuple[str, ...] = ()
    shown: JsonObject | None = None  # The arguments of `approves`, with defaults filled in.
    # The `approval_step` of the request that the person approved.
    approval_step: ApprovalStep | None = None


class Rewound(Event, frozen=True):
    """The task went back to the modified step or call, after any later effects were undone."""


class SkipProposed(Act, frozen=True):
    """An approver voted to skip a step or call. The skip still needs more approvers' votes."""

    by: str
    target: str  # A step's name or a call's id.
    next_step: str | None = None
    result: Json = None


class SkipLapsed(Event, frozen=True):
    """An earlier skip was no longer valid when the task reached the step, so the step runs."""

    step: str
    why: str


class CallOverridden(Act, frozen=True):
    """A person skipped an agent's call, or an undo."""

    by: str
    call: str
    result: Json = None


class StepOverridden(Act, frozen=True):
    """A person skipped the current step, or a step that the task has yet to reach."""

    by: str
    step: str
    next: Next
    result: Json = None
    seconded_by: tuple[Person, ...] = ()  # The other approvers who voted for the skip.


class StepFinished(Event, frozen=True):
    """A workflow finished a step, updated its state, and moved to the step `to`."""

    step: str
    to: str
    updates: JsonObject = {}
    sources: dict[str, str] = {}  # Who set each updated field, such as `tool:charge`.
    why: str | None = None


class Forked(Event, frozen=True):
    """This task is a fork: it took over its parent's history, and resumed at a point in it."""

    by: str
    parent: str
    visit: int  # How many of the parent's visits the fork keeps.
    turn: int = 0  # How many of the agent's turns the fork keeps in the visit that follows those.
    comment: str | None = None
    history: "tuple[AnyEvent, ...]" = ()


class ForkMade(Event, frozen=True):
    """A person forked this task. `task_id` is the id of the fork."""

    by: str
    task_id: str
    # The `order_id` of the operator's command, by which a resend of that command is recognised.
    order_id: str | None = None


class Stopping(Event, frozen=True):
    """The task began to stop, and takes no further step.

    It finishes with `ending` once no write is running and, if `undo` is set, the undos have run.
    """

    ending: Ending
    undo: bool


class TaskFinished(Event, frozen=True):
    """The task ended with this result.

    Later events are only bookkeeping, such as refusals, late outcomes, sent cards and forks.
    """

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
    """Returns the person who caused the event."""
    return Person(act.by, act.standing, act.groups)


def stamp(event: E, now: Instant) -> E:
    """Returns a copy of the event with its time set to `now`."""
    return replace(event, at=now)
