"""Erases tasks that ended long ago, after archiving them if there is an archive."""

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
from handrail.intervention.admin.erasure import unsettled
from handrail.store import CommandFailed, NewerFormat, StoreUnavailable
from handrail.store.admin import AdminStore
from handrail.store.journal import JournalSlice
from handrail.util.json import encode
from handrail.util.time import Instant, to_datetime

log = logging.getLogger(__name__)

EVERY = 60
BETWEEN_BATCHES = 0.1
BATCH = 500
BATCH_BYTES = 32 << 20
HOLD = 120_000
SPARED_FOR = 3_600_000  # What cannot go yet must not block those behind it.


async def run(app: AppContext) -> NoReturn:
    while True:
        due = 0
        try:
            with suppress(StoreUnavailable):
                due = await sweep(app)
        except OSError as error:
            extra = {"event": "archive_failed"}
            log.error("nothing is erased, because the archive failed: %s", error, extra=extra)
        await asyncio.sleep(BETWEEN_BATCHES if due else EVERY)


async def sweep(app: AppContext) -> int:
    """One batch, by one replica at a time. Says how many tasks were due."""
    admin_store, holder = app.store.admin, secrets.token_hex(8)
    refs = await admin_store.list_expired(app.project.retention, BATCH)
    if not refs or not await admin_store.hold_lock("retention", holder, HOLD):
        return 0
    try:
        await _retire(app, admin_store, refs)
    finally:
        await admin_store.hold_lock("retention", holder, 0)
    return len(refs)


async def _retire(app: AppContext, admin_store: AdminStore, refs: Sequence[str]) -> None:
    project, size = app.project, 0
    tails: list[JournalSlice] = []
    letters: dict[str, list[str]] = {}
    spared: list[str] = []
    for ref in refs:
        try:
            tail = await app.store.journal.read(ref)
        except (NewerFormat, CommandFailed, DecodeError):
            spared.append(ref)
            continue
        task = replay(tail.events) if tail.events else None
        if task and (why := _reason_to_keep(task)):
            extra = {"event": "task_kept", "task": ref}
            log.warning("%s is kept until an operator erases it: %s", ref, why, extra=extra)
            await admin_store.exempt_from_retention(ref)
        else:
            tails.append(tail)
            letters[tail.ref] = message_ids(task, tail.version) if task else []
        if (size := size + len(encode(tail.events))) > BATCH_BYTES:
            break
    if project.archive and tails:
        await asyncio.to_thread(_archive, project.archive, tails, app.now())
    # Only the version that was archived is erased.
    erasures = (
        admin_store.erase(tail.ref, tail.version, message_ids=letters[tail.ref]) for tail in tails
    )
    fates = await asyncio.gather(*erasures, return_exceptions=True)
    spared += (tail.ref for tail, fate in zip(tails, fates, strict=True) if fate != "erased")
    later = app.now() - project.retention + SPARED_FOR
    await asyncio.gather(*(admin_store.set_finished_at(ref, later) for ref in spared))


def _reason_to_keep(task: TaskState) -> str | None:
    if write := unsettled(task):
        return f"{write.name} is not settled"
    if task.finished and (left := task.finished.not_undone):
        return f"{left[0].tool} was not undone"
    return None


def _archive(root: Path, tails: Sequence[JournalSlice], now: Instant) -> None:
    """Returns once every journal is on disk. `root` is not made: it may be a missing mount."""
    by_tenant: dict[str, list[bytes]] = {}
    for tail in tails:
        tenant, _, task_id = tail.ref.partition(":")
        line = encode({"tenant": tenant, "task_id": task_id, "events": tail.events})
        by_tenant.setdefault(tenant, []).append(line + b"\n")
    name = f"{to_datetime(now):%Y%m%dT%H%M%SZ}-{secrets.token_hex(4)}.jsonl.gz"
    for tenant, lines in by_tenant.items():
        (directory := root / tenant).mkdir(exist_ok=True)
        partial = directory / f".{name}"
        try:
            partial.touch(0o600)  # Journals are not masked.
            partial.write_bytes(gzip.compress(b"".join(lines)))
            _sync(partial)
            partial.rename(directory / name)
        finally:
            partial.unlink(missing_ok=True)
        _sync(directory)
    _sync(root)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
