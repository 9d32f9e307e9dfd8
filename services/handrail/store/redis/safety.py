"""What a Redis must be like to hold tasks. Every new connection asks, so no restart or failover
can slip another kind in."""

from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import BusyLoadingError, ReadOnlyError, RedisError, ResponseError

_DURABLE = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
_VOUCH = (
    "If it is a managed server that keeps every acknowledged write in its own way, "
    "add `?durability=trusted` to its URL"
)


class UnsafeStore(RedisError):
    """This Redis cannot be used until an operator changes something."""


async def vet(trusted: bool, connection: AbstractConnection) -> None:
    async def ask(*words: str) -> Any:
        await connection.send_command(*words)
        return await connection.read_response()

    await connection.on_connect()
    lines = (await ask("INFO")).decode(errors="replace").splitlines()
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    if "sentinel_masters" in info:
        raise UnsafeStore("this is a Sentinel, so its URL must start with redis+sentinel://")
    if int((version := info.get("redis_version", "7")).split(".")[0]) < 7:
        raise UnsafeStore(f"this is Redis {version}; use Redis 7.0 or later, or Valkey")
    if info.get("loading") == "1":  # Until it has, it reports its append-only file as off.
        raise BusyLoadingError("it is still loading its data")
    if info.get("role") == "slave":
        raise ReadOnlyError("it is a replica, not the primary")
    if (policy := info.get("maxmemory_policy")) != "noeviction":
        raise UnsafeStore(
            f"this Redis may evict tasks ({policy}); set `maxmemory-policy noeviction`"
        )
    if trusted:
        return
    if info.get("aof_enabled") != "1":
        raise UnsafeStore(
            "this Redis would forget tasks in a restart; "
            f"set `appendonly yes` and `appendfsync always`. {_VOUCH}"
        )
    try:
        settings = await ask("CONFIG", "GET", *_DURABLE)
    except ResponseError:
        settings = {}
    for name, safe in _DURABLE.items():
        if (found := settings.get(name.encode())) is None:
            raise UnsafeStore(
                f"this Redis does not say how often it saves; allow `CONFIG GET`. {_VOUCH}"
            )
        if found.decode() != safe:
            raise UnsafeStore(
                f"this Redis may forget its last commits in a power cut ({name} {found.decode()}); "
                f"set `{name} {safe}`"
            )
