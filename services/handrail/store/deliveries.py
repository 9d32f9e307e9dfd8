"""The part of the outbox that the intervention service sends: cards and result webhooks.

An errand only names a task. What to send follows from its journal, so asking twice does no harm.
"""

import secrets
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from handrail.store.redis.connection import Connection
from handrail.util.time import Millis


class Delivery(Struct, frozen=True):
    queue: str
    ref: str
    failures: int
    holder: str


class DeliveryQueues:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def claim(self, count: int, room: Mapping[str, int], hold: Millis) -> list[Delivery]:
        """Up to `count` from each queue, unless `room` names another number for it."""
        holder = secrets.token_urlsafe(12)
        pairs = (part for pair in room.items() for part in pair)
        rows = await self._redis.script("take", holder, hold, count, *pairs)
        return [Delivery(queue.decode(), ref.decode(), tries, holder) for queue, ref, tries in rows]

    async def update(
        self,
        errand: Delivery,
        move: Literal["keep", "postpone", "leave", "finish"],
        span: Millis = 0,
    ) -> bool:
        """False if it has another holder by now."""
        return bool(
            await self._redis.script("errand", errand.queue, errand.ref, errand.holder, move, span)
        )
