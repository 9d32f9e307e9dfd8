"""Erases the tasks whose retention period is over, after archiving them if there is an archive."""

import asyncio
import gzip
import logging
import os
import secrets
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from msgspec import DecodeError

from handrail.core.fold import replay
from handrail.core.model.state import TaskState
from handrail.engine.context import AppContext
from handrail.engine.outgoing import message_ids
from handrail.intervention.admin.erasure import unsettled_call
from handrail.store import CommandFailed, NewerFormat, StoreUnavailable
from handrail.store.admin import AdminStore
from handrail.store.journal import JournalSlice
from handrail.util.json import encode
from handrail.util.time import Instant, Millis, to_datetime

log = logging.getLogger(__name__)

IDLE_SECONDS = 60  # The pause after a pass that found nothing to erase.
SECONDS_BETWEEN_BATCHES = 0.1
BATCH = 500
BATCH_BYTES = 32 << 20
LOCK_DURATION: Millis = 120_000
# A task that cannot be erased yet is postponed by this long, so that it does not fill every batch.
POSTPONE_BY: Millis = 3_600_000


async def run(app: AppContext) -> NoReturn:
    while True:
        due = 0
        try:
            with suppress(StoreUnavailable):
                due = await sweep(app)
        except OSError as error:
            extra = {"event": "archive_failed"}
            log.error("nothing is erased, because the archive failed: %s", error, extra=extra)
        await asyncio.sleep(SECONDS_BETWEEN_BATCHES if due else IDLE_SECONDS)


async def sweep(app: AppContext) -> int:
    """Erases one batch of expired tasks, and returns the size of the batch.

    The size includes tasks that could not be erased. Returns 0 if another replica holds the lock,
    since only one may erase at a time.
    """
    admin_store, holder = app.store.admin, secrets.token_hex(8)
    refs = await admin_store.list_expired(app.project.retention, BATCH)
    if not refs or not await admin_store.hold_lock("retention", holder, LOCK_DURATION):
        return 0
    try:
        await _archive_and_erase(app, admin_store, refs)
    finally:
        await admin_store.hold_lock("retention", holder, 0)
    return len(refs)


async def _archive_and_erase(app: AppContext, admin_store: AdminStore, refs: Sequence[str]) -> None:
    project, size = app.project, 0
    journals: list[JournalSlice] = []
    outbox_ids: dict[str, list[str]] = {}
    postponed: list[str] = []
    for ref in refs:
        try:
            journal = await app.store.journal.read(ref)
        except (NewerFormat, CommandFailed, DecodeError):
            postponed.append(ref)
            continue
        task = replay(journal.events) if journal.events else None
        if task and (why := _reason_to_keep(task)):
            extra = {"event": "task_kept", "task": ref}
            log.warning("%s is kept until an operator erases it: %s", ref, why, extra=extra)
            await admin_store.exempt_from_retention(ref)
        else:
            journals.append(journal)
            outbox_ids[journal.ref] = message_ids(task, journal.version) if task else []
        if (size := size + len(encode(journal.events))) > BATCH_BYTES:
            break
    if project.archive and journals:
        await asyncio.to_thread(_archive, project.archive, journals, app.now())
    # `erase` is given the journal's version as it was read and archived, so a journal that has
    # grown since then is not erased.
    erasures = (
        admin_store.erase(journal.ref, journal.version, message_ids=outbox_ids[journal.ref])
        for journal in journals
    )
    results = await asyncio.gather(*erasures, return_exceptions=True)
    postponed += (
        journal.ref for journal, result in zip(journals, results, strict=True) if result != "erased"
    )
    later = app.now() - project.retention + POSTPONE_BY
    await asyncio.gather(*(admin_store.set_finished_at(ref, later) for ref in postponed))


def _reason_to_keep(task: TaskState) -> str | None:
    """Says why only an operator may erase this task. Returns None if retention may."""
    if write := unsettled_call(task):
        return f"{write.name} is not settled"
    if task.finished and (not_undone := task.finished.not_undone):
        return f"{not_undone[0].tool} was not undone"
    return None


def _archive(root: Path, journals: Sequence[JournalSlice], now: Instant) -> None:
    """Writes one gzipped file of journals for each tenant, and returns once all are on disk.

    A missing `root` is an error and is not created, because it may be a mount that has failed.
    """
    by_tenant: dict[str, list[bytes]] = {}
    for journal in journals:
        tenant, _, task_id = journal.ref.partition(":")
        line = encode({"tenant": tenant, "task_id": task_id, "events": journal.events})
        by_tenant.setdefault(tenant, []).append(line + b"\n")
    name = f"{to_datetime(now):%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}.jsonl.gz"
    for tenant, lines in by_tenant.items():
        (directory := root / tenant).mkdir(exist_ok=True)
        partial = directory / f".{name}"
        try:
            partial.touch(0o600)  # Archived journals are not masked, so only the owner may read.
            partial.write_bytes(gzip.compress(b"".join(lines)))
            _fsync(partial)
            partial.rename(directory / name)
        finally:
            partial.unlink(missing_ok=True)
        _fsync(directory)
    _fsync(root)


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
