"""Defines `TaskState` and its parts. State is never stored: `fold` computes it from the journal.

Visits, turns and calls are named by paths:

    3.pay               the task's third visit, which is to the step `pay`
    3.pay/1             the first call of that step, or the first turn of its agent
    3.pay/1/2           the second call of that turn
    3.pay/1+            the call's fallback
    3.pay/1#undo        a companion of the call
    3.pay~1/1           the step's first call again, in generation 1
    3.pay/1~1           the agent's first turn again, in generation 1

The *generation* counts the task's rewinds and forks. It is part of each new path, so a call that is
made again gets a new id, and with it a new idempotency key.
"""

import re
from functools import cached_property
from itertools import count
from typing import Any, Literal, TypeAlias

from msgspec import Struct, field
from msgspec.structs import replace

from handrail.core.model import events as ev
from handrail.core.model.flow import Next
from handrail.util.hashing import digest
from handrail.util.json import Json, JsonObject
from handrail.util.persistent import Log, Table
from handrail.util.time import Instant, Millis

Phase: TypeAlias = Literal["planned", "running", "retrying", "unknown", "done", "skipped", "failed"]


class Call(Struct, frozen=True):
    """Holds what is known about one call. `calls.machine` explains its phases and flags."""

    id: str  # The call's path. The tool and the arguments under one id never change.
    tool: str
    arguments: JsonObject
    role: ev.Role = "tool"
    of: str | None = None  # The id of the call that this one undoes, guards or reconciles.
    phase: Phase = "planned"
    resolved: JsonObject | None = None  # The arguments, if defaults or validators changed them.
    # Who has approved the call. The key is None for the call's own approval. For an inferred
    # approval, the key is the earlier approval step whose approvers must approve this call too.
    votes: dict[ev.ApprovalStep | None, tuple[str, ...]] = {}
    voting_on: ev.ApprovalStep | None = None  # The key in `votes` for the latest approval request.
    started: ev.CallStarted | None = None  # The start record of the latest attempt.
    failures: int = 0  # How many attempts have counted against the call's retries.
    began_at: Instant = 0  # When the first attempt started. The tool's `deadline` runs from then.
    ended_at: Instant = 0  # When the latest attempt ended.
    retry_after: Millis = 0  # The delay that the tool asked for when it last failed.
    position: int | None = None  # The call's index in `TaskState.effects`.
    manual_retries: int = 0  # How many times a person has asked for a retry.
    # The write was resent or skipped while the outcome of an attempt was unknown.
    outcome_in_doubt: bool = False
    late_success: bool = False  # An earlier attempt reported success while a later one was running.
    may_still_run: bool = False  # An attempt of unknown outcome was never seen to stop.
    result: Json = None
    result_lost: bool = False  # The write took place, but its result could not be recorded.
    read: tuple[str, ...] | None = None  # The state fields that a rule read, or None if unknown.
    cleaned: str | None = None  # The text that a model is shown in place of the result.
    next: Next | None = None  # The next step and the state updates, if the call returned them.
    error: str | None = None
    # Every attempt's error. They are kept so that sensitive values in them stay masked.
    past_errors: frozenset[str] = frozenset()
    cause: ev.Cause | None = None
    note: str | None = None  # A remark that the model is shown with the result.
    by: str | None = None  # The person who answered, confirmed or skipped the call.
    denial: ev.RequestDecided | None = None  # A person's statement that the write did not happen.
    edit: ev.Modified | None = None  # A person's change to the arguments that the model gave.

    @property
    def settled(self) -> bool:
        return self.phase in ("done", "skipped", "failed")

    @property
    def step(self) -> str:
        """Returns the name of the step that made the call: `pay` for the id `3.pay~1/1`."""
        return re.split("[.~/]", self.id)[1]

    @property
    def effective(self) -> JsonObject:
        """Returns the arguments that people are shown and that the tool gets."""
        return self.arguments if self.resolved is None else self.resolved

    @property
    def approved_by(self) -> tuple[str, ...]:
        """Returns the people who have approved the call's latest approval request."""
        return self.votes.get(self.voting_on, ())

    @property
    def attempt(self) -> int:
        """Returns the number of the latest attempt, or 0 if there has been none."""
        return self.started.attempt if self.started else 0

    @property
    def wrote(self) -> bool:
        """Returns True if the latest attempt was started as a write, however it ended."""
        return self.started is not None and self.started.key is not None

    @property
    def value(self) -> Json:
        """Returns the call's state updates if it returned a `Next`, and otherwise its result."""
        return self.next.updates if self.next else self.result

    @property
    def name(self) -> str:
        """Returns the call's name for use in messages, such as "the undo of charge"."""
        return f"the {self.role} of {self.tool}" if self.of else self.tool

    @property
    def undo_id(self) -> str:
        return f"{self.id}#undo"


class Turn(Struct, frozen=True, dict=True):
    """Holds one reply of the model, with the ids of the calls that it asked for."""

    text: str
    calls: tuple[str, ...]
    problem: str | None  # Why the reply was unusable.
    tokens: int = 0
    took: Millis = 0
    cost: float = 0
    repeat: bool = False  # The turn was empty, or repeated an earlier turn's calls and results.
    advice: str | None = None  # The comment of a person who let the agent go on after this turn.

    @cached_property
    def prompt_cache(self) -> list[Any]:
        """Returns a cache for the turn's text in prompts. No decision depends on the cache."""
        return []


class AgentLoop(Struct, frozen=True):
    """Holds the progress of the current step's agent. Each visit starts with an empty one."""

    turns: tuple[Turn, ...] = ()
    limits_reset_at: int = 0  # The index of the first turn that counts against the agent's limits.
    failures: tuple[ev.ModelFailed, ...] = ()  # The failed model requests since the last reply.
    intent: ev.IntentFound | None = None
    condensed: ev.Condensed = ev.Condensed()  # Which turns the prompt shortens or omits.
    stopped: ev.Problem | None = None  # The limit that the agent has reached.
    stopped_at: int = 0  # How many turns the agent had taken when it reached that limit.


class StateValues(Struct, frozen=True):
    """Holds a workflow's state fields, and who set each of them."""

    data: JsonObject = {}
    # Maps a field to its source, such as `input` or `rule:triage`. The newest update comes last.
    sources: dict[str, str] = {}

    def updated(self, data: JsonObject, sources: dict[str, str]) -> "StateValues":
        unchanged = {name: source for name, source in self.sources.items() if name not in sources}
        return StateValues(self.data | data, unchanged | sources)


class Change(Struct, frozen=True):
    """Describes something that a person did which can alter what the task goes on to do."""

    by: ev.Person
    kind: Literal["state", "call", "skip", "lapsed_skip", "answer", "result", "rerun"]
    subject: str  # The name of the step or tool that was changed.
    after: JsonObject = {}
    before: JsonObject = {}


class Skip(Struct, frozen=True):
    """Holds a person's decision to skip a step."""

    event: ev.StepOverridden
    changes_before: int  # The length of `TaskState.changes` when the skip was decided.

    @property
    def people(self) -> tuple[ev.Person, ...]:
        """Returns everyone who voted for the skip."""
        return (*self.event.seconded_by, ev.author(self.event))


class ClosedRequest(Struct, frozen=True):
    request: ev.Request
    by: str | None  # The person whose intervention closed the request, if it was closed that way.


class Visit(Struct, frozen=True, dict=True):
    """Holds one stay in a step, with what a rewind needs in order to return to it."""

    step: str
    path: str
    entered_at: Instant
    before: StateValues  # The state on entry, before people's edits were applied.
    effects_before: int = 0  # The length of `TaskState.effects` on entry.
    edited_fields: frozenset[str] = frozenset()  # The fields to which edits were applied on entry.
    why: str | None = None  # The reason that the step gave for its choice of the next step.
    turns: tuple[Turn, ...] = ()  # The agent's turns. They move here when the visit ends.
    skip: Skip | None = None
    entered_with: JsonObject = {}  # The state on entry, after people's edits were applied.
    changes: tuple[Change, ...] = ()  # What people changed during the visit.
    changes_by_end: int = 0  # The length of `TaskState.changes` when the visit ended.
    updated: tuple[str, ...] = ()  # The state fields that the step's result set.
    inherited: bool = False  # The visit took place in a task that this one was forked from.

    @cached_property
    def taint_cache(self) -> dict[object, Any]:
        """Returns a cache for what `approvals.tracker` has computed up to this visit's end."""
        return {}


class TaskState(Struct, frozen=True):
    """Holds everything that a task's journal says about the task."""

    accepted: ev.TaskAccepted
    values: StateValues
    visit: Visit  # The current visit.
    reply_to: tuple[ev.ReplyAddress, ...] = ()
    past: Log[Visit] = field(default_factory=Log)  # Finished visits. A rewind drops the later ones.
    visits_to: dict[str, int] = {}  # How many of the visits in `past` were to each step.
    generation: int = 0  # How many rewinds and forks there have been.
    size: int = 0  # The size of the journal's events, in bytes.
    calls: Table[Call] = field(default_factory=Table)  # Every call by id. A rewind drops none.
    has_written: bool = False  # The task has started at least one write.
    # The ids of the writes that are running or have an unknown outcome. Settled writes are removed
    # only when the next write starts, so read `unsettled_writes` instead.
    open_writes: tuple[str, ...] = ()
    # The ids of the writes that took place or were assumed to, oldest first, even if undone since.
    effects: Log[str] = field(default_factory=Log)
    effect_tools: frozenset[str] = frozenset()  # The tools of the calls in `effects`.
    # While the task is undoing, this is the index in `effects` of the write that is being undone.
    undo_position: int | None = None
    loop: AgentLoop = AgentLoop()
    history: tuple[ev.Exchange, ...] | None = None  # The conversation so far, once it is loaded.

    # Requests and interventions.
    request_event: ev.RequestOpened | None = None  # The event that opened the current request.
    reminded: bool = False  # The open request has had its reminder.
    undelivered: str | None = None  # Who has not got the open request's card, and why.
    requests_opened: int = 0
    request_closed_at: Instant = 0
    closed_requests: Log[ClosedRequest] = field(default_factory=Log)
    expired: tuple[str, ...] = ()  # The ids of the requests that expired.
    # The tier to which each approval has been escalated. The key is not a call's id, because an
    # edit creates a new call and must not reset the escalation.
    tiers: dict[ev.ApprovalStep, int] = {}
    overruled: frozenset[str] = frozenset()  # Hashes of the calls that people edited or skipped.
    changes: Log[Change] = field(default_factory=Log)  # People's changes. A rewind drops none.
    # For each step, the edited state fields to set when the task enters it. Their values are in
    # `last_edit`.
    pending_edits: dict[str, frozenset[str]] = {}
    last_edit: dict[str, ev.Modified] = {}  # The latest edit of each state field.
    skips: dict[str, Skip] = {}  # The skips that have yet to be used, by step.
    skip_votes: tuple[ev.SkipProposed, ...] = ()
    rewind: ev.Modified | None = None  # An edit whose rewind is waiting for undos to finish.
    # The edit that caused the latest rewind. If its author also approved the edited call, that vote
    # is taken from here when the call is planned. The edit is cleared then, or when a step ends.
    last_rewind: ev.Modified | None = None
    verdicts: dict[tuple[str, str], ev.Intervened] = {}  # The key is (sender, intervention id).
    refused_bytes: int = 0  # The size of the journalled refusals, even those not in `verdicts`.

    # Forks. An ancestor is a task that this one was forked from, directly or not.
    inherited: tuple[str, ...] = ()  # The ids of ancestors' writes that are or may be in effect.
    denied: tuple[str, ...] = ()  # The ids of ancestors' writes that a person says did not happen.
    fork: ev.ForkMade | None = None  # The latest fork that was made of this task.

    stop: ev.Stopping | None = None
    finished: ev.TaskFinished | None = None

    @property
    def request(self) -> ev.Request | None:
        """Returns the open request. A task has at most one at a time."""
        return self.request_event.request if self.request_event else None

    @property
    def next_turn(self) -> str:
        """Returns the path of the agent's next turn."""
        return turn_path(self, len(self.loop.turns))

    @property
    def unsettled_writes(self) -> list[Call]:
        """Returns the writes, undos included, that are running or have an unknown outcome."""
        writes = (self.calls[name] for name in self.open_writes)
        return [write for write in writes if write.phase in ("running", "unknown")]

    @property
    def unsettled_write(self) -> Call | None:
        """Returns the oldest of the unsettled writes, if there is any."""
        return next(iter(self.unsettled_writes), None)

    @property
    def writes_in_effect(self) -> list[Call]:
        """Returns the task's own writes that are in effect, oldest first."""
        effects = [self.calls[call_id] for call_id in self.effects]
        undos = (self.calls.get(effect.undo_id) for effect in effects)
        return [
            e for e, undo in zip(effects, undos, strict=True) if not undo or undo.phase != "done"
        ]

    @property
    def possible_effects(self) -> tuple[str, ...]:
        """Returns the ids of the writes that are or may be in effect, inherited ones included."""
        unknown = [write for write in self.unsettled_writes if write.role == "tool"]
        return (*self.inherited, *(call.id for call in (*self.writes_in_effect, *unknown)))

    @property
    def denials(self) -> list[Call]:
        """Returns the writes that are taken not to have happened only because a person said so.

        Inherited writes are included.
        """
        possible_effects = self.possible_effects
        denied = (call for call in self.calls.values() if call.denial and call.role == "tool")
        return [call for call in denied if call.phase != "done" and call.id not in possible_effects]

    @property
    def visits(self) -> tuple[Visit, ...]:
        return (*self.past, self.visit)

    def calls_of(self, visit: Visit) -> list[Call]:
        """Returns the tool calls of a visit.

        It leaves out the calls of the current step's agent, which are in `loop.turns`.
        """
        if visit.turns or (visit is self.visit and self.loop.turns):
            return [self.calls[name] for turn in visit.turns for name in turn.calls]
        calls: list[Call] = []
        for number in count(1):
            if (name := f"{visit.path}/{number}") not in self.calls:
                break
            while call := self.calls.get(name):  # Each fallback adds a + to the id.
                calls.append(call)
                name += "+"
        return calls

    @property
    def undoing(self) -> bool:
        """Returns True if the task is undoing its effects, either to rewind or to stop."""
        return self.rewind is not None or bool(self.stop and self.stop.undo and self.has_written)

    def is_denial(self, event: ev.RequestDecided) -> bool:
        """Returns True if the event says that a write did not happen.

        The event must already have been folded into this state.
        """
        return event.decision == "retry" and any(c.denial == event for c in self.calls.values())

    def tier(self, approval_step: ev.ApprovalStep) -> int:
        """Returns the index of the tier of approvers that now decides for the approval step."""
        return self.tiers.get(approval_step, 0)

    def key(self, call: Call) -> str:
        """Returns the idempotency key, which the call's attempts share and no other call has."""
        return digest(self.accepted.run_id, call.id, call.tool, call.arguments)

    def with_call(self, call: Call) -> "TaskState":
        return replace(self, calls=self.calls.with_item(call.id, call))

    def with_change(self, change: Change) -> "TaskState":
        """Returns the state with a person's change added.

        Votes for a skip are discarded, because the voters had not seen the change.
        """
        visit = replace(self.visit, changes=(*self.visit.changes, change))
        return replace(self, visit=visit, changes=self.changes.plus(change), skip_votes=())


def turn_path(task: TaskState, index: int) -> str:
    return in_generation(f"{task.visit.path}/{index + 1}", task.generation)


def in_generation(path: str, generation: int) -> str:
    return f"{path}~{generation}" if generation else path


def signatures(call: Call) -> set[str]:
    """Returns hashes of the call's tool with its original and with its effective arguments.

    Two calls that would do the same thing have a hash in common.
    """
    return {digest(call.tool, call.arguments), digest(call.tool, call.effective)}


def cache_key(accepted: ev.TaskAccepted, call: Call) -> str:
    """Returns the key under which a read's result is cached.

    The key includes the requester and the task's `context`, because a result may depend on them.
    """
    call_hash = digest(call.tool, call.arguments, accepted.requester, accepted.context)
    return f"{accepted.tenant}:{call_hash}"


def person(name: str) -> str:
    """Returns the entry in `StateValues.sources` for a field that the named person set."""
    return f"person:{name}"
