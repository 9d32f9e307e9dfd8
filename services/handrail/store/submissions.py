"""Stores new tasks, and recognises the submissions that duplicate earlier ones."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import msgspec
from msgspec import Struct

from handrail.api.filters import tags
from handrail.api.responses import TaskView
from handrail.core.model.events import AnyEvent, TaskAccepted
from handrail.core.model.flow import Flow
from handrail.store.constants import Watch
from handrail.store.journal import Journal, encode_entry
from handrail.store.redis.connection import Connection, StoreUnavailable
from handrail.store.redis.scripts import SCRIPTS
from handrail.util.json import encode
from handrail.util.time import Instant, Millis

# accept.lua explains each of these replies.
AcceptResult: TypeAlias = Literal[
    "accepted",
    "blocked",
    "repeated",
    "merged",
    "conflict",
    "key_taken",
    "erased",
    "full",
    "no_memory",
]

IDEMPOTENCY_WINDOW: Millis = 24 * 3_600_000


class StoreFull(StoreUnavailable):
    """Redis refuses new tasks, because the tasks that it holds need its remaining memory."""


class DedupWindow(Struct, frozen=True):
    """Tells Redis to keep the new task's ref under `name` for `window` milliseconds.

    With `merge`, if `name` already holds a task, the submission joins that task instead.
    """

    name: str
    window: Millis
    merge: bool


class SubmissionTerms(Struct, frozen=True):
    """Holds the fields of TaskAccepted that a repeated submission is compared with.

    Unlike TaskAccepted it ignores unknown fields, so a task that a later release stored can still
    be compared.
    """

    at: Instant
    role: str | None = None
    webhook: str | None = None
    start_at: Instant | None = None


class EarlierTask(Struct, frozen=True):
    """Identifies the task that a submission repeats, or was merged into."""

    ref: str
    terms: SubmissionTerms


class Submissions:
    def __init__(self, redis: Connection, journal: Journal) -> None:
        self._redis = redis
        self._journal = journal

    async def accept(
        self,
        ref: str,
        accepted: TaskAccepted,
        *,
        later_events: Sequence[AnyEvent] = (),
        digest: str,
        flow: Flow,
        view: TaskView,
        watch: Watch,
        priority: int = 0,
        max_queued: int | None = None,
        dedup_windows: Sequence[DedupWindow] = (),
        idempotency_key: str | None = None,
        serial_key: str | None = None,
        conversation_idle: Millis = 0,
    ) -> tuple[AcceptResult, EarlierTask | None]:
        """Stores a task whose journal begins with `accepted` and `later_events`.

        Returns what became of it, and the earlier task if it was repeated or merged. accept.lua
        explains the other arguments.
        """
        arguments = SCRIPTS["accept"].bind(
            ref=ref,
            digest=digest,
            flow=accepted.flow,
            entry=encode_entry([accepted, *later_events]),
            view=view.model_dump_json(),
            watch=int(watch),
            at=accepted.at,
            tags=encode(tags(accepted.agent, accepted.labels)),
            priority=priority or None,
            max_queued=max_queued or None,
            dedup_windows=encode(dedup_windows) if dedup_windows else None,
            idempotency_key=idempotency_key,
            idempotency_window=IDEMPOTENCY_WINDOW if idempotency_key else None,
            serial_key=serial_key,
            conversation_idle=conversation_idle or None,
            start_at=accepted.start_at or None,
        )
        while True:
            result, *earlier = await self._redis.script("accept", *arguments, replicated=True)
            if result != b"no_flow":
                return result.decode(), _earlier_task(*earlier) if earlier else None
            await self._journal.save_flow(accepted.flow, flow)


def _earlier_task(ref: bytes, first_entry: bytes) -> EarlierTask:
    events = msgspec.json.decode(first_entry)["events"]
    accepted = next(event for event in events if event["type"] == "task_accepted")
    return EarlierTask(ref.decode(), msgspec.convert(accepted, SubmissionTerms))
