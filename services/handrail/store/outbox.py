"""The outbox: messages that are committed with the events they tell of, and kept until sent."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from handrail.store.redis.connection import Connection
from handrail.util.json import encode
from handrail.util.time import Millis


class OutboxMessage(Struct, frozen=True, omit_defaults=True):
    id: str
    body: msgspec.Raw
    topic: str | None = None  # For the events exchange,
    queue: str | None = None  # or for a caller's own queue.
    correlation_id: str | None = None
    rejected: bool = False  # The body is a message for the queue `rejected`, with its properties.
    refusals: int = 0  # How often the broker has refused it.


_letter = msgspec.json.Decoder(OutboxMessage)


class OutboxStore:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def overdue(self, count: int, hold: Millis) -> list[OutboxMessage]:
        """Their writer may still be waiting for replicas to confirm them."""
        rows = await self._redis.script("overdue", count, hold, replicated=True)
        return list(map(_letter.decode, rows))

    async def postpone(self, letter: OutboxMessage, pause: Millis) -> bool:
        """Keep a letter to be sent after a pause. False if it is new and there is no room."""
        return bool(await self._redis.script("postpone", letter.id, encode(letter), pause))

    async def sent(self, letter_ids: Sequence[str]) -> None:
        await self._redis.script("sent", *letter_ids)
