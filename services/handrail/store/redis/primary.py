"""Tracks which Redis is the primary: the one in the URL, or the one that the sentinels name."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NoReturn

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from handrail.store.redis.address import RedisAddress
from handrail.store.redis.safety import UnsafeStore, check_server

log = logging.getLogger(__name__)

SENTINEL_TIMEOUT_SECONDS = 2.0
# Sentinels are polled as well as listened to, because an announcement can be missed.
POLL_INTERVAL_SECONDS = 1.0


def _new_client(options: Mapping[str, Any], timeout: float | None = None, **more: Any) -> Redis:
    return Redis(
        **options,
        **more,
        protocol=3,
        retry=Retry(NoBackoff(), 0),
        socket_timeout=timeout,
        socket_connect_timeout=timeout,
        socket_keepalive=True,
    )


class Primary:
    def __init__(self, address: RedisAddress) -> None:
        self._address = address
        self._client = None if address.sentinels else self._client_for({})
        self._host_and_port: tuple[str, int] | None = None
        self._open_timeouts: set[asyncio.Timeout] = set()  # One for each `client` block.
        self._sentinel_tasks: list[asyncio.Task[NoReturn]] = []
        # These two are keyed by a sentinel's index. An answer is the failover epoch, which rises
        # with each failover, and the primary's host and port.
        self._answers: dict[int, tuple[int, str, int]] = {}
        self._failures: dict[int, Exception] = {}
        self._all_sentinels_tried = asyncio.Event()

    @asynccontextmanager
    async def client(self, timeout: float | None) -> AsyncIterator[Redis]:
        """Yields a client of the primary.

        The block ends in TimeoutError after `timeout`, or as soon as another server is primary.
        """
        async with asyncio.timeout(timeout) as block_timeout:
            client = self._client or await self._discover()
            self._open_timeouts.add(block_timeout)
            try:
                yield client
            finally:
                self._open_timeouts.discard(block_timeout)

    async def close(self) -> None:
        for task in self._sentinel_tasks:
            task.cancel()
        await asyncio.gather(*self._sentinel_tasks, return_exceptions=True)
        if self._client:
            await self._client.aclose()

    def _client_for(self, location: Mapping[str, Any]) -> Redis:
        on_connect = partial(check_server, self._address.trusted)
        return _new_client({**self._address.primary, **location}, redis_connect_func=on_connect)

    async def _discover(self) -> Redis:
        """Starts following the sentinels, and returns a client of the primary that they name."""
        self._sentinel_tasks = self._sentinel_tasks or [
            asyncio.create_task(self._follow(i, _new_client(options, SENTINEL_TIMEOUT_SECONDS)))
            for i, options in enumerate(self._address.sentinels)
        ]
        await self._all_sentinels_tried.wait()
        if self._client:
            return self._client
        failures = list(self._failures.values())
        if all(isinstance(failure, exceptions.AuthenticationError) for failure in failures):
            raise UnsafeStore("the sentinels refused the credentials; set `sentinel_password`")
        causes = "; ".join(dict.fromkeys(map(str, failures)))
        raise exceptions.ConnectionError(f"no sentinel names {self._address.name!r}: {causes}")

    async def _follow(self, index: int, sentinel: Redis) -> NoReturn:
        """Keeps one sentinel's answer up to date.

        redis-py's own Sentinel client asks only when it connects. That is too late: a replaced
        primary goes on accepting writes for ten seconds or so, until a sentinel demotes it, and
        then loses them all.
        """
        async with sentinel:
            while True:
                try:
                    async with sentinel.pubsub() as announcements:
                        await announcements.subscribe("+promoted-slave", "+switch-master")
                        while True:
                            self._answers[index] = await self._ask(sentinel)
                            await self._switch_if_replaced()
                            await announcements.get_message(timeout=POLL_INTERVAL_SECONDS)
                except (exceptions.RedisError, OSError) as error:
                    self._failures[index] = error
                    await self._switch_if_replaced()
                    await asyncio.sleep(POLL_INTERVAL_SECONDS)

    async def _ask(self, sentinel: Redis) -> tuple[int, str, int]:
        """Returns the latest failover epoch that a sentinel knows, and the primary's address."""
        # The epoch is read first, so that an old address can never be paired with a new epoch.
        pipeline = sentinel.pipeline(transaction=False)
        pipeline.execute_command("SENTINEL", "MASTER", self._address.name)
        pipeline.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._address.name)
        state, address = await pipeline.execute(raise_on_error=False)
        if isinstance(state, Exception) or not isinstance(address, list):
            raise exceptions.ResponseError(str(state))
        return int(state[b"config-epoch"]), address[0].decode(), int(address[1])

    async def _switch_if_replaced(self) -> None:
        """Switches to the primary with the highest epoch, since some sentinels may be behind."""
        if len(self._answers.keys() | self._failures.keys()) < len(self._address.sentinels):
            return
        self._all_sentinels_tried.set()
        if not self._answers:
            return
        _, host, port = max(self._answers.values())
        if (host, port) == self._host_and_port:
            return
        log.info("the Redis primary is %s:%d", host, port, extra={"event": "redis_primary"})
        old_client, self._host_and_port = self._client, (host, port)
        self._client = self._client_for({"host": host, "port": port})
        for timeout in self._open_timeouts:
            if not timeout.expired():
                timeout.reschedule(0)
        if old_client:
            await old_client.connection_pool.disconnect(inuse_connections=False)
