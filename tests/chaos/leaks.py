"""Finds the keys that wrongly remain in Redis after all tasks have ended and been erased."""

import json
import re

# These keys may remain, because they grow with the configuration or the fleet and not with tasks.
LASTING = r"seq|seal|weights|max_running|running|unfinished|workers(:alive)?|(budget|flow):.*"
# These keys remember the erased tasks, at a few bytes each.
ERASED = r"erased:[0-9a-f]*"
# These keys may remain only if they have an expiry.
EXPIRING = r"(rate|breaker|troubled|talk|health|spend|shown|leader):.*|forecast"


async def leaks(redis, prefix):
    """Returns a description of each leaked key, slot, count or budget reservation."""
    found, kept = [], await _kept(redis, prefix)
    async for key in redis.scan_iter(f"{prefix}*", 1000):
        name = key.decode().removeprefix(prefix)
        kind, _, ref = name.partition(":")
        if re.fullmatch(ERASED, name) or (kind in ("task", "journal") and ref.encode() in kept):
            continue
        if kind in ("finished", "index") and kept.issuperset(await redis.zrange(key, 0, -1)):
            continue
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


async def _kept(redis, prefix):
    """Returns the refs of the tasks that retention keeps because an effect was not undone."""
    refs = await redis.zrangebyscore(f"{prefix}finished", "+inf", "+inf")
    pipeline = redis.pipeline(transaction=False)
    for ref in refs:
        pipeline.hget(f"{prefix}task:{ref.decode()}", "view")
    views = map(json.loads, await pipeline.execute())
    return {ref for ref, view in zip(refs, views, strict=True) if view["not_undone"]}
