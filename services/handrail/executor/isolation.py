"""Runs a function in a process of its own, which `forkserver` forks and kills at its timeout."""

import asyncio
import logging
import pickle
import socket
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import partial

from handrail.config import Project
from handrail.executor.attempt import Attempt
from handrail.executor.pool import ResourcePool
from handrail.http_client import NoReply, NotSent, StillRunning
from handrail.sdk import Context, ToolError, TryAgain
from handrail.util.json import JsonObject

log = logging.getLogger(__name__)

READY = b"ready"
# How long after a call's timeout the worker still waits for the watchdog's report.
_REPORT_GRACE_SECONDS = 5.0


@dataclass(frozen=True)
class IsolatedCall:
    """Tells the forked process what to run."""

    tool: str
    role: str
    arguments: JsonObject
    ctx: Context
    write: bool
    # When the timeout runs out, on the monotonic clock, which a machine's processes share.
    deadline: float


@dataclass(frozen=True)
class IsolatedResult:
    """Reports how an isolated call ended. It is sent only after the function's process is dead."""

    answer: bytes  # The pickled result or exception. It is empty if the process died first.
    printed: str
    exit_code: int | None  # None means that the process was killed at its timeout.


async def run(
    pool: ResourcePool, project: Project, arguments: JsonObject, attempt: Attempt
) -> object:
    """Runs the attempt's function in a new process, and returns its result or a Crash."""
    opener = partial(_forkserver, project)
    key = (project.path, *project.imports)
    for _ in range(2):  # The first try may find that the fork server has died.
        async with pool.use(key, opener, "the process for isolated tools") as pooled:
            # `deadline` is computed before `send_by` is checked. So even if the worker freezes
            # here, a write cannot run later than `send_by` plus its timeout.
            deadline = time.monotonic() + attempt.timeout / 1000
            attempt.require_on_time()
            if connection := _fork_process(pooled.resource):
                with connection:
                    return _outcome(
                        await _exchange(connection, arguments, attempt, deadline), attempt
                    )
            pooled.retire()
    raise NotSent("no process could be started for it")


def _fork_process(forkserver: socket.socket) -> socket.socket | None:
    """Returns a socket to a newly forked process, or None if the fork server has died."""
    ours, theirs = socket.socketpair()
    with theirs, suppress(OSError):
        socket.send_fds(forkserver, [b"."], [theirs.fileno()])
        return ours
    ours.close()
    return None


def _outcome(report: IsolatedResult, attempt: Attempt) -> object:
    if report.printed:
        printed = attempt.redactor.text(report.printed)
        log.info("%s printed: %s", attempt.tool, printed, extra={"event": "tool_printed"})
    if report.answer:
        answer = pickle.loads(report.answer)
        if isinstance(answer, ToolError | TryAgain):
            raise answer
        return answer
    if report.exit_code is None:
        raise NoReply(f"no result within {attempt.timeout / 1000:g} s, so its process was killed")
    raise NoReply(f"its process died (exit code {report.exit_code})")


async def _exchange(
    connection: socket.socket, arguments: JsonObject, attempt: Attempt, deadline: float
) -> IsolatedResult:
    """Sends the call to the forked process, and waits for its report.

    If the socket closes, because the call is cancelled or the worker dies, the process is killed.
    """
    loop = asyncio.get_running_loop()
    # `ctx.now` cannot be pickled, so the process gets a clock that adds the same offset to the
    # system's time.
    ctx = replace(attempt.ctx, now=partial(_clock, attempt.ctx.now() - datetime.now(UTC)))
    call = IsolatedCall(
        tool=attempt.tool,
        role=attempt.role,
        arguments=arguments,
        ctx=ctx,
        write=attempt.write,
        deadline=deadline,
    )
    connection.setblocking(False)
    try:
        async with asyncio.timeout(attempt.timeout / 1000 + _REPORT_GRACE_SECONDS):
            await loop.sock_sendall(connection, pickle.dumps(call))
            data = bytearray()
            while chunk := await loop.sock_recv(connection, 1 << 16):
                data += chunk
        report: IsolatedResult = pickle.loads(data)
    except (OSError, EOFError, pickle.UnpicklingError):
        raise StillRunning("its process was lost, and may still be running") from None
    return report


def _clock(offset: timedelta) -> datetime:
    return datetime.now(UTC) + offset


@asynccontextmanager
async def _forkserver(project: Project) -> AsyncIterator[socket.socket]:
    """Starts a fork server, yields its control socket, and kills the server on exit."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "handrail.executor.forkserver", str(theirs.fileno())),
                *(str(project.path), *project.imports),
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the worker, which lets its writes finish.
            )
        try:
            ours.setblocking(False)
            greeting = await asyncio.get_running_loop().sock_recv(ours, 1 << 16)
            if greeting != READY:
                raise NotSent(greeting.decode(errors="replace") or "it died while starting")
            yield ours
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
