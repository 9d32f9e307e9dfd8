"""Who is signed in to the console. Only hashes are stored, of tokens and of keys alike."""

import secrets
from typing import Literal

from handrail.core.values import Millis, digest
from handrail.store.connection import Connection


class Sessions:
    """Random tokens that each stand for a key. A ticket is exchanged, once, for a session."""

    def __init__(self, redis: Connection, kind: Literal["session", "ticket"]) -> None:
        self._redis, self._kind = redis, kind

    async def open(self, key_hash: str, lifetime: Millis) -> str:
        token = secrets.token_urlsafe(24)
        await self._redis.script("put", self._name(token), key_hash, "PX", lifetime)
        return token

    async def find(self, token: str) -> str:
        """The hash of the token's key, or nothing."""
        return await self._ask("GET", token)

    async def close(self, token: str) -> str:
        """As `find`, for the last time."""
        return await self._ask("GETDEL", token)

    async def _ask(self, verb: str, token: str) -> str:
        if not (token and token.isascii()):
            return ""
        return bytes(await self._redis.command(verb, self._name(token)) or b"").decode()

    def _name(self, token: str) -> str:
        return f"{self._redis.prefix}{self._kind}:{digest(token)}"
