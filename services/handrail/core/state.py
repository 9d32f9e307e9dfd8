"""What is known about a task. Never stored: it is the fold of the journal."""

from functools import cached_property
from typing import Any, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from handrail.core import events as ev
from handrail.core.flow import Next
from handrail.core.values import Instant, Json, JsonObject, Millis, digest

Phase: TypeAlias = Literal["planned", "running", "retrying", "unknown", "done", "skipped", "failed"]


class Call(Struct, frozen=True):
    id: str  # The step's path and generation. A call's tool and arguments never change.
    tool: str
    arguments: JsonObject
    role: ev.Role = "tool"
    of: str | None = None  # The call that this one undoes, guards or reconciles.
    phase: Phase = "planned"
    approved_by: tuple[str, ...] = ()
    intent: ev.CallStarted | None = None
    failures: int = 0
    began_at: Instant = 0
    ended_at: Instant = 0  # When its last attempt did.
    retry_after: Millis = 0
    revivals: int = 0  # How often a person asked for a retry.
    doubt: bool = False  # An attempt before the latest may have had its effect.
    proven: bool = False  # One did, and its worker has said so late.
    unbounded: bool = False  # One may still be running, so "not yet" does not mean "never".
    result: Json = None
    cleaned: str | None = None
    next: Next | None = None
    error: str | None = None
    cause: ev.Cause | None = None
    note: str | None = None  # What the model must know besides the result.
    by: str | None = None  # The person who settled it.
    denial: ev.RequestDecided | None = None  # A person said that an attempt did not happen.
    edit: ev.Modified | None = None  # How a person changed what the model asked for.

    @property
    def settled(self) -> bool:
        return self.phase in ("done", "skipped", "failed")

    @property
    def attempt(self) -> int:
        return self.intent.attempt if self.intent else 0

    @property
    def wrote(self) -> bool:
        return self.intent is not None and self.intent.key is not None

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
    forgiven: int = 0  # Limits count from this turn.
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
        kept = {field: source for field, source in self.sources.items() if field not in sources}
        return Values(self.data | data, kept | sources)


class Visit(Struct, frozen=True):
    """One stay in a step, with what a rewind needs to come back to it."""

    step: str
    path: str
    entered_at: Instant
    before: Values
    effects_before: int = 0
    changed: frozenset[str] = frozenset()  # The fields that people changed on the way in.
    why: str | None = None
    turns: tuple[Turn, ...] = ()  # Its agent's, once the visit is over.
    skip: ev.StepOverridden | None = None


class TaskState(Struct, frozen=True):
    accepted: ev.TaskAccepted
    values: Values
    visit: Visit
    reply_to: tuple[ev.ReplyAddress, ...] = ()
    past: tuple[Visit, ...] = ()
    generation: int = 0
    size: int = 0  # Of the journal's events, in bytes.
    calls: dict[str, Call] = {}
    last_write: str | None = None
    effects: tuple[str, ...] = ()
    loop: Loop = Loop()
    history: tuple[ev.Exchange, ...] | None = None

    # People.
    asking: ev.RequestOpened | None = None
    reminded: bool = False
    undelivered: str | None = None
    requests_opened: int = 0
    request_closed_at: Instant = 0
    expired: tuple[str, ...] = ()
    tiers: dict[tuple[str, str], int] = {}  # By step and tool, so no edit undoes an escalation.
    overruled: frozenset[str] = frozenset()
    changes: dict[str, frozenset[str]] = {}  # The fields to change on the way into each step.
    last_word: Values = Values()  # What people last said that each should be.
    skips: dict[str, ev.StepOverridden] = {}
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
    def unsettled_write(self) -> Call | None:
        call = self.calls[self.last_write] if self.last_write else None
        return call if call and call.phase in ("running", "unknown") else None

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
        write = self.unsettled_write
        unknown = [write] if write and write.role == "tool" else []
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
        own = (call for call in self.calls.values() if call.id.startswith(f"{visit.path}/"))
        return [call for call in own if call.role == "tool"]

    @property
    def undoing(self) -> bool:
        return self.rewind is not None or bool(self.stop and self.stop.undo and self.last_write)

    def is_denial(self, event: ev.RequestDecided) -> bool:
        """Of an event that has just been applied."""
        return event.decision == "retry" and any(c.denial == event for c in self.calls.values())

    def tier(self, call: Call) -> int:
        return self.tiers.get((self.visit.step, call.tool), 0)

    def key(self, call: Call) -> str:
        """The idempotency key: the same on every attempt, and for no other call."""
        return digest(self.accepted.run_id, call.id, call.tool, call.arguments)

    def having(self, call: Call) -> "TaskState":
        return replace(self, calls={**self.calls, call.id: call})


def turn_path(task: TaskState, index: int) -> str:
    return in_generation(f"{task.visit.path}/{index + 1}", task.generation)


def in_generation(path: str, generation: int) -> str:
    return f"{path}~{generation}" if generation else path


def signature(call: Call) -> str:
    """Equal for calls that would do the same thing."""
    return digest(call.tool, call.arguments)


def read_name(accepted: ev.TaskAccepted, call: Call) -> str:
    """A read's name in the cache. A tool can answer by requester and context, so those count."""
    asked = digest(call.tool, call.arguments, accepted.requester, accepted.context)
    return f"{accepted.tenant}:{asked}"


def person(name: str) -> str:
    """A person, as the source of a state field."""
    return f"person:{name}"
