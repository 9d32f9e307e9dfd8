"""One connection to Redis, on which the commands of all tasks share round trips and fsyncs."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any, NoReturn, TypeVar

import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import AuthenticationError, NoScriptError, RedisError
from tenacity import AsyncRetrying, retry_if_exception_type, wait_random_exponential

log = logging.getLogger(__name__)

T = TypeVar("T")
Argument = str | bytes | int
Batch = list[tuple[tuple[Argument, ...], asyncio.Future[Any]]]

ROUND_TRIP_TIMEOUT = 5.0

_LUA = {
    path.name.removesuffix(".lua"): path.read_bytes()
    for path in files(__package__).joinpath("lua").iterdir()
}
_PRELUDE, _GATES = _LUA.pop("prelude"), _LUA.pop("gates")
_GATED = ("commit", "sweep", "reserve", "settle")
_SCRIPTS = {name: _PRELUDE + _GATES * (name in _GATED) + body for name, body in _LUA.items()}
_SHAS = {name: hashlib.sha1(s, usedforsecurity=False).hexdigest() for name, s in _SCRIPTS.items()}


class StoreUnavailable(Exception):
    """Redis gave no answer. The command may have run, and is safe to repeat."""


class UnsafeStore(Exception):
    """This Redis cannot be used until an operator changes something."""


async def patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """Outwait an outage."""
    try:
        return await attempt()
    except StoreUnavailable:
        pass  # Tenacity costs more than a commit, so it is entered only after a failure.
    wait = wait_random_exponential(0.05, max=1)
    async for trial in AsyncRetrying(retry=retry_if_exception_type(StoreUnavailable), wait=wait):
        with trial:
            result = await attempt()
    return result


class Connection:
    def __init__(self, url: str, namespace: str) -> None:
        # The name comes first for access rules, and again as the hash tag.
        self.prefix = f"{namespace}:{{{namespace}}}:"
        self.healthy = False
        self._client = redis.Redis.from_url(
            url,
            retry=Retry(NoBackoff(), 0),
            socket_timeout=None,
            socket_keepalive=True,
            # One caller's undecodable id would otherwise fail every command of its round trip.
            encoding_errors="backslashreplace",
        )
        self._pending: Batch = []
        self._sender: asyncio.Task[None] | None = None
        self._vetted = False
        self._complaint = ""

    async def open(self) -> None:
        """Raises UnsafeStore or StoreUnavailable."""
        try:
            async with asyncio.timeout(ROUND_TRIP_TIMEOUT):
                info = await self._client.info()
        except AuthenticationError as error:
            raise UnsafeStore(f"Redis refused the credentials: {error}") from None
        except (RedisError, OSError) as error:
            raise self._unavailable(error) from error
        if not info.get("aof_enabled"):
            raise UnsafeStore(
                "this Redis would forget tasks in a restart; "
                "set `appendonly yes` and `appendfsync always`"
            )
        if (policy := info.get("maxmemory_policy")) != "noeviction":
            raise UnsafeStore(
                f"this Redis may evict tasks ({policy}); set `maxmemory-policy noeviction`"
            )
        self._vetted = True

    async def close(self) -> None:
        if self._sender:
            await self._sender
        await self._client.aclose()

    def script(self, name: str, *arguments: Argument) -> Awaitable[Any]:
        return self.command("EVALSHA", _SHAS[name], 1, self.prefix, *arguments)

    def command(self, *words: Argument) -> Awaitable[Any]:
        if not self._vetted:
            raise StoreUnavailable("Redis has not been reached yet")
        reply = asyncio.get_running_loop().create_future()
        self._pending.append((words, reply))
        if self._sender is None:
            self._sender = asyncio.create_task(self._send_pending())
        return reply

    async def listen(
        self, channel: str, on_message: Callable[[bytes], None], on_gap: Callable[[], None]
    ) -> NoReturn:
        """Messages are hints that may be lost; `on_gap` is called whenever some may have been."""
        while True:
            try:
                async with self._client.pubsub() as pubsub:
                    await pubsub.subscribe(self.prefix + channel)
                    async for message in pubsub.listen():
                        if message["type"] == "message":
                            on_message(message["data"])
                        else:
                            on_gap()
            except (RedisError, OSError):
                await asyncio.sleep(0.25)

    async def _send_pending(self) -> None:
        while self._pending:
            batch, self._pending = self._pending, []
            try:
                async with asyncio.timeout(ROUND_TRIP_TIMEOUT):
                    while batch := await self._send(batch):
                        for script in _SCRIPTS.values():
                            await self._client.script_load(script)
            except Exception as error:
                for _, reply in batch:
                    if not reply.done():
                        reply.set_exception(self._unavailable(error))
        self._sender = None

    async def _send(self, batch: Batch) -> Batch:
        """Returns the commands whose script Redis has forgotten."""
        pipeline = self._client.pipeline(transaction=False)
        for words, _ in batch:
            pipeline.execute_command(*words)
        results = await pipeline.execute(raise_on_error=False)
        if not self.healthy:
            self.healthy, self._complaint = True, ""
        forgotten: Batch = []
        for (words, reply), result in zip(batch, results, strict=True):
            if isinstance(result, NoScriptError):
                forgotten.append((words, reply))
            elif reply.cancelled():
                continue
            elif isinstance(result, Exception):
                # redis-py puts the command, and so users' data, before the cause.
                cause = str(result).rpartition("caused error: ")[2]
                reply.set_exception(self._unavailable(RedisError(cause), reachable=True))
            else:
                reply.set_result(result)
        return forgotten

    def _unavailable(self, error: Exception, reachable: bool = False) -> StoreUnavailable:
        complaint = f"Redis is unavailable: {str(error) or 'it did not answer in time'}"
        if complaint != self._complaint:
            log.warning(complaint, extra={"event": "redis_unavailable"})
        self.healthy, self._complaint = reachable, complaint
        return StoreUnavailable(complaint)
