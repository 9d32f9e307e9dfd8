"""Queues the cards and result webhooks that the intervention service has yet to send.

A delivery only names a task. What to send is worked out from the task's journal, so it does no
harm to queue a delivery twice.
"""

import secrets
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from handrail.store.redis.connection import Connection
from handrail.util.time import Millis


class Delivery(Struct, frozen=True):
    """Holds a delivery that a replica has claimed."""

    queue: str
    ref: str
    failures: int
    holder: str  # A random token that proves the claim.


class DeliveryQueues:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def claim(
        self, default_max: int, max_by_queue: Mapping[str, int], duration: Millis
    ) -> list[Delivery]:
        """Claims due deliveries for `duration`, up to a maximum number from each queue."""
        holder = secrets.token_urlsafe(12)
        maximums = (value for pair in max_by_queue.items() for value in pair)
        rows = await self._redis.script("delivery_claim", holder, duration, default_max, *maximums)
        return [
            Delivery(queue.decode(), ref.decode(), failures, holder)
            for queue, ref, failures in rows
        ]

    async def update(
        self,
        delivery: Delivery,
        action: Literal["keep", "postpone", "leave", "finish"],
        duration: Millis = 0,
    ) -> bool:
        """Extends or ends a claim, as delivery_update.lua describes.

        Returns False if the claim has been lost.
        """
        return bool(
            await self._redis.script(
                "delivery_update", delivery.queue, delivery.ref, delivery.holder, action, duration
            )
        )
