"""Caches the results of reads for the whole fleet."""

from collections.abc import Sequence

import msgspec

from handrail.core.model.events import CallSucceeded
from handrail.store.primitives import set_key
from handrail.store.redis.connection import Connection
from handrail.util.json import encode
from handrail.util.time import Millis

_result_decoder = msgspec.json.Decoder(CallSucceeded)


class ResultCache:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis
        self._prefix = f"{redis.prefix}cache:"

    async def get(self, name: str) -> CallSucceeded | None:
        stored = await self._redis.command("GET", self._prefix + name)
        return _result_decoder.decode(stored) if stored else None

    async def put(self, name: str, result: CallSucceeded, lifetime: Millis) -> None:
        await set_key(self._redis, self._prefix + name, encode(result), lifetime=lifetime)

    async def may_refresh(self, name: str, duration: Millis) -> bool:
        """Returns True to one caller in the fleet, and then False to all for `duration`."""
        key = f"{self._prefix}{name}:refresh"
        return await set_key(self._redis, key, 1, lifetime=duration, only_if_absent=True)

    async def delete(self, names: Sequence[str]) -> None:
        if names:
            await self._redis.command("DEL", *(self._prefix + name for name in names))
