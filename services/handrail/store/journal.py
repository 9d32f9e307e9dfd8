"""Journals: how they begin, grow and are read."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from handrail.api.filters import tags
from handrail.api.responses import Status, TaskView
from handrail.core.fold import replay
from handrail.core.masking import Mask
from handrail.core.model.events import (
    AnyEvent,
    CallStarted,
    Exchange,
    ModelFailed,
    ModelReplied,
    TaskAccepted,
)
from handrail.core.model.flow import Flow
from handrail.store.formats import FORMAT, NewerFormat, read_view
from handrail.store.gates import RefusedReservation, Reservation
from handrail.store.outbox import OutboxMessage
from handrail.store.redis.connection import Connection, StoreUnavailable, retry_while_unavailable
from handrail.store.views import Sensitive, Watch
from handrail.util.json import encode
from handrail.util.time import Instant, Millis

Move: TypeAlias = Literal["stay", "park", "wake", "finish"]
Admission: TypeAlias = Literal[
    "accepted",
    "blocked",
    "conflict",
    "key_taken",
    "erased",
    "full",
    "no_memory",
    "repeated",
    "merged",
]

IDEMPOTENCY_WINDOW: Millis = 24 * 3_600_000


class StoreFull(StoreUnavailable):
    """Redis needs the memory that it has left for the tasks that it already holds."""


class JournalEntry(Struct, forbid_unknown_fields=True):
    """One commit, as it is stored."""

    format: int
    commit: str
    events: Sequence[AnyEvent]


class JournalSlice(Struct, frozen=True):
    """The events after some version, and the version that they lead to."""

    ref: str
    version: int
    events: list[AnyEvent]
    draft: str = ""  # What has been shown of an answer that is still being written.
    last: str = ""  # The id of the last commit among them.


class DedupWindow(Struct, frozen=True):
    """Submissions of one name within the window are remembered, and merged if that is asked."""

    name: str
    window: Millis
    merge: bool


class SubmissionTerms(Struct, frozen=True):
    """What a repeat must share with a task besides its content. A later release may store more."""

    at: Instant
    role: str | None = None
    webhook: str | None = None
    start_at: Instant | None = None


class EarlierTask(Struct, frozen=True):
    """The task that a submission repeats, or was merged into."""

    ref: str
    terms: SubmissionTerms


class Commit(Struct, frozen=True, kw_only=True):
    ref: str
    version: int
    lease: str | None
    events: Sequence[AnyEvent]
    move: Move
    status: Status | None = None
    view: TaskView | None = None
    due: Instant | None = None
    line: str | None = None
    progress: bool = False
    letters: Sequence[OutboxMessage] = ()
    deliveries: Collection[str] = ()  # Their queues.
    asking: bool | None = None  # Whether a request is open now, if that has changed.
    reservations: Sequence[Reservation] = ()
    ended: Mapping[str, Millis] = {}  # Work that held a pass, and how long it took.
    id: str = ""  # By default a new one.
    follows: str = ""  # The id of the commit that made `version`, if that is to be checked.


class Committed(Struct, frozen=True):
    runnable: int
    watch: int
    degraded_gates: Collection[bytes]


class Fenced(Struct, frozen=True):
    pass


_entry = msgspec.json.Decoder(JournalEntry)
_flow = msgspec.json.Decoder(Flow)


def decode(ref: str, version: int, stored: Sequence[bytes], draft: str = "") -> JournalSlice:
    try:
        entries = [_entry.decode(entry) for entry in stored]
    except msgspec.ValidationError as error:
        raise NewerFormat(error) from error
    if any(entry.format > FORMAT for entry in entries):
        raise NewerFormat(f"this one reads up to format {FORMAT}")
    events = [event for entry in entries for event in entry.events]
    return JournalSlice(
        ref, version + len(stored), events, draft, entries[-1].commit if entries else ""
    )


def _earlier(ref: bytes, first_entry: bytes) -> EarlierTask:
    events = msgspec.json.decode(first_entry)["events"]
    accepted = next(event for event in events if event["type"] == "task_accepted")
    return EarlierTask(ref.decode(), msgspec.convert(accepted, SubmissionTerms))


def new_commit_id() -> str:
    return secrets.token_hex(6)


def _new_entry(events: Sequence[AnyEvent], commit_id: str = "") -> bytes:
    return encode(JournalEntry(FORMAT, commit_id or new_commit_id(), events)) if events else b""


class Journal:
    def __init__(self, redis: Connection, sensitive: Sensitive) -> None:
        self._redis, self._sensitive = redis, sensitive

    async def accept(
        self,
        ref: str,
        event: TaskAccepted,
        *,
        digest: str,
        flow: Flow,
        view: TaskView,
        watch: Watch,
        lane: str | None,
        twins: Sequence[DedupWindow],
        following: Sequence[AnyEvent] = (),
        idle: Millis = 0,
        priority: int = 0,
        max_queued: int | None = None,
        claim: str | None = None,
    ) -> tuple[Admission, EarlierTask | None]:
        """What became of the submission, and the earlier task that stands for it.

        With `idle`, the lane is a conversation, which starts afresh after so long a silence.
        `claim` names an idempotency key, under which no other ref is accepted for a time.
        """
        ordering = (idle, event.start_at or 0, priority, max_queued or 0)
        findable = (event.at, encode(tags(event.agent, event.labels)))
        stored = (_new_entry([event, *following]), view.model_dump_json(), int(watch), lane or "")
        while True:
            word, *other = await self._redis.script(
                "accept",
                ref,
                digest,
                event.flow,
                *stored,
                encode(twins),
                *ordering,
                *findable,
                claim or "",
                IDEMPOTENCY_WINDOW,
                replicated=True,
            )
            if word != b"no_flow":
                return word.decode(), _earlier(*other) if other else None
            await self._redis.script("put", self._flow_key(event.flow), encode(flow))

    async def commit(
        self, commit: Commit
    ) -> Committed | Fenced | RefusedReservation | JournalSlice:
        """A Tail is a conflict: the events that were missed. A lease's holder outwaits outages."""
        arguments = (
            commit.ref,
            commit.version,
            commit.lease or "",
            _new_entry(commit.events, commit.id),
            commit.move,
            commit.status or "",
            commit.view.model_dump_json() if commit.view else "",
            commit.due or "",
            commit.line or "",
            int(commit.progress),
            int(any(isinstance(event, ModelReplied | ModelFailed) for event in commit.events)),
            "" if commit.asking is None else int(commit.asking),
            encode(commit.reservations) if commit.reservations else "",
            commit.follows,
            encode(commit.ended) if commit.ended else "",
            *(part for letter in commit.letters for part in (letter.id, encode(letter))),
            *(part for queue in commit.deliveries for part in (queue, "")),
        )
        # What others will act on must survive a failover: an intent, a verdict, a letter.
        intends = any(isinstance(event, CallStarted) and event.key for event in commit.events)
        replicated = intends or bool(commit.letters) or not commit.lease
        attempt = partial(self._redis.script, "commit", *arguments, replicated=replicated)
        reply = await (retry_while_unavailable(attempt) if commit.lease else attempt())
        if reply[0] == b"committed":
            return Committed(*reply[1:])
        if reply[0] == b"refused":
            return RefusedReservation(
                commit.reservations[reply[1]], reply[2].decode(), reply[3] or None
            )
        return Fenced() if reply[0] == b"fenced" else decode(commit.ref, commit.version, reply[1])

    async def read(self, ref: str, version: int = 0, replicated: bool = False) -> JournalSlice:
        """No events and version 0 if there is no such task."""
        found, entries, draft = await self._redis.script(
            "read", ref, version, replicated=replicated
        )
        return self._tail(found, version, entries, draft)

    def _tail(self, ref: bytes, version: int, entries: list[bytes], draft: bytes) -> JournalSlice:
        tail = decode(ref.decode(), version, entries, draft.decode())
        if tail.events and isinstance(first := tail.events[0], TaskAccepted):
            tail.events[0] = self._with_todays_fields(first)
        return tail

    def _with_todays_fields(self, accepted: TaskAccepted) -> TaskAccepted:
        """A field that a deploy has made sensitive is masked in earlier tasks too."""
        fields = {*accepted.sensitive, *self._sensitive(accepted.tenant, accepted.agent)}
        return replace(accepted, sensitive=tuple(sorted(fields))) if fields else accepted

    async def read_part(self, ref: str, version: int, size: int) -> tuple[JournalSlice, int]:
        """Read about `size` bytes from a version on. Also says the journal's latest version."""
        found, entries, draft, latest = await self._redis.script("read_part", ref, version, size)
        return self._tail(found, version, entries, draft), latest

    async def draft(self, ref: str, lease: str, text: str) -> None:
        await self._redis.script("draft", ref, lease, text)

    async def recall(self, ref: str, keep: int) -> tuple[Exchange, ...]:
        """Return the earlier turns of a task's conversation. A real turn recalls no dry run."""
        exchanges, is_dry = [], None
        for entry, view in reversed(await self._redis.script("recall", ref, keep)):
            accepted = decode(ref, 0, [entry]).events[0]
            assert isinstance(accepted, TaskAccepted)
            if accepted.dry_run:  # Version 0.1.0 stored dry runs among the real turns.
                is_dry = await self._is_dry_run(ref) if is_dry is None else is_dry
                if not is_dry:
                    continue
            exchange = Exchange(accepted.state["input"], read_view(view).output)
            if self._with_todays_fields(accepted).sensitive:
                # The view is masked, and only the journal says which values are sensitive.
                events = (await self.read(f"{accepted.tenant}:{accepted.task_id}")).events
                if not (events and (task := replay(events)).finished):
                    continue  # It has just been erased.
                said = [exchange.input, task.finished.ending.output]
                exchange = Exchange(said[0], said[1], Mask.of(task).secrets_in(said))
            exchanges.append(exchange)
        return tuple(exchanges)

    async def _is_dry_run(self, ref: str) -> bool:
        tail, _ = await self.read_part(ref, 0, 1)
        return any(isinstance(event, TaskAccepted) and event.dry_run for event in tail.events)

    async def flow(self, flow_hash: str) -> Flow:
        try:
            return _flow.decode(await self._redis.command("GET", self._flow_key(flow_hash)))
        except msgspec.ValidationError as error:
            raise NewerFormat(error) from error

    def _flow_key(self, flow_hash: str) -> str:
        return f"{self._redis.prefix}flow:{flow_hash}"
