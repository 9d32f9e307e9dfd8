"""The outbox: messages that are committed with the events they tell of, and kept until sent."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from handrail.core.values import Millis
from handrail.store.connection import Connection


class Letter(Struct, frozen=True, omit_defaults=True):
    id: str
    body: msgspec.Raw
    topic: str | None = None  # For the events exchange,
    queue: str | None = None  # or for a caller's own queue.
    correlation_id: str | None = None


_letter = msgspec.json.Decoder(Letter)


class Letters:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def overdue(self, count: int, hold: Millis) -> list[Letter]:
        """Their writer may still be waiting for replicas to confirm them."""
        rows = await self._redis.script("overdue", count, hold, replicated=True)
        return list(map(_letter.decode, rows))

    async def sent(self, letter_ids: Sequence[str]) -> None:
        await self._redis.script("sent", *letter_ids)
