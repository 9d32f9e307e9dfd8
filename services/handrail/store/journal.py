"""Appends to tasks' journals and reads them, along with the flow snapshots that they name."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct
from msgspec.structs import replace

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
from handrail.store.primitives import set_key
from handrail.store.redis.connection import Connection, retry_while_unavailable
from handrail.store.redis.scripts import SCRIPTS, Argument
from handrail.store.views import SensitiveFields
from handrail.util.json import encode
from handrail.util.time import Instant, Millis

Move: TypeAlias = Literal[
    "stay",  # The task keeps its lease, or its place in whichever queue it is in.
    "park",  # The task gives up its lease, and waits.
    # The task becomes runnable, unless someone else holds its lease, or it is waiting for its turn
    # in a serial queue.
    "wake",
    "finish",  # The task has ended.
]


class JournalEntry(Struct, forbid_unknown_fields=True):
    """Holds the events of one commit, as they are stored."""

    format: int
    commit: str  # A random id, which makes every entry unique.
    events: Sequence[AnyEvent]


class JournalSlice(Struct, frozen=True):
    """Holds the events of consecutive entries of one journal."""

    ref: str
    version: int  # The journal's length up to and including these entries.
    events: list[AnyEvent]
    draft: str = ""  # The text so far of an answer that the model is still writing.
    last_commit_id: str = ""


class Commit(Struct, frozen=True, kw_only=True):
    """Describes one append to a journal, and all that is changed atomically with it."""

    ref: str
    version: int  # The journal's length as the caller knows it.
    lease: str | None  # None if the caller does not own the task.
    events: Sequence[AnyEvent]
    move: Move
    status: Status | None = None
    view: TaskView | None = None
    due: Instant | None = None  # When to wake a task that parks.
    wait_at: str | None = None  # If given, it parks in this gate's wait queue and ignores `due`.
    progress: bool = False  # Resets the task's count of expired leases.
    messages: Sequence[OutboxMessage] = ()
    deliveries: Collection[str] = ()  # The delivery queues to add the task to.
    asking: bool | None = None  # Whether the task has an open request, if that has changed.
    reservations: Sequence[Reservation] = ()
    # The duration of each call whose reservation is to be released, by `Reservation.work`.
    ended_calls: Mapping[str, Millis] = {}
    id: str = ""  # By default, a new id is made.
    follows: str = ""  # If given, the journal's last entry must have this commit id.


class Committed(Struct, frozen=True):
    """Says that a commit is stored."""

    runnable: int  # How many tasks it made runnable.
    watch: int
    degraded_gates: Collection[bytes]


class Fenced(Struct, frozen=True):
    """Says that a commit was rejected, and that repeating it would not help.

    The lease is lost, the task is gone, or a failover lost entries that the commit builds on.
    """


_entry_decoder = msgspec.json.Decoder(JournalEntry)
_flow_decoder = msgspec.json.Decoder(Flow)


def new_commit_id() -> str:
    return secrets.token_hex(6)


def encode_entry(events: Sequence[AnyEvent], commit_id: str = "") -> bytes:
    return encode(JournalEntry(FORMAT, commit_id or new_commit_id(), events))


def decode_entries(
    ref: str, version: int, stored: Sequence[bytes], draft: str = ""
) -> JournalSlice:
    """Decodes the entries that follow `version`. Raises NewerFormat."""
    try:
        entries = [_entry_decoder.decode(entry) for entry in stored]
    except msgspec.ValidationError as error:
        raise NewerFormat(error) from error
    if any(entry.format > FORMAT for entry in entries):
        raise NewerFormat(f"this release reads up to format {FORMAT}")
    events = [event for entry in entries for event in entry.events]
    last_commit_id = entries[-1].commit if entries else ""
    return JournalSlice(ref, version + len(stored), events, draft, last_commit_id)


class Journal:
    def __init__(self, redis: Connection, sensitive_fields: SensitiveFields) -> None:
        self._redis = redis
        self._sensitive_fields = sensitive_fields

    async def commit(
        self, commit: Commit
    ) -> Committed | Fenced | RefusedReservation | JournalSlice:
        """Stores a commit. If another commit came first, returns the missed events instead.

        A commit with a lease is retried for as long as Redis is unavailable.
        """
        attempt = partial(
            self._redis.script,
            "commit",
            *_commit_arguments(commit),
            replicated=_must_survive_failover(commit),
        )
        result, *details = await (retry_while_unavailable(attempt) if commit.lease else attempt())
        if result == b"committed":
            return Committed(*details)
        if result == b"refused":
            index, reason, retry_at = details
            return RefusedReservation(commit.reservations[index], reason.decode(), retry_at or None)
        if result == b"fenced":
            return Fenced()
        (missed_entries,) = details
        return decode_entries(commit.ref, commit.version, missed_entries)

    async def read(self, ref: str, version: int = 0, replicated: bool = False) -> JournalSlice:
        """Returns the events after `version`. A task that does not exist has none.

        With `replicated`, returns only once the Redis replicas have those events too.
        """
        found_ref, entries, draft = await self._redis.script(
            "read", ref, version, replicated=replicated
        )
        return self._slice(found_ref, version, entries, draft)

    async def read_part(self, ref: str, version: int, size: int) -> tuple[JournalSlice, int]:
        """Returns about `size` bytes of events after `version`, and the latest version."""
        found_ref, entries, draft, latest = await self._redis.script(
            "read_part", ref, version, size
        )
        return self._slice(found_ref, version, entries, draft), latest

    async def save_draft(self, ref: str, lease: str, text: str) -> None:
        """Shows a task's watchers the text so far of the answer that its model is writing."""
        await self._redis.script("save_draft", ref, lease, text)

    async def read_conversation(self, ref: str, max_count: int) -> tuple[Exchange, ...]:
        """Returns the inputs and answers that precede a task in its conversation, oldest first.

        The exchanges of dry runs are returned only to another dry run.
        """
        exchanges = []
        is_dry_run = None  # This is looked up only if it is needed.
        for entry, view in reversed(await self._redis.script("read_conversation", ref, max_count)):
            accepted = decode_entries(ref, 0, [entry]).events[0]
            assert isinstance(accepted, TaskAccepted)
            if accepted.dry_run:  # Version 0.1.0 stored dry runs in the real conversation.
                if is_dry_run is None:
                    is_dry_run = await self._is_dry_run(ref)
                if not is_dry_run:
                    continue
            exchange = Exchange(accepted.state["input"], read_view(view).output)
            if self._with_current_sensitive_fields(accepted).sensitive:
                # Read the earlier task's journal, because its view is masked. Only the journal has
                # the real output, and says which values are sensitive.
                events = (await self.read(f"{accepted.tenant}:{accepted.task_id}")).events
                if not (events and (task := replay(events)).finished):
                    continue  # The earlier task has just been erased.
                output = task.finished.ending.output
                sensitive_values = Mask.of(task).secrets_in([exchange.input, output])
                exchange = Exchange(exchange.input, output, sensitive_values)
            exchanges.append(exchange)
        return tuple(exchanges)

    async def flow(self, flow_hash: str) -> Flow:
        """Returns a flow snapshot. Raises NewerFormat."""
        stored = await self._redis.command("GET", self._flow_key(flow_hash))
        try:
            return _flow_decoder.decode(stored)
        except msgspec.ValidationError as error:
            raise NewerFormat(error) from error

    async def save_flow(self, flow_hash: str, flow: Flow) -> None:
        await set_key(self._redis, self._flow_key(flow_hash), encode(flow))

    def _slice(self, ref: bytes, version: int, entries: list[bytes], draft: bytes) -> JournalSlice:
        journal = decode_entries(ref.decode(), version, entries, draft.decode())
        if journal.events and isinstance(first := journal.events[0], TaskAccepted):
            journal.events[0] = self._with_current_sensitive_fields(first)
        return journal

    def _with_current_sensitive_fields(self, accepted: TaskAccepted) -> TaskAccepted:
        """Adds the fields that have become sensitive since the task was accepted."""
        fields = {*accepted.sensitive, *self._sensitive_fields(accepted.tenant, accepted.agent)}
        return replace(accepted, sensitive=tuple(sorted(fields))) if fields else accepted

    async def _is_dry_run(self, ref: str) -> bool:
        start, _ = await self.read_part(ref, version=0, size=1)
        return any(isinstance(event, TaskAccepted) and event.dry_run for event in start.events)

    def _flow_key(self, flow_hash: str) -> str:
        return f"{self._redis.prefix}flow:{flow_hash}"


def _commit_arguments(commit: Commit) -> list[Argument]:
    ends_model_call = any(isinstance(event, ModelReplied | ModelFailed) for event in commit.events)
    arguments = SCRIPTS["commit"].bind(
        ref=commit.ref,
        version=commit.version,
        move=commit.move,
        lease=commit.lease,
        follows=commit.follows,
        entry=encode_entry(commit.events, commit.id) if commit.events else None,
        status=commit.status,
        view=commit.view.model_dump_json() if commit.view else None,
        due=commit.due or None,
        wait_at=commit.wait_at,
        progress=1 if commit.progress else None,
        clear_draft=1 if ends_model_call else None,
        asking=None if commit.asking is None else int(commit.asking),
        reservations=encode(commit.reservations) if commit.reservations else None,
        ended_calls=encode(commit.ended_calls) if commit.ended_calls else None,
        deliveries=encode(list(commit.deliveries)) if commit.deliveries else None,
        message_count=len(commit.messages) or None,
    )
    # Each message is an argument of its own, so that Lua never has to parse or copy its body.
    for message in commit.messages:
        arguments += message.id, encode(message)
    return arguments


def _must_survive_failover(commit: Commit) -> bool:
    """Returns whether someone outside the fleet will act on the commit.

    That is so for a write's start record, an outbox message, and any commit without a lease, such
    as an intervention. These commits wait until the Redis replicas have them.
    """
    starts_write = any(isinstance(event, CallStarted) and event.key for event in commit.events)
    return starts_write or bool(commit.messages) or not commit.lease
