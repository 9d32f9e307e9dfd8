"""Listens to the notifications that the scripts publish.

Notifications are hints, and Redis loses those that are published while a listener is disconnected.
So `on_gap` is called after each connection or reconnection, when some may have been missed.
"""

from collections.abc import Callable
from typing import NoReturn

from handrail.store.constants import CHANGES_CHANNEL, DELIVERIES_CHANNEL, NUDGES_CHANNEL
from handrail.store.redis.connection import Connection


class Notifications:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def listen_for_changes(
        self, on_change: Callable[[str, bytes], None], on_gap: Callable[[], None]
    ) -> NoReturn:
        """Calls `on_change(ref, view)` when a watched task changes.

        `view` is the stored view if the task has parked or finished, and is otherwise empty.
        """

        def on_message(message: bytes) -> None:
            ref, _, view = message.partition(b"\n")
            on_change(ref.decode(), view)

        await self._redis.listen(CHANGES_CHANNEL, on_message, on_gap)

    async def listen_for_nudges(
        self, on_nudge: Callable[[str], None], on_gap: Callable[[], None]
    ) -> NoReturn:
        """Calls `on_nudge(ref)` when a leased task is paused, or others commit to its journal."""
        await self._redis.listen(NUDGES_CHANNEL, lambda ref: on_nudge(ref.decode()), on_gap)

    async def listen_for_deliveries(self, on_due: Callable[[], None]) -> NoReturn:
        """Calls `on_due` when a commit adds a delivery, or a notification may have been missed."""
        await self._redis.listen(DELIVERIES_CHANNEL, lambda _: on_due(), on_due)
