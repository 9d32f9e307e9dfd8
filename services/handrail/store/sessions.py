"""Stores the console's sessions and sign-in tickets. Tokens and keys are stored only as hashes."""

import secrets
from collections.abc import Iterable
from typing import Literal

from handrail.store.redis.connection import Connection
from handrail.util.hashing import digest
from handrail.util.time import Millis


class Sessions:
    """Maps random tokens to API keys. A ticket is a token that is exchanged, once, for a session.

    Each API key has a "generation": a random string that is deleted when the key is removed from
    the configuration. A token is stored with that string, and is valid only while its key has the
    same one. A key that is added again gets a new generation, so its old tokens stay invalid.
    """

    def __init__(self, redis: Connection, kind: Literal["session", "ticket"]) -> None:
        self._redis = redis
        self._kind = kind

    async def open(self, key_hash: str, lifetime: Millis) -> str:
        """Returns a new token for an API key."""
        token, generation = secrets.token_urlsafe(24), secrets.token_hex(8)
        await self._redis.script("open_session", self._key(token), key_hash, generation, lifetime)
        return token

    async def find(self, token: str) -> str:
        """Returns the hash of the token's API key, or "" if the token is not valid."""
        return await self._look_up("GET", token)

    async def close(self, token: str) -> str:
        """Deletes a token, and returns what `find` would have returned."""
        return await self._look_up("GETDEL", token)

    async def end_all_except(self, key_hashes: Iterable[str]) -> None:
        """Permanently ends the sessions and the tickets of every API key not in `key_hashes`."""
        await self._redis.script("end_sessions", *key_hashes, replicated=True)

    async def _look_up(self, command: Literal["GET", "GETDEL"], token: str) -> str:
        if not (token and token.isascii()):
            return ""
        stored = bytes(await self._redis.command(command, self._key(token)) or b"")
        key_hash, _, generation = stored.partition(b" ")
        if not generation:
            return ""
        current = await self._redis.command("HGET", f"{self._redis.prefix}generations", key_hash)
        return key_hash.decode() if generation == current else ""

    def _key(self, token: str) -> str:
        return f"{self._redis.prefix}{self._kind}:{digest(token)}"
