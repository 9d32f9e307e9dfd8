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
_TIME_TO_REPORT = 5.0


@dataclass(frozen=True)
class IsolatedCall:
    tool: str
    role: str
    offered: JsonObject
    ctx: Context
    write: bool
    deadline: float  # On the monotonic clock, which a machine's processes share.


@dataclass(frozen=True)
class IsolatedResult:
    """Sent once the process is dead."""

    answer: bytes  # Pickled: what was returned or raised. Empty if it never got that far.
    printed: str
    exit_code: int | None  # None: killed at its deadline.


async def run(
    pool: ResourcePool, project: Project, offered: JsonObject, attempt: Attempt
) -> object:
    opener, key = partial(_forkserver, project), (project.path, *project.imports)
    for _ in range(2):  # The first may find that the nursery has died.
        async with pool.use(key, opener, "the process for isolated tools") as kept:
            # Taken first, so that a worker that is frozen from here on gains no time by it.
            deadline = time.monotonic() + attempt.timeout / 1000
            attempt.require_on_time()
            if line := _new_line(kept.resource):
                with line:
                    return _outcome(await _exchange(line, offered, attempt, deadline), attempt)
            kept.retire()
    raise NotSent("no process could be started for it")


def _new_line(forkserver: socket.socket) -> socket.socket | None:
    """To a fresh process."""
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
    line: socket.socket, offered: JsonObject, attempt: Attempt, deadline: float
) -> IsolatedResult:
    """Closing the line, as a cancelled call or a dead worker does, kills the process too."""
    ctx, timeout, loop = attempt.ctx, attempt.timeout / 1000, asyncio.get_running_loop()
    ctx = replace(ctx, now=partial(_clock, ctx.now() - datetime.now(UTC)))
    order = IsolatedCall(
        tool=attempt.tool,
        role=attempt.role,
        offered=offered,
        ctx=ctx,
        write=attempt.write,
        deadline=deadline,
    )
    line.setblocking(False)
    try:
        async with asyncio.timeout(timeout + _TIME_TO_REPORT):
            await loop.sock_sendall(line, pickle.dumps(order))
            data = bytearray()
            while chunk := await loop.sock_recv(line, 1 << 16):
                data += chunk
        report: IsolatedResult = pickle.loads(data)
    except (OSError, EOFError, pickle.UnpicklingError):
        raise StillRunning("its process was lost, and may still be running") from None
    return report


def _clock(ahead: timedelta) -> datetime:
    return datetime.now(UTC) + ahead


@asynccontextmanager
async def _forkserver(project: Project) -> AsyncIterator[socket.socket]:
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
            said = await asyncio.get_running_loop().sock_recv(ours, 1 << 16)
            if said != READY:
                raise NotSent(said.decode(errors="replace") or "it died while starting")
            yield ours
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
