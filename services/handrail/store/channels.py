"""What the replicas of a channel share: its keys, and who leads."""

from collections.abc import Awaitable, Callable
from functools import partial

from handrail.channels import TryLater
from handrail.store.redis.connection import Argument, Connection, StoreUnavailable
from handrail.util.json import Json, encode, parse
from handrail.util.time import Millis


class ChannelStore:
    def __init__(self, redis: Connection, channel: str) -> None:
        self._redis, self._channel = redis, channel
        self._get, self._put = partial(redis.command, "GET"), partial(redis.script, "put")

    async def get(self, key: str) -> Json:
        return parse(await self._call(self._get, key) or "null")

    async def set(self, key: str, value: Json, lifetime: Millis) -> None:
        await self._call(self._put, key, encode(value), "PX", lifetime)

    async def add(self, key: str, value: Json, lifetime: Millis) -> bool:
        return bool(await self._call(self._put, key, encode(value), "NX", "PX", lifetime))

    async def lead(self, replica: str, length: Millis) -> bool:
        """Take or renew the lead, unless another has it. Raises StoreUnavailable."""
        return bool(await self._redis.script("lead", self._channel, replica, length))

    async def resign(self, replica: str) -> None:
        await self.lead(replica, 0)

    async def _call(self, verb: Callable[..., Awaitable[Json]], key: str, *words: Argument) -> Json:
        try:
            name = f"{self._redis.prefix}channel:{self._channel}:{key}"
            return await verb(name, *words)
        except StoreUnavailable:
            raise TryLater("Redis is unavailable", 1000) from None
