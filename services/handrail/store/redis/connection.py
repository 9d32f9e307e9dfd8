"""Sends commands to Redis in batches, so that all tasks share round trips and fsyncs."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias, TypeVar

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
from handrail.store.redis.scripts import SCRIPTS, Argument
from handrail.telemetry.rate_limited_log import log_once_a_minute

log = logging.getLogger(__name__)

T = TypeVar("T")
# Each item is an encoded command, and the future for its reply.
Batch: TypeAlias = list[tuple[bytes, asyncio.Future[Any]]]

pack_command: Callable[[tuple[Argument, ...]], bytes] = hiredis.pack_command  # type: ignore[assignment]

ROUND_TRIP_TIMEOUT = 5.0  # In seconds.
REPLICA_TIMEOUT = 1000  # In milliseconds.

# An error that begins with one of these is a failed command, and not an outage. atomic.lua explains
# the first two.
_FAILURE_PREFIXES = ("REPAIRED ", "REVERSED ", "WRONGTYPE ")


class StoreUnavailable(Exception):
    """Redis gave no answer. The command may have run, and is safe to repeat."""


class CommandFailed(StoreUnavailable):
    """Redis is up, but a command failed. It changed nothing, and would fail again."""


def _is_outage(error: BaseException) -> bool:
    return isinstance(error, StoreUnavailable) and not isinstance(error, CommandFailed)


async def retry_while_unavailable(attempt: Callable[[], Awaitable[T]]) -> T:
    """Calls `attempt` until Redis answers, with no time limit. CommandFailed is not retried."""
    try:
        return await attempt()
    except StoreUnavailable as error:
        # Setting up Tenacity costs more than a commit, so the first attempt does without it.
        if not _is_outage(error):
            raise
    wait = wait_random_exponential(0.05, max=1)
    async for retry in AsyncRetrying(retry=retry_if_exception(_is_outage), wait=wait):
        with retry:
            result = await attempt()
    return result


@dataclass
class _Pipeline:
    """Collects commands while a batch is in flight, so that they go out as the next batch."""

    replicas: int = 0  # How many Redis replicas must confirm each batch.
    pending: Batch = field(default_factory=list)
    sender: asyncio.Task[None] | None = None


class Connection:
    """Runs commands and scripts on the Redis primary, for one namespace."""

    def __init__(self, url: str, namespace: str) -> None:
        # The namespace comes first so that ACL rules can match it. It is repeated in braces as the
        # hash tag, which puts all keys in one cluster slot.
        self.prefix = f"{namespace}:{{{namespace}}}:"
        self.address = RedisAddress.parse(url)
        self.healthy = False
        self._primary = Primary(self.address)
        self._pipeline = _Pipeline()
        # WAIT blocks its connection. Commands that wait for Redis replicas get a pipeline of their
        # own, so that a slow Redis replica cannot delay the renewal of leases.
        replicas = self.address.replicas
        self._replicated_pipeline = _Pipeline(replicas) if replicas else self._pipeline
        self._opened = False
        self._logged_outage = ""

    async def open(self) -> None:
        """Connects, and checks that Redis is safe. Raises UnsafeStore or StoreUnavailable."""
        try:
            async with self._primary.client(ROUND_TRIP_TIMEOUT) as client:
                await client.ping()
        except UnsafeStore:
            raise
        except AuthenticationError as error:
            raise UnsafeStore(f"Redis refused the credentials: {error}") from None
        except (RedisError, OSError) as error:
            raise self._record_outage(error) from error
        self._opened = True

    async def close(self) -> None:
        """Sends the pending commands, and then disconnects."""
        for pipeline in (self._pipeline, self._replicated_pipeline):
            if pipeline.sender:
                await pipeline.sender
        await self._primary.close()

    def script(self, name: str, *arguments: Argument, replicated: bool = False) -> Awaitable[Any]:
        """Runs `lua/<name>.lua`.

        With `replicated`, the reply comes only once as many Redis replicas as the URL requires have
        all that the script wrote or read.
        """
        pipeline = self._replicated_pipeline if replicated else self._pipeline
        return self._enqueue(pipeline, ("EVALSHA", SCRIPTS[name].sha, 1, self.prefix, *arguments))

    def command(self, *arguments: Argument) -> Awaitable[Any]:
        """Runs a plain command. The caller puts `prefix` in front of its keys."""
        return self._enqueue(self._pipeline, arguments)

    async def listen(
        self, channel: str, on_message: Callable[[bytes], None], on_gap: Callable[[], None]
    ) -> NoReturn:
        """Subscribes to a pub/sub channel, and subscribes again after any disconnection.

        `on_gap` is called after each subscription, because messages before it were missed.
        """
        while True:
            try:
                async with self._primary.client(None) as client, client.pubsub() as pubsub:
                    await pubsub.subscribe(self.prefix + channel)
                    async for message in pubsub.listen():
                        if message["type"] == "message":
                            on_message(message["data"])
                        else:
                            on_gap()
            except (RedisError, OSError) as error:
                if isinstance(error, NoPermissionError):
                    _log_failure(f"Redis refused a subscription: {error}")
                await asyncio.sleep(0.25)

    def _enqueue(self, pipeline: _Pipeline, command: tuple[Argument, ...]) -> Awaitable[Any]:
        if not self._opened:
            raise StoreUnavailable("Redis has not been reached yet")
        reply = asyncio.get_running_loop().create_future()
        pipeline.pending.append((_encode_command(command), reply))
        if pipeline.sender is None:
            # The sender gets an empty context. In the caller's context, all its log lines would be
            # tagged with the caller's task.
            pipeline.sender = asyncio.create_task(self._send_pending(pipeline), context=Context())
        return reply

    async def _send_pending(self, pipeline: _Pipeline) -> None:
        while pipeline.pending:
            batch, pipeline.pending = pipeline.pending, []
            try:
                async with self._primary.client(ROUND_TRIP_TIMEOUT) as client:
                    while batch := await self._send(client, batch, pipeline):
                        for script in SCRIPTS.values():
                            await client.script_load(script.source)
            except Exception as error:
                self._fail(batch, error)
        pipeline.sender = None

    async def _send(self, client: Redis, batch: Batch, pipeline: _Pipeline) -> Batch:
        """Sends a batch and resolves its futures. Returns the commands whose script Redis lacks."""
        commands, replicas = [command for command, _ in batch], pipeline.replicas
        if replicas:
            # WAIT waits only until the Redis replicas have this connection's last write, and a read
            # or a retried commit writes nothing. So a PUBLISH, which is replicated like a write, is
            # sent just before it.
            commands.append(_encode_command(("PUBLISH", self.prefix + "replicated", "")))
            commands.append(_encode_command(("WAIT", replicas, REPLICA_TIMEOUT)))
        results = await _round_trip(client, commands)
        if replicas:
            results = _require_replicas(results, replicas)
        if not self.healthy:
            self.healthy, self._logged_outage = True, ""
        missing_script: Batch = []
        is_demoted = False
        for (command, reply), result in zip(batch, results, strict=True):
            if isinstance(result, NoScriptError):
                missing_script.append((command, reply))
            elif isinstance(result, ResponseError) and str(result).startswith(_FAILURE_PREFIXES):
                code, cause = str(result).split(" ", 1)
                _log_failure(text := f"a Redis command failed and changed nothing: {cause}")
                if code == "REPAIRED":
                    pipeline.pending.append((command, reply))
                elif not reply.cancelled():
                    reply.set_exception(CommandFailed(text))
            elif isinstance(result, Exception):
                is_demoted |= isinstance(result, ReadOnlyError)
                self._fail([(command, reply)], result, reachable=not is_demoted)
            elif not reply.cancelled():
                reply.set_result(result)
        if is_demoted:
            # The server is now a Redis replica. Reconnect, because its host name may now lead to
            # the new primary.
            await client.connection_pool.disconnect()
        return missing_script

    def _fail(self, batch: Batch, error: Exception, reachable: bool = False) -> None:
        for _, reply in batch:
            if not reply.done():
                reply.set_exception(self._record_outage(error, reachable))

    def _record_outage(self, error: Exception, reachable: bool = False) -> StoreUnavailable:
        """Updates `healthy`, logs an error unless it repeats, and returns the exception for it."""
        text = f"Redis is unavailable: {str(error) or 'it did not answer in time'}"
        if text != self._logged_outage:
            log.warning(text, extra={"event": "redis_unavailable"})
        self.healthy, self._logged_outage = reachable, text
        return StoreUnavailable(text)


def _log_failure(text: str) -> None:
    log_once_a_minute(log, logging.ERROR, "redis_command_failed", text)


def _encode_command(command: tuple[Argument, ...]) -> bytes:
    """Encodes a command with hiredis. redis-py's encoder would take a tenth of a worker's CPU."""
    try:
        return pack_command(command)
    except UnicodeEncodeError:
        # An id from a URL may hold bytes that are not UTF-8. Once escaped, it matches no key.
        return pack_command(
            tuple(a.encode(errors="backslashreplace") if isinstance(a, str) else a for a in command)
        )


async def _round_trip(client: Redis, commands: list[bytes]) -> list[Any]:
    """Sends commands in one write, and returns the reply or the error of each."""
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
        # Disconnect, or the next batch would take this batch's unread replies for its own.
        await connection.disconnect(nowait=True)
        raise
    finally:
        await client.connection_pool.release(connection)


def _require_replicas(replies: list[Any], replicas: int) -> list[Any]:
    """Returns the replies that precede a batch's closing PUBLISH and WAIT.

    If too few Redis replicas confirmed the batch, each of those replies is replaced by an error.
    """
    *results, published, confirmed = replies
    failure = next((r for r in (published, confirmed) if isinstance(r, Exception)), None)
    if not failure and confirmed >= replicas:
        return results
    failure = failure or RedisError(f"{confirmed} of {replicas} replicas confirmed a commit")
    return [result if isinstance(result, Exception) else failure for result in results]
