"""What is left in Redis once every task has ended and retention has erased them all."""

import re

# These grow with the configuration or the fleet, and not with the work that was done.
LASTING = r"seq|seal|weights|max_running|running|unfinished|workers(:alive)?|(budget|flow):.*"
# These may stay only because they expire.
EXPIRING = r"(rate|breaker|troubled|talk|health|spend|leader):.*|headroom"


async def leaks(redis, prefix):
    found = []
    async for key in redis.scan_iter(f"{prefix}*", 1000):
        name = key.decode().removeprefix(prefix)
        if re.fullmatch(EXPIRING, name):
            found += [f"{name} never expires"] * (await redis.pttl(key) == -1)
        elif not re.fullmatch(LASTING, name):
            found.append(f"the key {name}")
        elif name == "unfinished" and (count := int(await redis.get(key))):
            found.append(f"{count} tasks that count as unfinished")
        elif name == "running":
            slots = await redis.hgetall(key)
            found += [
                f"{int(n)} slots of {tenant.decode()}" for tenant, n in slots.items() if int(n)
            ]
        elif name.startswith("budget:") and (held := int(await redis.hget(key, "reserved") or 0)):
            found.append(f"{held} reserved of {name}")
    return sorted(found)
