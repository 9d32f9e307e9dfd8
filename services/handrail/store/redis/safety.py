"""Checks that a Redis is configured so that it cannot lose tasks.

The check runs on every new connection, so that it also covers a server that was restarted with
other settings, or that took over in a failover.
"""

from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import BusyLoadingError, ReadOnlyError, RedisError, ResponseError

_DURABLE_SETTINGS = {
    "appendonly": "yes",
    "appendfsync": "always",
    "no-appendfsync-on-rewrite": "no",
}
_TRUST_HINT = (
    "If it is a managed server that keeps every acknowledged write in its own way, "
    "add `?durability=trusted` to its URL"
)


class UnsafeStore(RedisError):
    """This Redis cannot be used until an operator changes something."""


async def check_server(trusted: bool, connection: AbstractConnection) -> None:
    """Sets up a new connection, and raises UnsafeStore if its server could lose tasks.

    With `trusted`, the settings for persistence are not checked.
    """

    async def run(*command: str) -> Any:
        await connection.send_command(*command)
        return await connection.read_response()

    await connection.on_connect()
    lines = (await run("INFO")).decode(errors="replace").splitlines()
    info = dict(line.split(":", 1) for line in lines if ":" in line)
    if "sentinel_masters" in info:
        raise UnsafeStore("this is a Sentinel, so its URL must start with redis+sentinel://")
    if int((version := info.get("redis_version", "7")).split(".")[0]) < 7:
        raise UnsafeStore(f"this is Redis {version}; use Redis 7.0 or later, or Valkey")
    # A server that is still loading its data wrongly reports that its append-only file is off.
    if info.get("loading") == "1":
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
            f"set `appendonly yes` and `appendfsync always`. {_TRUST_HINT}"
        )
    try:
        settings = await run("CONFIG", "GET", *_DURABLE_SETTINGS)
    except ResponseError:
        settings = {}
    for name, required in _DURABLE_SETTINGS.items():
        if (found := settings.get(name.encode())) is None:
            raise UnsafeStore(
                f"this Redis does not say how often it saves; allow `CONFIG GET`. {_TRUST_HINT}"
            )
        if found.decode() != required:
            raise UnsafeStore(
                f"this Redis may forget its last commits in a power cut ({name} {found.decode()}); "
                f"set `{name} {required}`"
            )
