"""Who is signed in to the console. Only hashes are stored, of tokens and of keys alike."""

import secrets
from collections.abc import Iterable
from typing import Literal

from handrail.store.redis.connection import Connection
from handrail.util.hashing import digest
from handrail.util.time import Millis


class Sessions:
    """Random tokens that each stand for a key. A ticket is exchanged, once, for a session.

    A token also holds its key's generation, a random text that is forgotten when the key is
    removed. A key that is put back gets a new one, which its old tokens do not match.
    """

    def __init__(self, redis: Connection, kind: Literal["session", "ticket"]) -> None:
        self._redis, self._kind = redis, kind

    async def open(self, key_hash: str, lifetime: Millis) -> str:
        token = secrets.token_urlsafe(24)
        generation = secrets.token_hex(8)
        await self._redis.script("open_session", self._name(token), key_hash, generation, lifetime)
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
        stored = bytes(await self._redis.command(verb, self._name(token)) or b"")
        key_hash, _, generation = stored.partition(b" ")
        if not generation:
            return ""
        present = await self._redis.command("HGET", f"{self._redis.prefix}generations", key_hash)
        return key_hash.decode() if generation == present else ""

    def _name(self, token: str) -> str:
        return f"{self._redis.prefix}{self._kind}:{digest(token)}"

    async def end_all_except(self, key_hashes: Iterable[str]) -> None:
        await self._redis.script("end_sessions", *key_hashes, replicated=True)
