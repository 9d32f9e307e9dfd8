"""Runs `handrail` with its process patched, so that the product needs no hooks for tests.

The suite gives orders as files in CHAOS_ORDERS: `<replica>.<point>` holds the signal that the
replica sends itself on reaching that point, and `<replica>.clock`, read at the start and on
SIGUSR1, how many seconds its clock is wrong by. A patch whose target has gone ends the process.
"""

import functools
import hashlib
import inspect
import os
import pkgutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

COMMIT = "handrail.store.journal:Journal.commit"
ACCEPT = "handrail.store.journal:Journal.accept"
INVOKE = "handrail.executor:ToolExecutor.invoke"
RUN = "handrail.worker.run:TaskRun.run"
ACK = "aio_pika.message:IncomingMessage.ack"


true_time = time.time


@dataclass(frozen=True)
class Point:
    service: str
    side: str  # Before or after the target.
    target: str
    applies: Callable[..., object] = lambda *_, **__: True


def _holds(kind, field="at"):
    return lambda _, commit: any(
        type(event).__name__ == kind and getattr(event, field) for event in commit.events
    )


def _writes(role):
    return lambda _, flow, task, call: call.wrote and call.role == role


POINTS = {
    "before a task is stored": Point("intake", "before", ACCEPT),
    "after a task is stored": Point("intake", "after", ACCEPT),
    "before a task's ack": Point("intake", "before", ACK),
    "after a claim": Point("worker", "before", RUN),
    "after a reservation": Point("worker", "after", COMMIT, lambda _, commit: commit.reservations),
    "before an intent": Point("worker", "before", COMMIT, _holds("CallStarted", "key")),
    "after an intent": Point("worker", "after", COMMIT, _holds("CallStarted", "key")),
    "as a write connects": Point(
        "worker",
        "after",
        "aiohttp:BaseConnector.connect",
        lambda _, request, *__, **___: request.url.path.startswith(("/call/ship", "/call/book")),
    ),
    "after a write": Point("worker", "after", INVOKE, _writes("tool")),
    "after an undo": Point("worker", "after", INVOKE, _writes("undo")),
    "before a result is published": Point("worker", "after", COMMIT, _holds("TaskFinished")),
    "after a result is published": Point("worker", "before", "handrail.store:OutboxStore.sent"),
    "before a verdict is stored": Point("intervention", "before", COMMIT, _holds("Intervened")),
    "after a verdict is stored": Point("intervention", "after", COMMIT, _holds("Intervened")),
    "before an intervention's ack": Point("intervention", "before", ACK),
}


def patch(target, wrapper):
    """Have `wrapper(original, ...)` called in place of a function or a method."""
    module, _, path = target.partition(":")
    holder, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{holder}")
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))


def watch(point, order):
    def obey():
        with suppress(FileNotFoundError):
            number = signal.Signals[order.read_text()]
            order.unlink()  # Tells the suite that the point was reached.
            os.kill(os.getpid(), number)

    async def wrapper(original, *args, **kwargs):
        applies = point.applies(*args, **kwargs)
        if applies and point.side == "before":
            obey()
        result = await original(*args, **kwargs)
        if applies and point.side == "after":
            obey()
        return result

    if not inspect.iscoroutinefunction(inspect.unwrap(pkgutil.resolve_name(point.target))):
        raise TypeError(f"{point.target} is no longer a coroutine function")
    patch(point.target, wrapper)


def note_stays(file, replica):
    """Who held which task, and when, which is how a handover is timed."""
    notes = file.open("a", buffering=1)

    async def stay(original, run):
        print("takes", true_time(), replica, run.claim.ref, file=notes)
        await original(run)
        print("leaves", true_time(), replica, run.claim.ref, file=notes)

    patch(RUN, stay)


def skew_the_clock(order):
    true_ns, skew = time.time_ns, 0

    def read(*_):
        nonlocal skew
        skew = int(order.read_text()) * 10**9 if order.exists() else 0

    read()
    signal.signal(signal.SIGUSR1, read)
    time.time_ns = lambda: true_ns() + skew
    time.time = lambda: (true_ns() + skew) / 1e9


def shorten_retention(order):
    """Tasks that ended before the time in `order` have expired, and are looked for each second."""
    from handrail.intervention import retention

    def expired(original, admin_store, length, count):
        if order.exists():
            length = round((true_time() - float(order.read_text())) * 1000)
        return original(admin_store, length, count)

    patch("handrail.store.admin:AdminStore.list_expired", expired)
    assert retention.IDLE_SECONDS and retention.LOCK_DURATION
    retention.IDLE_SECONDS, retention.LOCK_DURATION = 1, 5000


def no_fence():
    """A commit is taken from a worker that has lost its lease."""
    from handrail.store.redis import connection

    check, script = b"lease ~= task.lease", connection._SCRIPTS["commit"]
    if script.count(check) != 1:
        raise LookupError(f"commit.lua no longer checks {check}")
    connection._SCRIPTS["commit"] = script = script.replace(check, b"false")
    connection._SHAS["commit"] = hashlib.sha1(script).hexdigest()


def no_intent_record():
    """The journal is not told that a write is about to be sent."""
    from handrail.core.model.events import CallStarted

    def without_intents(original, entry):
        kept = [e for e in entry.events if not (isinstance(e, CallStarted) and e.key)]
        return original(replace(entry, events=kept))

    entry_type = pkgutil.resolve_name("handrail.store.journal:JournalEntry")
    patch(
        "handrail.store.journal:encode",
        lambda encode, v: without_intents(encode, v) if isinstance(v, entry_type) else encode(v),
    )


def no_deduplication():
    """A task or an intervention that comes again is taken for a new one."""

    async def accept(original, journal, ref, *args, **kwargs):
        redis = journal._redis
        await redis.command("DEL", f"{redis.prefix}task:{ref}", f"{redis.prefix}journal:{ref}")
        return await original(journal, ref, *args, **kwargs)

    def judge(original, flow, task, *args):
        return original(flow, replace(task, verdicts={}), *args)

    patch(ACCEPT, accept)
    patch("handrail.engine.intervene:judge", judge)


MUTATIONS = {m.__name__: m for m in (no_fence, no_intent_record, no_deduplication)}


def main():
    orders, replica = Path(os.environ["CHAOS_ORDERS"]), os.environ["CHAOS_REPLICA"]
    skew_the_clock(orders / f"{replica}.clock")
    for name, point in POINTS.items():
        if replica.startswith(point.service):
            watch(point, orders / f"{replica}.{name}")
    if replica.startswith("worker"):
        note_stays(orders.parent / "stays.txt", replica)
    if replica.startswith("intervention"):
        shorten_retention(orders / "retention")
    if mutation := os.environ.get("CHAOS_MUTATION"):
        MUTATIONS[mutation]()
    pkgutil.resolve_name("handrail.cli:main")()


if __name__ == "__main__":
    main()
