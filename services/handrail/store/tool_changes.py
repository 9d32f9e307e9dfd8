"""The changes that admins have made to tools, oldest first."""

from collections.abc import Sequence

import msgspec

from handrail.config.changes import ToolChange
from handrail.store.redis.connection import Connection
from handrail.util.json import encode

_change = msgspec.json.Decoder(ToolChange)


class ToolChanges:
    def __init__(self, redis: Connection) -> None:
        self._redis, self._key = redis, f"{redis.prefix}tool_changes"

    async def count(self) -> int:
        return int(await self._redis.command("LLEN", self._key))

    async def read(self, known: Sequence[ToolChange] = ()) -> list[ToolChange]:
        """Returns all changes, and fetches only those that came after `known`."""
        start = max(len(known) - 1, 0)
        rest = list(map(_change.decode, await self._redis.command("LRANGE", self._key, start, -1)))
        if known and rest[:1] != [known[-1]]:  # Redis was emptied, or restored from a backup.
            return await self.read()
        return [*known[:start], *rest]

    async def add(self, change: ToolChange, after: int) -> bool:
        """Stores a change that was checked against the first `after` changes.

        Returns False if one of its tenant, or one for all tenants, has been stored since.
        """
        return bool(await self._redis.script("change", after, encode(change), replicated=True))
