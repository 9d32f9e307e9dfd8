"""Stores the changes that admins have made to tools, oldest first."""

from collections.abc import Sequence

import msgspec

from handrail.config.changes import ToolChange
from handrail.store.redis.connection import Connection
from handrail.util.json import encode

_change_decoder = msgspec.json.Decoder(ToolChange)


class ToolChanges:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis
        self._key = f"{redis.prefix}tool_changes"

    async def count(self) -> int:
        return int(await self._redis.command("LLEN", self._key))

    async def read(self, known: Sequence[ToolChange] = ()) -> list[ToolChange]:
        """Returns all changes, given the first ones that the caller already has in `known`.

        Of those, only the last is fetched again, to check that the stored list still matches.
        """
        start = max(len(known) - 1, 0)
        stored = await self._redis.command("LRANGE", self._key, start, -1)
        fetched = list(map(_change_decoder.decode, stored))
        if known and fetched[:1] != [known[-1]]:  # Redis was emptied, or restored from a backup.
            return await self.read()
        return [*known[:start], *fetched]

    async def add(self, change: ToolChange, after: int) -> bool:
        """Stores a change that was validated against the first `after` changes.

        Returns False if a change for the same tenant, or for all tenants, has been stored since.
        """
        return bool(
            await self._redis.script("add_tool_change", after, encode(change), replicated=True)
        )
