"""Stores the secret with which the fleet's replicas sign dead letters."""

import secrets

from handrail.store.redis.connection import Connection


class SigningSecret:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis
        self._key = f"{redis.prefix}seal"

    async def get_or_create(self) -> bytes:
        """Returns the secret once the Redis replicas have it, so that no failover can lose it."""
        await self._redis.script("put", self._key, secrets.token_hex(32), "NX", replicated=True)
        return bytes(await self._redis.command("GET", self._key))
