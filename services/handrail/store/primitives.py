"""Wraps the two general-purpose scripts that several parts of the store use."""

from handrail.store.redis.connection import Connection
from handrail.store.redis.scripts import Argument
from handrail.util.time import Millis


async def set_key(
    redis: Connection,
    key: str,
    value: Argument,
    *,
    lifetime: Millis | None = None,
    only_if_absent: bool = False,
    replicated: bool = False,
) -> bool:
    """Sets a key even if Redis is past `maxmemory`, and returns whether it was set."""
    options: list[Argument] = ["NX"] if only_if_absent else []
    if lifetime is not None:
        options += "PX", lifetime
    return bool(await redis.script("set", key, value, *options, replicated=replicated))


async def hold_lock(redis: Connection, name: str, holder: str, duration: Millis) -> bool:
    """Takes or renews a lock, or releases it if `duration` is 0.

    Returns False if the lock has another holder.
    """
    return bool(await redis.script("hold_lock", name, holder, duration))
