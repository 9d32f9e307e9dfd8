"""Stores the secret with which the fleet's replicas sign dead letters."""

import secrets

from handrail.store.primitives import set_key
from handrail.store.redis.connection import Connection


class SigningSecret:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis
        self._key = f"{redis.prefix}seal"  # The key holds the secret as hex digits.

    async def get_or_create(self) -> bytes:
        """Returns the secret once the Redis replicas have it, so that no failover can lose it."""
        new_secret = secrets.token_hex(32)
        await set_key(self._redis, self._key, new_secret, only_if_absent=True, replicated=True)
        return bytes(await self._redis.command("GET", self._key))
