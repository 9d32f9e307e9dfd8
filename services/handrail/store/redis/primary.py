"""The Redis that is primary now: the one in the URL, or the one that its sentinels name."""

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
from handrail.store.redis.safety import UnsafeStore, vet

log = logging.getLogger(__name__)

SENTINEL_TIMEOUT = 2.0
ASK_EVERY = 1.0  # Besides listening, since an announcement can be missed.


def _client(arguments: Mapping[str, Any], timeout: float | None = None, **more: Any) -> Redis:
    return Redis(
        **arguments,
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
        self._client = None if address.sentinels else self._client_at({})
        self._visits: set[asyncio.Timeout] = set()
        self._followers: list[asyncio.Task[NoReturn]] = []
        self._answers: dict[int, tuple[int, str, int]] = {}  # By sentinel: epoch, host and port.
        self._failures: dict[int, Exception] = {}
        self._heard_all = asyncio.Event()
        self._place: tuple[str, int] | None = None

    @asynccontextmanager
    async def visit(self, timeout: float | None) -> AsyncIterator[Redis]:
        """Ends in TimeoutError the moment that another server is named primary."""
        async with asyncio.timeout(timeout) as visit:
            client = self._client or await self._discover()
            self._visits.add(visit)
            try:
                yield client
            finally:
                self._visits.discard(visit)

    async def close(self) -> None:
        for follower in self._followers:
            follower.cancel()
        await asyncio.gather(*self._followers, return_exceptions=True)
        if self._client:
            await self._client.aclose()

    def _client_at(self, place: Mapping[str, Any]) -> Redis:
        vetting = partial(vet, self._address.trusted)
        return _client({**self._address.primary, **place}, redis_connect_func=vetting)

    async def _discover(self) -> Redis:
        self._followers = self._followers or [
            asyncio.create_task(self._follow(number, _client(sentinel, SENTINEL_TIMEOUT)))
            for number, sentinel in enumerate(self._address.sentinels)
        ]
        await self._heard_all.wait()
        if self._client:
            return self._client
        failures = list(self._failures.values())
        if all(isinstance(failure, exceptions.AuthenticationError) for failure in failures):
            raise UnsafeStore("the sentinels refused the credentials; set `sentinel_password`")
        causes = "; ".join(dict.fromkeys(map(str, failures)))
        raise exceptions.ConnectionError(f"no sentinel names {self._address.name!r}: {causes}")

    async def _follow(self, number: int, sentinel: Redis) -> NoReturn:
        # redis-py asks only when it connects. But a replaced primary goes on taking writes, all
        # of them doomed, for the ten seconds or so until the sentinels tell it.
        async with sentinel:
            while True:
                try:
                    async with sentinel.pubsub() as news:
                        await news.subscribe("+promoted-slave", "+switch-master")
                        while True:
                            self._answers[number] = await self._ask(sentinel)
                            await self._move()
                            await news.get_message(timeout=ASK_EVERY)
                except (exceptions.RedisError, OSError) as error:
                    self._failures[number] = error
                    await self._move()
                    await asyncio.sleep(ASK_EVERY)

    async def _ask(self, sentinel: Redis) -> tuple[int, str, int]:
        # In this order, so that the address is never older than the epoch.
        questions = sentinel.pipeline(transaction=False)
        questions.execute_command("SENTINEL", "MASTER", self._address.name)
        questions.execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._address.name)
        state, place = await questions.execute(raise_on_error=False)
        if isinstance(state, Exception) or not isinstance(place, list):
            raise exceptions.ResponseError(str(state))
        return int(state[b"config-epoch"]), place[0].decode(), int(place[1])

    async def _move(self) -> None:
        """To the primary of the latest failover, of which some sentinels may not know yet."""
        if len(self._answers.keys() | self._failures.keys()) < len(self._address.sentinels):
            return
        self._heard_all.set()
        if not self._answers or (place := max(self._answers.values())[1:]) == self._place:
            return
        log.info("the Redis primary is %s:%d", *place, extra={"event": "redis_primary"})
        former, self._place = self._client, place
        self._client = self._client_at({"host": place[0], "port": place[1]})
        for visit in self._visits:
            if not visit.expired():
                visit.reschedule(0)
        if former:
            await former.connection_pool.disconnect(inuse_connections=False)
