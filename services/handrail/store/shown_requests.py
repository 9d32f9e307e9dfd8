"""Remembers, for a few minutes, which requests each API key has fetched."""

from handrail.store.redis.connection import Connection
from handrail.util.time import Millis

REMEMBERED_FOR: Millis = 300_000


class ShownRequests:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def add(self, tenant: str, key: str, request_id: str) -> None:
        await self._redis.script(
            "put", self._name(tenant, key, request_id), 1, "PX", REMEMBERED_FOR
        )

    async def has(self, tenant: str, key: str, request_id: str) -> bool:
        return bool(await self._redis.command("EXISTS", self._name(tenant, key, request_id)))

    def _name(self, tenant: str, key: str, request_id: str) -> str:
        return f"{self._redis.prefix}shown:{tenant}:{request_id}:{key}"
