"""Runs `handrail` with its process patched, so that the product needs no hooks for tests.

The suite controls a replica through files in the directory CHAOS_ORDERS:

- `<replica>.<point>` names a signal. The replica sends that to itself on reaching the crash point.
- `<replica>.clock` says by how many seconds its clock is wrong. It is read at start and on SIGUSR1.
- `retention` holds a Unix time. Tasks that ended before it count as expired.

If the target of a patch no longer exists, the process exits with an error.
"""

import functools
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
ACCEPT = "handrail.store.submissions:Submissions.accept"
INVOKE = "handrail.executor:ToolExecutor.invoke"
RUN = "handrail.worker.run:TaskRun.run"
ACK = "aio_pika.message:IncomingMessage.ack"


true_time = time.time


@dataclass(frozen=True)
class Point:
    """Names a place in a service's code at which the suite can stop or kill the process."""

    service: str
    side: str  # Either "before" or "after" the target is awaited.
    target: str  # A coroutine function, as "module:name".
    applies: Callable[..., object] = lambda *_, **__: True  # Takes the target's arguments.


def _has_event(kind, field="at"):
    """Returns a filter for the commits that have an event of this kind with `field` set."""
    return lambda _, commit: any(
        type(event).__name__ == kind and getattr(event, field) for event in commit.events
    )


def _is_write(role):
    """Returns a filter for the calls in this role that are writes."""
    return lambda _, flow, task, call: call.wrote and call.role == role


POINTS = {
    "before a task is stored": Point("intake", "before", ACCEPT),
    "after a task is stored": Point("intake", "after", ACCEPT),
    "before a task's ack": Point("intake", "before", ACK),
    "after a claim": Point("worker", "before", RUN),
    "after a reservation": Point("worker", "after", COMMIT, lambda _, commit: commit.reservations),
    "before a start record": Point("worker", "before", COMMIT, _has_event("CallStarted", "key")),
    "after a start record": Point("worker", "after", COMMIT, _has_event("CallStarted", "key")),
    "as a write connects": Point(
        "worker",
        "after",
        "aiohttp:BaseConnector.connect",
        lambda _, request, *__, **___: request.url.path.startswith(("/call/ship", "/call/book")),
    ),
    "after a write": Point("worker", "after", INVOKE, _is_write("tool")),
    "after an undo": Point("worker", "after", INVOKE, _is_write("undo")),
    "before a result is published": Point("worker", "after", COMMIT, _has_event("TaskFinished")),
    "after a result is published": Point(
        "worker", "before", "handrail.store:OutboxStore.mark_sent"
    ),
    "before a verdict is stored": Point("intervention", "before", COMMIT, _has_event("Intervened")),
    "after a verdict is stored": Point("intervention", "after", COMMIT, _has_event("Intervened")),
    "before an intervention's ack": Point("intervention", "before", ACK),
}


def patch(target, wrapper):
    """Has `wrapper(original, ...)` called in place of a function or a method."""
    module, _, path = target.partition(":")
    holder, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{holder}")
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k)))


def install_crash_point(point, order):
    """Makes the process signal itself at `point` whenever the file `order` exists."""

    def signal_if_ordered():
        with suppress(FileNotFoundError):
            number = signal.Signals[order.read_text()]
            order.unlink()  # This tells the suite that the point was reached.
            os.kill(os.getpid(), number)

    async def wrapper(original, *args, **kwargs):
        applies = point.applies(*args, **kwargs)
        if applies and point.side == "before":
            signal_if_ordered()
        result = await original(*args, **kwargs)
        if applies and point.side == "after":
            signal_if_ordered()
        return result

    if not inspect.iscoroutinefunction(inspect.unwrap(pkgutil.resolve_name(point.target))):
        raise TypeError(f"{point.target} is no longer a coroutine function")
    patch(point.target, wrapper)


def log_task_ownership(file, replica):
    """Logs when this worker takes and leaves each task, so that handovers can be timed."""
    log = file.open("a", buffering=1)

    async def logged_run(original, run):
        print("takes", true_time(), replica, run.claim.ref, file=log)
        await original(run)
        print("leaves", true_time(), replica, run.claim.ref, file=log)

    patch(RUN, logged_run)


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
    """Makes retention erase, every second, the tasks that ended before the time in `order`."""
    from handrail.intervention import retention

    def list_expired(original, admin_store, period, count):
        if order.exists():
            period = round((true_time() - float(order.read_text())) * 1000)
        return original(admin_store, period, count)

    patch("handrail.store.admin:AdminStore.list_expired", list_expired)
    assert retention.IDLE_SECONDS and retention.LOCK_DURATION
    retention.IDLE_SECONDS, retention.LOCK_DURATION = 1, 5000


def no_fence():
    """Makes Redis accept a commit from a worker that has lost its lease."""
    from handrail.store.redis.scripts import SCRIPTS, Script

    check, source = "lease ~= task.lease", SCRIPTS["commit"].source
    if source.count(check) != 1:
        raise LookupError(f"commit.lua no longer checks {check}")
    SCRIPTS["commit"] = Script(source.replace(check, "false"))


def no_start_record():
    """Leaves the start records of writes out of the journal."""
    from handrail.core.model.events import CallStarted

    def without_start_records(original, entry):
        kept = [e for e in entry.events if not (isinstance(e, CallStarted) and e.key)]
        return original(replace(entry, events=kept))

    entry_type = pkgutil.resolve_name("handrail.store.journal:JournalEntry")
    patch(
        "handrail.store.journal:encode",
        lambda encode, v: (
            without_start_records(encode, v) if isinstance(v, entry_type) else encode(v)
        ),
    )


def no_deduplication():
    """Makes a repeated task or intervention count as a new one."""

    async def accept(original, submissions, ref, *args, **kwargs):
        redis = submissions._redis
        await redis.command("DEL", f"{redis.prefix}task:{ref}", f"{redis.prefix}journal:{ref}")
        return await original(submissions, ref, *args, **kwargs)

    def judge(original, flow, task, *args):
        return original(flow, replace(task, verdicts={}), *args)

    patch(ACCEPT, accept)
    patch("handrail.engine.intervene:judge", judge)


MUTATIONS = {m.__name__: m for m in (no_fence, no_start_record, no_deduplication)}


def main():
    orders, replica = Path(os.environ["CHAOS_ORDERS"]), os.environ["CHAOS_REPLICA"]
    skew_the_clock(orders / f"{replica}.clock")
    for name, point in POINTS.items():
        if replica.startswith(point.service):
            install_crash_point(point, orders / f"{replica}.{name}")
    if replica.startswith("worker"):
        log_task_ownership(orders.parent / "ownership.txt", replica)
    if replica.startswith("intervention"):
        shorten_retention(orders / "retention")
    if mutation := os.environ.get("CHAOS_MUTATION"):
        MUTATIONS[mutation]()
    pkgutil.resolve_name("handrail.cli:main")()


if __name__ == "__main__":
    main()
