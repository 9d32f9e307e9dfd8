"""One connection to Redis, on which the commands of all tasks share round trips and fsyncs."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable, Container
from contextvars import Context
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any, NoReturn, TypeVar

import hiredis
from redis.asyncio import Redis
from redis.exceptions import (
    AuthenticationError,
    NoPermissionError,
    NoScriptError,
    ReadOnlyError,
    RedisError,
    ResponseError,
)
from tenacity import AsyncRetrying, retry_if_exception, wait_random_exponential

from handrail.store.redis.address import RedisAddress
from handrail.store.redis.primary import Primary
from handrail.store.redis.safety import UnsafeStore
from handrail.telemetry.rate_limited_log import log_once_a_minute

log = logging.getLogger(__name__)

T = TypeVar("T")
Argument = str | bytes | int
Batch = list[tuple[bytes, asyncio.Future[Any]]]

pack_command: Callable[[tuple[Argument, ...]], bytes] = hiredis.pack_command  # type: ignore[assignment]

ROUND_TRIP_TIMEOUT = 5.0
REPLICA_TIMEOUT = 1000  # Milliseconds.

# How the errors begin that are no outage. The first two are from atomic.lua.
_FAILURES = ("REPAIRED ", "REVERSED ", "WRONGTYPE ")

_LUA = {
    path.name.removesuffix(".lua"): path.read_bytes()
    for path in files("handrail.store").joinpath("lua").iterdir()
}
# The files that hold only functions, each with the scripts that it is put before.
_LIBRARIES: dict[str, Container[str]] = {
    "atomic": _LUA,
    "prelude": _LUA,
    "gates": ("commit", "claim", "sweep", "settle", "put_back", "explain"),
    "erased": ("accept", "erase"),
    "forecast": ("accept",),
}
_SCRIPTS = {
    name: b"".join(_LUA[library] for library, users in _LIBRARIES.items() if name in users)
    + b"return atomically(function()\n%s\nend)" % body
    for name, body in _LUA.items()
    if name not in _LIBRARIES
}
_SHAS = {name: hashlib.sha1(s, usedforsecurity=False).hexdigest() for name, s in _SCRIPTS.items()}


class StoreUnavailable(Exception):
    """Redis gave no answer. The command may have run, and is safe to repeat."""


class CommandFailed(StoreUnavailable):
    """Redis is up, but could not carry out a command. It changed nothing, and would fail again."""


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, StoreUnavailable) and not isinstance(error, CommandFailed)


async def retry_while_unavailable(attempt: Callable[[], Awaitable[T]]) -> T:
    """Outwait an outage. Raises CommandFailed."""
    try:
        return await attempt()
    except StoreUnavailable as error:
        # Tenacity costs more than a commit, so it is entered only after a failure.
        if not _is_outage(error):
            raise
    wait = wait_random_exponential(0.05, max=1)
    async for trial in AsyncRetrying(retry=retry_if_exception(_is_outage), wait=wait):
        with trial:
            result = await attempt()
    return result


@dataclass
class _Pipeline:
    """Commands that go out together, and the task that sends them."""

    replicas: int = 0
    pending: Batch = field(default_factory=list)
    sender: asyncio.Task[None] | None = None


class Connection:
    def __init__(self, url: str, namespace: str) -> None:
        # The name comes first for access rules, and again as the hash tag.
        self.prefix = f"{namespace}:{{{namespace}}}:"
        self.address = RedisAddress.parse(url)
        self.healthy = False
        self._primary = Primary(self.address)
        self._lane = _Pipeline()
        # WAIT holds up its connection, so what must be replicated travels apart from leases.
        self._replicated = _Pipeline(self.address.replicas) if self.address.replicas else self._lane
        self._opened = False
        self._complaint = ""

    async def open(self) -> None:
        """Raises UnsafeStore or StoreUnavailable."""
        try:
            async with self._primary.visit(ROUND_TRIP_TIMEOUT) as client:
                await client.ping()
        except UnsafeStore:
            raise
        except AuthenticationError as error:
            raise UnsafeStore(f"Redis refused the credentials: {error}") from None
        except (RedisError, OSError) as error:
            raise self._unavailable(error) from error
        self._opened = True

    async def close(self) -> None:
        for lane in (self._lane, self._replicated):
            if lane.sender:
                await lane.sender
        await self._primary.close()

    def script(self, name: str, *arguments: Argument, replicated: bool = False) -> Awaitable[Any]:
        """With `replicated`, there is a reply only once the URL's `replicas` have the effect."""
        lane = self._replicated if replicated else self._lane
        return self._enqueue(lane, ("EVALSHA", _SHAS[name], 1, self.prefix, *arguments))

    def command(self, *words: Argument) -> Awaitable[Any]:
        return self._enqueue(self._lane, words)

    async def listen(
        self, channel: str, on_message: Callable[[bytes], None], on_gap: Callable[[], None]
    ) -> NoReturn:
        """Messages are hints that may be lost; `on_gap` is called whenever some may have been."""
        while True:
            try:
                async with self._primary.visit(None) as client, client.pubsub() as pubsub:
                    await pubsub.subscribe(self.prefix + channel)
                    async for message in pubsub.listen():
                        if message["type"] == "message":
                            on_message(message["data"])
                        else:
                            on_gap()
            except (RedisError, OSError) as error:
                if isinstance(error, NoPermissionError):
                    _report(f"Redis refused a subscription: {error}")
                await asyncio.sleep(0.25)

    def _enqueue(self, lane: _Pipeline, words: tuple[Argument, ...]) -> Awaitable[Any]:
        if not self._opened:
            raise StoreUnavailable("Redis has not been reached yet")
        reply = asyncio.get_running_loop().create_future()
        lane.pending.append((_packed(words), reply))
        if lane.sender is None:
            # Not in the caller's context, or what it logs would be put down to that one task.
            lane.sender = asyncio.create_task(self._send_pending(lane), context=Context())
        return reply

    async def _send_pending(self, lane: _Pipeline) -> None:
        while lane.pending:
            batch, lane.pending = lane.pending, []
            try:
                async with self._primary.visit(ROUND_TRIP_TIMEOUT) as client:
                    while batch := await self._send(client, batch, lane):
                        for script in _SCRIPTS.values():
                            await client.script_load(script)
            except Exception as error:
                self._fail(batch, error)
        lane.sender = None

    async def _send(self, client: Redis, batch: Batch, lane: _Pipeline) -> Batch:
        """Returns the commands whose script Redis has forgotten."""
        commands, replicas = [command for command, _ in batch], lane.replicas
        if replicas:
            # WAIT covers what precedes its connection's last write, and a repeat writes nothing.
            commands.append(_packed(("PUBLISH", self.prefix + "replicated", "")))
            commands.append(_packed(("WAIT", replicas, REPLICA_TIMEOUT)))
        results = await _round_trip(client, commands)
        if replicas:
            results = _confirmed(results, replicas)
        if not self.healthy:
            self.healthy, self._complaint = True, ""
        forgotten: Batch = []
        demoted = False
        for (command, reply), result in zip(batch, results, strict=True):
            if isinstance(result, NoScriptError):
                forgotten.append((command, reply))
            elif isinstance(result, ResponseError) and str(result).startswith(_FAILURES):
                word, fault = str(result).split(" ", 1)
                _report(complaint := f"a Redis command failed and changed nothing: {fault}")
                if word == "REPAIRED":
                    lane.pending.append((command, reply))
                elif not reply.cancelled():
                    reply.set_exception(CommandFailed(complaint))
            elif isinstance(result, Exception):
                demoted |= isinstance(result, ReadOnlyError)
                self._fail([(command, reply)], result, reachable=not demoted)
            elif not reply.cancelled():
                reply.set_result(result)
        if demoted:  # Its host name may lead to the new primary by now.
            await client.connection_pool.disconnect()
        return forgotten

    def _fail(self, batch: Batch, error: Exception, reachable: bool = False) -> None:
        for _, reply in batch:
            if not reply.done():
                reply.set_exception(self._unavailable(error, reachable))

    def _unavailable(self, error: Exception, reachable: bool = False) -> StoreUnavailable:
        complaint = f"Redis is unavailable: {str(error) or 'it did not answer in time'}"
        if complaint != self._complaint:
            log.warning(complaint, extra={"event": "redis_unavailable"})
        self.healthy, self._complaint = reachable, complaint
        return StoreUnavailable(complaint)


def _report(complaint: str) -> None:
    log_once_a_minute(log, logging.ERROR, "redis_command_failed", complaint)


def _packed(words: tuple[Argument, ...]) -> bytes:
    """redis-py's pipeline prepares each word in Python, which took a tenth of a worker's time."""
    try:
        return pack_command(words)
    except UnicodeEncodeError:  # An id from a URL may not be text, and then names nothing.
        return pack_command(
            tuple(w.encode(errors="backslashreplace") if isinstance(w, str) else w for w in words)
        )


async def _round_trip(client: Redis, commands: list[bytes]) -> list[Any]:
    """Each command's reply, or its error."""
    connection = await client.connection_pool.get_connection()  # type: ignore[no-untyped-call]
    try:
        await connection.send_packed_command(b"".join(commands))
        replies = []
        for _ in commands:
            try:
                replies.append(await connection.read_response())
            except ResponseError as error:
                replies.append(error)
        return replies
    except BaseException:
        await connection.disconnect(nowait=True)  # Its unread replies must reach no other batch.
        raise
    finally:
        await client.connection_pool.release(connection)


def _confirmed(replies: list[Any], replicas: int) -> list[Any]:
    """A batch's replies, each turned into an error unless the closing WAIT was satisfied."""
    *results, marked, count = replies
    failure = next((reply for reply in (marked, count) if isinstance(reply, Exception)), None)
    if not failure and count >= replicas:
        return results
    failure = failure or RedisError(f"{count} of {replicas} replicas confirmed a commit")
    return [result if isinstance(result, Exception) else failure for result in results]
