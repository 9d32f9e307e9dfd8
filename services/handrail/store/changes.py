"""The changes that admins have made to tools, oldest first."""

import msgspec

from handrail.config.changes import Change
from handrail.core.values import encode
from handrail.store.connection import Connection

_change = msgspec.json.Decoder(Change)


class ToolChanges:
    def __init__(self, redis: Connection) -> None:
        self._redis, self._key = redis, f"{redis.prefix}tool_changes"

    async def count(self) -> int:
        return int(await self._redis.command("LLEN", self._key))

    async def read(self) -> list[Change]:
        return list(map(_change.decode, await self._redis.command("LRANGE", self._key, 0, -1)))

    async def add(self, change: Change, after: int) -> bool:
        """False unless there are exactly so many."""
        return bool(await self._redis.script("change", after, encode(change), replicated=True))
