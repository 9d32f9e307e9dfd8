"""Cached results of reads."""

import msgspec

from handrail.core.model.events import CallSucceeded
from handrail.store.redis.connection import Connection
from handrail.util.json import encode
from handrail.util.time import Millis

_result = msgspec.json.Decoder(CallSucceeded)


class ResultCache:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis
        self._prefix = f"{redis.prefix}cache:"

    async def get(self, name: str) -> CallSucceeded | None:
        stored = await self._redis.command("GET", self._prefix + name)
        return _result.decode(stored) if stored else None

    async def put(self, name: str, result: CallSucceeded, keep: Millis) -> None:
        await self._redis.script("put", self._prefix + name, encode(result), "PX", keep)

    async def may_refresh(self, name: str, hold: Millis) -> bool:
        """True for one caller in the fleet, until `hold` has passed."""
        key = f"{self._prefix}{name}:refresh"
        return bool(await self._redis.script("put", key, 1, "NX", "PX", hold))

    async def delete(self, names: list[str]) -> None:
        if names:
            await self._redis.command("DEL", *(self._prefix + name for name in names))
