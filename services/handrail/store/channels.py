"""Stores what the replicas share for one chat channel: its keys and values, and its leader."""

from collections.abc import Iterator
from contextlib import contextmanager

from handrail.channels import TryLater
from handrail.store.primitives import hold_lock, set_key
from handrail.store.redis.connection import Connection, StoreUnavailable
from handrail.util.json import Json, encode, parse
from handrail.util.time import Millis


class ChannelStore:
    """Implements the channels' `SharedStore`, and elects a channel's leader.

    The leader is the one replica that listens to the chat service.
    """

    def __init__(self, redis: Connection, channel: str) -> None:
        self._redis = redis
        self._channel = channel

    async def get(self, key: str) -> Json:
        with _outage_as_try_later():
            return parse(await self._redis.command("GET", self._key(key)) or "null")

    async def set(self, key: str, value: Json, lifetime: Millis) -> None:
        with _outage_as_try_later():
            await set_key(self._redis, self._key(key), encode(value), lifetime=lifetime)

    async def add(self, key: str, value: Json, lifetime: Millis) -> bool:
        with _outage_as_try_later():
            return await set_key(
                self._redis, self._key(key), encode(value), lifetime=lifetime, only_if_absent=True
            )

    async def lead(self, replica: str, duration: Millis) -> bool:
        """Makes `replica` the leader for `duration`, or returns False if another replica is.

        Raises StoreUnavailable, and not TryLater.
        """
        return await hold_lock(self._redis, self._channel, replica, duration)

    async def resign(self, replica: str) -> None:
        await self.lead(replica, 0)

    def _key(self, key: str) -> str:
        return f"{self._redis.prefix}channel:{self._channel}:{key}"


@contextmanager
def _outage_as_try_later() -> Iterator[None]:
    try:
        yield
    except StoreUnavailable:
        raise TryLater("Redis is unavailable", 1000) from None
