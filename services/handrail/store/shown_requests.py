"""Remembers, for a few minutes, which open requests each API key has been shown."""

from handrail.store.primitives import set_key
from handrail.store.redis.connection import Connection
from handrail.util.time import Millis

LIFETIME: Millis = 300_000


class ShownRequests:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def add(self, tenant: str, key_name: str, request_id: str) -> None:
        await set_key(self._redis, self._key(tenant, key_name, request_id), 1, lifetime=LIFETIME)

    async def has(self, tenant: str, key_name: str, request_id: str) -> bool:
        return bool(await self._redis.command("EXISTS", self._key(tenant, key_name, request_id)))

    def _key(self, tenant: str, key_name: str, request_id: str) -> str:
        return f"{self._redis.prefix}shown:{tenant}:{request_id}:{key_name}"
