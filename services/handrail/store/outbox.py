"""Keeps AMQP messages in Redis until they are sent. A commit stores them with its events."""

from collections.abc import Sequence

import msgspec
from msgspec import Struct

from handrail.store.redis.connection import Connection
from handrail.util.json import encode
from handrail.util.time import Millis


class OutboxMessage(Struct, frozen=True, omit_defaults=True):
    """Holds an AMQP message. One of `topic`, `queue` and `rejected` says where it goes."""

    id: str
    body: msgspec.Raw
    topic: str | None = None  # The routing key on the events exchange.
    queue: str | None = None  # A caller's reply queue.
    correlation_id: str | None = None
    rejected: bool = False  # The body is a dead letter, encoded as a `RejectedCopy`.
    refusals: int = 0  # How many times a queue has refused the message.


_message_decoder = msgspec.json.Decoder(OutboxMessage)


class OutboxStore:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def claim_overdue(self, max_count: int, duration: Millis) -> list[OutboxMessage]:
        """Returns overdue messages, and hides them from other replicas for `duration`."""
        # A message may be overdue because its commit has not reached the Redis replicas. So the
        # claim waits for the Redis replicas. Otherwise a failover could undo a result that was
        # already published.
        rows = await self._redis.script("outbox_claim", max_count, duration, replicated=True)
        return list(map(_message_decoder.decode, rows))

    async def postpone(self, message: OutboxMessage, delay: Millis) -> bool:
        """Stores a message to be sent after `delay`.

        Returns False if the message is not in the outbox yet, and there is no room for it.
        """
        return bool(await self._redis.script("outbox_postpone", message.id, encode(message), delay))

    async def mark_sent(self, message_ids: Sequence[str]) -> None:
        """Deletes messages from the outbox."""
        await self._redis.script("outbox_mark_sent", *message_ids)
