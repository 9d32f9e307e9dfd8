"""What is known about a task. Never stored: it is the fold of the journal."""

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
    id: str  # The step's path and generation. A call's tool and arguments never change.
    tool: str
    arguments: JsonObject
    role: ev.Role = "tool"
    of: str | None = None  # The call that this one undoes, guards or reconciles.
    phase: Phase = "planned"
    resolved: JsonObject | None = None  # The arguments after defaults and validators, if other.
    # Who has approved it: under None for its own approval, and else for that of an earlier step.
    votes: dict[ev.ApprovalStep | None, tuple[str, ...]] = {}
    voting_on: ev.ApprovalStep | None = None
    started: ev.CallStarted | None = None
    failures: int = 0
    began_at: Instant = 0
    ended_at: Instant = 0  # When its last attempt did.
    retry_after: Millis = 0
    position: int | None = None  # Its place among the task's effects.
    manual_retries: int = 0  # How often a person asked for a retry.
    outcome_in_doubt: bool = False  # An attempt before the latest may have had its effect.
    late_success: bool = False  # One did, and its worker has said so late.
    may_still_run: bool = False  # One may still be running, so "not yet" does not mean "never".
    result: Json = None
    result_lost: bool = False  # It happened, and what it returned could not be recorded.
    read: tuple[str, ...] | None = None  # The state fields that a rule read, if that is known.
    cleaned: str | None = None
    next: Next | None = None
    error: str | None = None
    past_errors: frozenset[str] = frozenset()  # A mask must not forget the values in them.
    cause: ev.Cause | None = None
    note: str | None = None  # What the model must know besides the result.
    by: str | None = None  # The person who settled it.
    denial: ev.RequestDecided | None = None  # A person said that an attempt did not happen.
    edit: ev.Modified | None = None  # How a person changed what the model asked for.

    @property
    def settled(self) -> bool:
        return self.phase in ("done", "skipped", "failed")

    @property
    def step(self) -> str:
        """The step in whose visit it was made, from an id such as `3.pay~1/1`."""
        return re.split("[.~/]", self.id)[1]

    @property
    def effective(self) -> JsonObject:
        """The arguments that people are shown and that the tool gets."""
        return self.arguments if self.resolved is None else self.resolved

    @property
    def approved_by(self) -> tuple[str, ...]:
        """Who has approved it in its latest request."""
        return self.votes.get(self.voting_on, ())

    @property
    def attempt(self) -> int:
        return self.started.attempt if self.started else 0

    @property
    def wrote(self) -> bool:
        return self.started is not None and self.started.key is not None

    @property
    def value(self) -> Json:
        return self.next.updates if self.next else self.result

    @property
    def name(self) -> str:
        return f"the {self.role} of {self.tool}" if self.of else self.tool

    @property
    def undo_id(self) -> str:
        return f"{self.id}#undo"


class Turn(Struct, frozen=True, dict=True):
    text: str
    calls: tuple[str, ...]
    problem: str | None
    tokens: int = 0
    took: Millis = 0
    cost: float = 0
    repeat: bool = False
    advice: str | None = None  # From the person who let a stopped agent go on.

    @cached_property
    def wording(self) -> list[Any]:
        """What the last prompt made of it, kept for the next. No decision rests on this."""
        return []


class Loop(Struct, frozen=True):
    """The agent of the present step."""

    turns: tuple[Turn, ...] = ()
    limits_reset_at: int = 0  # Limits count from this turn.
    failures: tuple[ev.ModelFailed, ...] = ()
    intent: ev.IntentFound | None = None
    layout: ev.Condensed = ev.Condensed()
    stopped: ev.Problem | None = None
    stopped_at: int = 0


class Values(Struct, frozen=True):
    """A workflow's state, with who set each field, oldest first."""

    data: JsonObject = {}
    sources: dict[str, str] = {}

    def updated(self, data: JsonObject, sources: dict[str, str]) -> "Values":
        kept = {name: source for name, source in self.sources.items() if name not in sources}
        return Values(self.data | data, kept | sources)


class Change(Struct, frozen=True):
    """Something that a person did which can alter what the task goes on to do."""

    by: ev.Person
    kind: Literal["state", "call", "skip", "lapsed_skip", "answer", "result", "rerun"]
    subject: str  # A step or a tool.
    after: JsonObject = {}
    before: JsonObject = {}


class Skip(Struct, frozen=True):
    event: ev.StepOverridden
    changes_before: int  # How many changes the task had had when the skip was asked for.

    @property
    def people(self) -> tuple[ev.Person, ...]:
        return (*self.event.seconded_by, ev.author(self.event))


class ClosedRequest(Struct, frozen=True):
    request: ev.Request
    by: str | None  # Who settled or replaced it, and so knows that it is over.


class Visit(Struct, frozen=True, dict=True):
    """One stay in a step, with what a rewind needs to come back to it."""

    step: str
    path: str
    entered_at: Instant
    before: Values
    effects_before: int = 0
    changed: frozenset[str] = frozenset()  # The fields that people changed on the way in.
    why: str | None = None
    turns: tuple[Turn, ...] = ()  # Its agent's, once the visit is over.
    skip: Skip | None = None
    entered_with: JsonObject = {}  # The state, after the changes on the way in.
    changes: tuple[Change, ...] = ()
    changes_by_end: int = 0  # How many changes the task had had when the visit ended.
    updated: tuple[str, ...] = ()  # The fields that its answer set.
    inherited: bool = False  # It took place in a task that this one was forked from.

    @cached_property
    def traces(self) -> dict[object, Any]:
        """What `influence` has worked out up to the end of this visit. It is only a cache."""
        return {}


class TaskState(Struct, frozen=True):
    accepted: ev.TaskAccepted
    values: Values
    visit: Visit
    reply_to: tuple[ev.ReplyAddress, ...] = ()
    past: Log[Visit] = field(default_factory=Log)
    visits_to: dict[str, int] = {}  # By step, in `past`.
    generation: int = 0
    size: int = 0  # Of the journal's events, in bytes.
    calls: Table[Call] = field(default_factory=Table)
    has_written: bool = False
    open_writes: tuple[str, ...] = ()  # Every write whose outcome may still be unknown.
    effects: Log[str] = field(default_factory=Log)
    effect_tools: frozenset[str] = frozenset()
    undone_above: int | None = None  # The present undo has dealt with the effects past this place.
    loop: Loop = Loop()
    history: tuple[ev.Exchange, ...] | None = None

    # People.
    asking: ev.RequestOpened | None = None
    reminded: bool = False
    undelivered: str | None = None
    requests_opened: int = 0
    request_closed_at: Instant = 0
    closed_requests: Log[ClosedRequest] = field(default_factory=Log)
    expired: tuple[str, ...] = ()
    tiers: dict[ev.ApprovalStep, int] = {}  # By step and tool, so no edit undoes an escalation.
    overruled: frozenset[str] = frozenset()
    changes: Log[Change] = field(default_factory=Log)  # All so far, whatever was rewound since.
    pending_edits: dict[str, frozenset[str]] = {}  # The fields to change on the way into each step.
    last_edit: dict[str, ev.Modified] = {}  # By field.
    skips: dict[str, Skip] = {}
    skip_votes: tuple[ev.SkipProposed, ...] = ()
    rewind: ev.Modified | None = None
    rewound: ev.Modified | None = None
    verdicts: dict[tuple[str, str], ev.Intervened] = {}

    # Forks.
    inherited: tuple[str, ...] = ()  # What the tasks that this one was forked from left behind.
    denied: tuple[str, ...] = ()  # Their writes that only a person says did not happen.
    fork: ev.ForkMade | None = None

    stop: ev.Stopping | None = None
    finished: ev.TaskFinished | None = None

    @property
    def request(self) -> ev.Request | None:
        return self.asking.request if self.asking else None

    @property
    def next_turn(self) -> str:
        return turn_path(self, len(self.loop.turns))

    @property
    def unsettled_writes(self) -> list[Call]:
        writes = (self.calls[name] for name in self.open_writes)
        return [write for write in writes if write.phase in ("running", "unknown")]

    @property
    def unsettled_write(self) -> Call | None:
        return next(iter(self.unsettled_writes), None)

    @property
    def standing(self) -> list[Call]:
        """The effects that have not been undone, oldest first."""
        effects = [self.calls[call_id] for call_id in self.effects]
        undos = (self.calls.get(effect.undo_id) for effect in effects)
        return [
            e for e, undo in zip(effects, undos, strict=True) if not undo or undo.phase != "done"
        ]

    @property
    def left_behind(self) -> tuple[str, ...]:
        """Every write, inherited ones too, that stands or may stand."""
        unknown = [write for write in self.unsettled_writes if write.role == "tool"]
        return (*self.inherited, *(call.id for call in (*self.standing, *unknown)))

    @property
    def denials(self) -> list[Call]:
        """The writes, inherited ones too, that only a person says did not happen."""
        left = self.left_behind
        denied = (call for call in self.calls.values() if call.denial and call.role == "tool")
        return [call for call in denied if call.phase != "done" and call.id not in left]

    @property
    def visits(self) -> tuple[Visit, ...]:
        return (*self.past, self.visit)

    def calls_of(self, visit: Visit) -> list[Call]:
        """The tool calls of a visit, except those of the present agent."""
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
        return self.rewind is not None or bool(self.stop and self.stop.undo and self.has_written)

    def is_denial(self, event: ev.RequestDecided) -> bool:
        """Of an event that has just been applied."""
        return event.decision == "retry" and any(c.denial == event for c in self.calls.values())

    def tier(self, approval_step: ev.ApprovalStep) -> int:
        return self.tiers.get(approval_step, 0)

    def key(self, call: Call) -> str:
        """The idempotency key: the same on every attempt, and for no other call."""
        return digest(self.accepted.run_id, call.id, call.tool, call.arguments)

    def with_call(self, call: Call) -> "TaskState":
        return replace(self, calls=self.calls.with_item(call.id, call))

    def changed(self, change: Change) -> "TaskState":
        """Record a change. Votes for a skip were given without it, so they no longer count."""
        visit = replace(self.visit, changes=(*self.visit.changes, change))
        return replace(self, visit=visit, changes=self.changes.plus(change), skip_votes=())


def turn_path(task: TaskState, index: int) -> str:
    return in_generation(f"{task.visit.path}/{index + 1}", task.generation)


def in_generation(path: str, generation: int) -> str:
    return f"{path}~{generation}" if generation else path


def signatures(call: Call) -> set[str]:
    """Calls that would do the same thing share one of these."""
    return {digest(call.tool, call.arguments), digest(call.tool, call.effective)}


def cache_key(accepted: ev.TaskAccepted, call: Call) -> str:
    """A read's name in the cache. A tool can answer by requester and context, so those count."""
    asked = digest(call.tool, call.arguments, accepted.requester, accepted.context)
    return f"{accepted.tenant}:{asked}"


def person(name: str) -> str:
    """A person, as the source of a state field."""
    return f"person:{name}"
