"""Rates, concurrency, budgets and breakers, reserved for the whole fleet before a call is made."""

from typing import Literal

from msgspec import Struct

from handrail.core.values import Instant, Millis, encode
from handrail.store.connection import Connection, patiently


class Share(Struct, frozen=True, omit_defaults=True):
    """What a call needs of one budget. Amounts are whole: tokens, or millionths of a cost."""

    name: str
    unit: Literal["tokens", "cost"]
    limit: int
    window: Millis
    amount: int
    on_spent: Literal["wait", "refuse"] | None = None  # None: only count it.


class Gate(Struct, frozen=True, omit_defaults=True):
    gate: str
    rate: int | None = None
    window: Millis | None = None
    slots: int | None = None
    budgets: tuple[Share, ...] = ()


class Fuse(Struct, frozen=True):
    tolerated: int
    last: int
    pause: Millis


class Settled(Struct, frozen=True):
    runnable: int
    opened: bool
    spent: list[bytes]


class Gates:
    def __init__(self, redis: Connection) -> None:
        self._redis = redis

    async def reserve(
        self, ref: str, lease: str, work: str, gate: Gate
    ) -> tuple[str, Instant | None]:
        """Why the call may not start, or an empty reason; and until when, if that is known."""
        why, until = await patiently(
            lambda: self._redis.script("reserve", ref, lease, work, encode(gate))
        )
        return why.decode(), until or None

    async def settle(
        self, ref: str, work: str, gate: str, used: tuple[int, int], failed: bool | None, fuse: Fuse
    ) -> Settled:
        """`used` is tokens and cost."""
        breaker = ("" if failed is None else int(failed), fuse.tolerated, fuse.last, fuse.pause)
        return Settled(
            *await patiently(lambda: self._redis.script("settle", ref, work, gate, *used, *breaker))
        )
